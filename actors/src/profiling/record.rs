//! The totals that each rank and each node report. The library re-exports these types.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Memory;

/// One host's part of a profile.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeRecord {
    /// The host's position in the job, from 0.
    pub node: usize,
    /// The host's name.
    pub host: String,
    /// The last pipeline stage that it holds.
    pub stage: u64,
    /// The settings of its first rank.
    pub settings: BTreeMap<String, String>,
    /// How its clock differed from rank 0's, at the start and at each gather.
    pub clock: Vec<ClockOffset>,
    /// Its ranks' calls, summed by group label.
    pub communication: Vec<Communication>,
    /// Its ranks that answered, in order.
    pub ranks: Vec<RankRecord>,
}

/// One measurement of a host's clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ClockOffset {
    /// When it was taken, in Unix time by rank 0's clock.
    pub at_unix_ns: i64,
    /// How far this host's wall clock was ahead of rank 0's.
    pub ahead_ns: i64,
    /// The most by which that can be wrong: half the round trip.
    pub error_ns: i64,
}

/// One rank's totals over the recorded steps.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RankRecord {
    /// The rank in the job.
    pub rank: usize,
    /// Its pipeline stage.
    pub stage: u64,
    /// The job's settings, and those that the program added.
    pub settings: BTreeMap<String, String>,
    /// How many steps ended.
    pub steps: u64,
    /// Their summed length.
    pub step_seconds: f64,
    /// Its phases, in the order in which they first began.
    pub phases: Vec<PhaseRecord>,
    /// All its calls, by group label.
    pub communication: Vec<Communication>,
    /// Events left out of the timeline for lack of room. The totals include them.
    pub dropped_events: u64,
}

/// Every run of one phase on one rank.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PhaseRecord {
    /// `forward`, say.
    pub name: String,
    /// How often it ran.
    pub count: u64,
    /// The summed length of those runs.
    pub seconds: f64,
    /// The memory of the run with the highest peak, of at most one run in every 50 ms.
    pub memory: Memory,
    /// The calls that ended while it was the innermost phase, by group label.
    pub communication: Vec<Communication>,
    /// The `tracing` spans that ended while it was the innermost phase, by name.
    pub operators: Vec<Operator>,
}

/// The calls on groups that share a label.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Communication {
    /// The groups' label, such as `data` or `tensor`.
    pub label: String,
    /// How many calls ended.
    pub calls: u64,
    /// The summed size of their buffers.
    pub bytes: u64,
    /// Their summed length.
    pub seconds: f64,
    /// The part of that in which no data could move.
    pub wait_seconds: f64,
    /// The part of that in which the program was not blocked.
    pub overlap_seconds: f64,
}

/// The `tracing` spans that share a name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Operator {
    /// The spans' name.
    pub name: String,
    /// Their target: by default, the module that made them.
    pub target: String,
    /// The first one's fields, such as shapes, as a JSON object.
    pub fields: String,
    /// How often they were entered.
    pub count: u64,
    /// The time spent in them.
    pub seconds: f64,
    /// The part of that in which this rank's calls were waiting.
    pub wait_seconds: f64,
}

/// Ranks that a profile lacks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Missing {
    /// Their node.
    pub node: usize,
    /// Its host name, if that is known.
    pub host: String,
    /// The ranks, if they are known.
    pub ranks: Vec<usize>,
    /// What happened.
    pub reason: String,
}

/// Says that `ranks` of a node are missing.
pub fn missing(node: usize, host: &str, ranks: Vec<usize>, reason: impl ToString) -> Missing {
    Missing { node, host: host.to_owned(), ranks, reason: reason.to_string() }
}
