//! Reads Chrome traces as streams.

mod event;
mod reader;
mod tracks;
mod window;

pub use event::{Event, MAX_TIME_NS, MIN_TIME_NS, parse_micros, text};
pub use reader::{Contents, Outline, read};
pub use tracks::Tracks;
