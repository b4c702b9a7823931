//! What members say to each other about membership.
//!
//! Any message may be lost, repeated or late. Whatever matters is said again with every heartbeat
//! until the roster shows that it was heard.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use noderun_transport::{Contact, NodeId, Transport};
use serde::{Deserialize, Serialize};

use super::paxos;
use crate::{Failure, Member, Role, Roster, Settings};

/// A message between two members.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Message {
    /// Asks to join.
    Apply(JoinRequest),
    /// The application is in hand, and this is what is still missing.
    Wait(Option<String>),
    /// Apply to the coordinator instead.
    Redirect(NodeId, Arc<Contact>),
    /// The application is refused, for this reason.
    Refuse(String),
    /// The job has done its work, and admits nobody.
    Over,
    /// A heartbeat.
    Beat(Beat),
    /// The sender's roster, for a member that is behind.
    Roster(Arc<Roster>),
    /// A step in choosing the epoch after this one.
    Vote(u64, paxos::Message),
    /// The sender has finished, as have these members.
    Leave(BTreeSet<NodeId>),
    /// The sender of [`Leave`](Self::Leave) may go.
    Farewell,
    /// The job has ended, for this first cause.
    Abort(Report),
    /// The sender, who coordinated an elastic job, has left it early. The job goes on.
    Resign,
}

/// A sign of life, with all that its sender wants its neighbours to know.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Beat {
    /// The sender's epoch.
    pub version: u64,
    /// It answers another, and needs no answer itself.
    pub is_answer: bool,
    /// Members that have finished their work.
    pub done: BTreeSet<NodeId>,
    /// Upward: what has gone wrong.
    pub reports: Vec<Report>,
    /// Upward, from a launcher: its ranks that are not members.
    pub outsiders: Outsiders,
    /// Downward: the coordinator.
    pub coordinator: Option<NodeId>,
    /// Downward: why waiting ranks are not admitted yet.
    pub missing: Option<String>,
}

/// A launcher's ranks that are not members.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outsiders {
    /// Those that ask to join, by rank.
    pub joining: BTreeMap<usize, JoinRequest>,
    /// Those that have ended for good, with their exit statuses.
    pub retired: BTreeMap<usize, i32>,
}

/// Something that has gone wrong.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// The members that an elastic job can go on without. With none, any job ends.
    pub culprits: Vec<NodeId>,
    /// What happened.
    pub failure: Failure,
}

/// A node that asks to join.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JoinRequest {
    /// Its id.
    pub id: NodeId,
    /// The place that it asks for.
    pub claim: Claim,
    /// The job as it was told of it. A server or a launcher's child takes the job as it is.
    pub terms: Option<JobConfig>,
    /// How it means to talk to the others.
    pub link_config: LinkConfig,
    /// Its host's name.
    pub host: String,
    /// Its process id there.
    pub pid: u32,
    /// Where it listens.
    pub contact: Arc<Contact>,
}

/// The place that an applicant asks for; [`Seat`](crate::Seat) explains the fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[expect(missing_docs)]
pub enum Claim {
    Launcher { node_rank: Option<usize>, slots: Option<usize> },
    Rank { rank: usize },
    Child { rank: usize },
    Server { schedules: bool, sums: bool },
}

/// What the founders of a job must agree on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobConfig {
    /// The launchers, or `None` if ranks meet directly.
    pub nnodes: Option<usize>,
    /// The ranks, if given.
    pub world_size: Option<usize>,
    /// The summing servers.
    pub servers: usize,
    /// The fewest ranks of an elastic job.
    pub min_world_size: Option<usize>,
}

/// What all members of a job must agree on, its servers too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkConfig {
    /// The links.
    pub transport: Transport,
    /// How long a member may be silent.
    pub silence_timeout: Duration,
}

impl From<&Settings> for LinkConfig {
    fn from(settings: &Settings) -> Self {
        Self { transport: settings.transport, silence_timeout: settings.silence_timeout() }
    }
}

impl Report {
    /// A report that no job can go on after.
    pub fn fatal(failure: Failure) -> Self {
        Self { culprits: Vec::new(), failure }
    }
}

impl JoinRequest {
    pub(super) fn as_member(&self, role: Role) -> Member {
        Member {
            id: self.id,
            role,
            host: self.host.clone(),
            pid: self.pid,
            contact: self.contact.clone(),
        }
    }
}

impl Claim {
    /// What only one member can have, if the claim asks for such a thing.
    pub(super) fn place(self) -> Option<Self> {
        match self {
            Self::Launcher { node_rank, .. } => {
                node_rank.map(|_| Self::Launcher { node_rank, slots: None })
            }
            Self::Rank { rank } | Self::Child { rank } => Some(Self::Rank { rank }),
            Self::Server { schedules, .. } => {
                schedules.then_some(Self::Server { schedules, sums: false })
            }
        }
    }

    pub(super) fn clashes_with(self, other: Self) -> bool {
        self.place().is_some() && self.place() == other.place()
    }

    pub(super) fn of(member: &Member) -> Self {
        match member.role {
            Role::Launcher { node_rank, .. } => {
                Self::Launcher { node_rank: Some(node_rank), slots: None }
            }
            Role::Rank { rank, .. } => Self::Rank { rank },
            Role::Server { schedules, sums } => Self::Server { schedules, sums },
        }
    }
}
