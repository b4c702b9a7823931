//! What a rank spends its time on, and how that reaches rank 0.
//!
//! A [`Recorder`] keeps two things. Its totals become a [`RankRecord`](record::RankRecord), which a
//! [gather](ProfilingHandle::gather) brings to rank 0 at any time. Its timeline is [spooled](spool) to a
//! Chrome trace on the rank's own host, and an [`Uploader`] sends that to the first host at the
//! end, just as it sends another program's trace.

mod actor;
mod byteps;
pub mod clock;
pub mod format;
mod memory;
mod rank_map;
pub mod record;
mod recorder;
pub mod settings;
pub mod spool;
mod tally;
pub mod timeline;
mod uploader;

pub(crate) use actor::Profiling;
pub use actor::{Gathered, ProfilingHandle, UploadError};
pub use memory::Memory;
pub use recorder::{Call, OpenPhase, OpenSpan, OpenStep, Recorder};
pub use settings::Settings;
pub use tally::{clip, node_record};
pub use uploader::{Destination, Uploader};
