//! What a rank spends its time on, and how that reaches rank 0.
//!
//! A [`Recorder`] keeps two things. Its totals become a [`RankRecord`](record::RankRecord), which a
//! [gather](Station::gather) brings to rank 0 at any time. Its timeline is [spooled](spool) to a
//! Chrome trace on the rank's own host, and [carried](carry) to the first host at the end, just as
//! another program's trace is.

mod actor;
mod byteps;
pub mod carry;
pub mod clock;
pub mod format;
mod gather;
mod layout;
mod memory;
pub mod record;
mod recorder;
pub mod settings;
pub mod spool;
mod station;
mod tally;
pub mod timeline;

pub(crate) use actor::Profiling;
pub use gather::Gathered;
pub use memory::Memory;
pub use recorder::{Call, OpenPhase, OpenSpan, OpenStep, Recorder};
pub use settings::Settings;
pub use station::Station;
pub use tally::clip;
