//! What a rank spends its time on, and how that reaches rank 0.
//!
//! A [`Recorder`] keeps two things: totals, which become a [`RankRecord`](record::RankRecord), and
//! a bounded timeline, which is appended to a Chrome trace on the rank's own host.

mod byteps;
pub mod clock;
pub mod format;
mod memory;
pub mod record;
mod recorder;
pub mod settings;
pub mod spool;
mod tally;
pub mod timeline;

pub use memory::Memory;
pub use recorder::{Call, OpenPhase, OpenSpan, OpenStep, Recorder};
pub use settings::Settings;
