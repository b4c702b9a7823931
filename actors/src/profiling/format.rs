//! What marks the files of a profile, and the list of where each rank's traces came from.

use serde::{Deserialize, Serialize};

use super::clock::History;

/// The version of every file in a profile.
pub const VERSION: u32 = 1;
/// The folder of a profile that holds a folder of traces for each rank.
pub const RANKS_FOLDER: &str = "ranks";
/// The file in [`RANKS_FOLDER`] that holds the [`Origins`].
pub const ORIGINS_FILE: &str = "origins.json";
/// The folder in which the lowest rank leaves the node records, within its own.
pub const RECORDS_FOLDER: &str = "noderun-records";
/// The page that the `noderun` program writes into a profile.
pub const REPORT_FILE: &str = "report.html";

/// The value of `noderun`, the first key of every JSON file in a profile.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    /// [`VERSION`], when the file was written.
    pub version: u32,
    /// What the file holds.
    pub kind: Kind,
    /// In a rank's trace, its host.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub host: String,
    /// In a rank's trace, the identity of the monotonic clock that `ts` counts on.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub clock: String,
}

/// What a file holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// One rank's timeline.
    Rank,
    /// One node's record.
    Node,
    /// The [`Origins`].
    Origins,
    /// The records, fused by stage.
    Fused,
    /// The timelines of all ranks.
    Merged,
    /// The figures of the report.
    Summary,
    /// Something that a later version writes.
    #[serde(other)]
    Unknown,
}

impl Stamp {
    /// Marks a file of this version.
    pub fn new(kind: Kind) -> Self {
        Self { version: VERSION, kind, host: String::new(), clock: String::new() }
    }

    /// Refuses a file of a later version.
    pub fn check(&self) -> Result<(), NewerFormat> {
        if self.version > VERSION { Err(NewerFormat(self.version)) } else { Ok(()) }
    }
}

/// A file has this version, which is later than [`VERSION`].
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("its format is version {0}, and this noderun reads up to {VERSION}; use a newer noderun")]
pub struct NewerFormat(pub u32);

/// The hosts and clocks behind the traces that were uploaded to one folder.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Origins {
    /// Of kind [`Kind::Origins`].
    pub noderun: Stamp,
    /// Every rank of the job, in order.
    pub ranks: Vec<Origin>,
    /// Every clock that was measured.
    pub clocks: Vec<History>,
}

/// Where one rank ran.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Origin {
    /// The rank in the job.
    pub rank: usize,
    /// Its host.
    pub host: String,
    /// The identity of that host's clock; empty if the host never answered.
    pub clock: String,
    /// Why its traces are absent or incomplete.
    pub problem: Option<String>,
}
