//! The names of nodes and of groups.

use std::fmt;

use serde::{Deserialize, Serialize};

/// One process's random name. A restarted process is another node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u64);

impl fmt::Display for NodeId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}

/// Names a group within a job. Links of different meshes never mix, and never block each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MeshId {
    /// The membership that the group belongs to.
    pub epoch: u64,
    /// The group within that epoch.
    pub group: u64,
}

impl MeshId {
    /// The bit of [`group`](Self::group) that is set for the profiler's groups, and for no user's.
    pub const RESERVED_GROUP_BIT: u64 = 1 << 63;
}
