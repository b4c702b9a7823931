//! Profiles.

mod gathered;

pub use gathered::{Profile, Stage};
pub use noderun_actors::profiling::Memory;
pub use noderun_actors::profiling::record::{
    ClockOffset, Communication, Missing, NodeRecord, Operator, PhaseRecord, RankRecord,
};
