//! Single-decree Paxos (Lamport, "Paxos Made Simple", 2001), which chooses the next roster.
//!
//! Nothing is kept on disk: a restarted process is a new member, and has no vote in a roster that
//! it was not part of.

use std::collections::BTreeSet;
use std::sync::Arc;

use noderun_transport::NodeId;
use serde::{Deserialize, Serialize};

use crate::Roster;

/// A round, and its proposer to break ties.
pub type Ballot = (u64, NodeId);

/// A step of the protocol.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Message {
    /// Asks for a promise to ignore lower ballots.
    Prepare(Ballot),
    /// The promise, with what the voter has accepted so far.
    Promise(Ballot, Option<(Ballot, Arc<Roster>)>),
    /// Asks to accept this roster.
    Accept(Ballot, Arc<Roster>),
    /// It is accepted.
    Accepted(Ballot),
    /// The voter has promised this higher ballot.
    Outbid(Ballot),
}

/// A voter's memory of one election.
#[derive(Default)]
pub(super) struct Acceptor {
    promised: Option<Ballot>,
    accepted: Option<(Ballot, Arc<Roster>)>,
}

impl Acceptor {
    /// Answers `Prepare` (no roster) or `Accept`.
    pub fn answer(&mut self, ballot: Ballot, roster: Option<Arc<Roster>>) -> Message {
        if let Some(higher) = self.promised.filter(|&promised| promised > ballot) {
            return Message::Outbid(higher);
        }
        self.promised = Some(ballot);
        match roster {
            None => Message::Promise(ballot, self.accepted.clone()),
            Some(roster) => {
                self.accepted = Some((ballot, roster));
                Message::Accepted(ballot)
            }
        }
    }

    pub fn has_accepted(&self) -> bool {
        self.accepted.is_some()
    }
}

/// One attempt to have a roster chosen.
pub(super) struct Proposer {
    ballot: Ballot,
    /// The voters that have answered the current phase.
    answered: BTreeSet<NodeId>,
    /// The highest-balloted roster that any of them had accepted.
    inherited: Option<(Ballot, Arc<Roster>)>,
    /// Set in the second phase.
    proposed: Option<Arc<Roster>>,
}

pub(super) enum Progress {
    None,
    /// A quorum has promised, and [`Proposer::propose`] comes next.
    Promised,
    Chosen(Arc<Roster>),
}

impl Proposer {
    pub fn new(ballot: Ballot) -> Self {
        Self { ballot, answered: BTreeSet::new(), inherited: None, proposed: None }
    }

    /// What to ask `voter`, unless it has answered.
    pub fn request_for(&self, voter: NodeId) -> Option<Message> {
        (!self.answered.contains(&voter)).then(|| match &self.proposed {
            None => Message::Prepare(self.ballot),
            Some(roster) => Message::Accept(self.ballot, roster.clone()),
        })
    }

    /// Proposes `wanted`, unless another roster may have been chosen already.
    pub fn propose(&mut self, wanted: impl FnOnce() -> Arc<Roster>) {
        self.proposed = Some(self.inherited.take().map_or_else(wanted, |(_, roster)| roster));
        self.answered.clear();
    }

    pub fn handle_answer(
        &mut self,
        voter: NodeId,
        answer: Message,
        is_quorum: impl Fn(&BTreeSet<NodeId>) -> bool,
    ) -> Progress {
        match (answer, &self.proposed) {
            (Message::Promise(ballot, accepted), None) if ballot == self.ballot => {
                let offers = self.inherited.take().into_iter().chain(accepted);
                self.inherited = offers.max_by_key(|&(ballot, _)| ballot);
            }
            (Message::Accepted(ballot), Some(_)) if ballot == self.ballot => {}
            (Message::Outbid(higher), _) if higher > self.ballot => {
                *self = Self::new((higher.0.saturating_add(1), self.ballot.1));
                return Progress::None;
            }
            _ => return Progress::None,
        }
        self.answered.insert(voter);
        match (is_quorum(&self.answered), &self.proposed) {
            (false, _) => Progress::None,
            (true, None) => Progress::Promised,
            (true, Some(roster)) => Progress::Chosen(roster.clone()),
        }
    }
}
