//! How the ranks of a new membership come to hold one state. A job's start is the same case.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::config::Position;
use super::marks::phase;
use super::runner::Runner;
use crate::federated::agreement::fail_together;
use crate::federated::layout::LayoutDigest;
use crate::federated::state::Settings;
use crate::federated::{Fault, Model, State};
use crate::{Error, Group, Result};

/// What a rank tells the others when they meet.
#[derive(Serialize, Deserialize)]
struct RankState {
    settings: Settings,
    layout: LayoutDigest,
    silos: BTreeSet<usize>,
    progress: Progress,
    reported: usize,
}

/// How far a rank has got. A state that the job ran with beats any that was only proposed, even a
/// checkpoint with more rounds. Running states with equal rounds are equal, since every member
/// takes part in each meeting and each round.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Progress {
    is_running: bool,
    rounds: usize,
}

impl<M: Model + ?Sized> Runner<'_, '_, M> {
    /// Checks that the ranks of `group` are in the same run, and brings all to its latest state.
    /// If this is interrupted, each rank has either its old state or the new one.
    pub fn hand_over(&mut self, group: &Group) -> Result<Position> {
        let _phase = phase!(self, "hand_over");
        let own = Progress { is_running: self.is_running, rounds: self.state.rounds().len() };
        let state = RankState {
            settings: self.config.shared_settings(),
            layout: self.state.model.layout_digest(),
            silos: self.config.clients.held.clone().unwrap_or_default(),
            progress: own,
            reported: self.reported,
        };
        let peers = self.agree(group, state)?;
        let holders = same_settings(&peers, group.members())
            .and_then(|()| self.holders(&peers, group.members()))
            .map_err(|fault| fail_together(group, fault))?;
        let layouts: Vec<_> = peers.iter().map(|peer| peer.layout).collect();
        self.state.model.pair_across(group, &layouts)?;

        let progress = |rank: usize| peers[rank].progress;
        let source = (0..group.size()).min_by_key(|&rank| Reverse(progress(rank))).unwrap_or(0);
        let latest = progress(source);
        let is_behind = |rank| rank != source && !(latest.is_running && progress(rank) == latest);
        if (0..group.size()).any(is_behind) {
            let bytes = self.broadcast_state(group, source)?;
            if is_behind(group.rank()) {
                self.state = State::decode(&bytes).map_err(unusable)?;
            }
        }
        self.is_running = true;
        self.reported = if latest.is_running {
            peers.iter().map(|peer| peer.reported).max().unwrap_or(0)
        } else {
            latest.rounds
        };
        Ok(Position { rank: group.rank(), ranks: group.size(), holders })
    }

    fn broadcast_state(&self, group: &Group, source: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if group.rank() == source {
            bytes = self.state.encode().map_err(unusable)?;
        }
        let mut length = [bytes.len() as u64];
        group.broadcast(&mut length, source)?;
        bytes.resize(length[0] as usize, 0);
        group.broadcast(&mut bytes, source)?;
        Ok(bytes)
    }

    /// For silos, the rank in the group that holds each.
    fn holders(
        &self,
        peers: &[RankState],
        members: &[usize],
    ) -> Result<Option<Vec<Option<usize>>>, Fault> {
        let clients = &self.config.clients;
        if clients.held.is_none() {
            return Ok(None);
        }
        let refuse = |client, holders: &str| {
            let id = clients.id(client);
            let problem = format!("has silo `{id}` on {holders}; give it to exactly one");
            Err(Fault::setting("clients", problem))
        };
        let mut holders = vec![None; clients.count];
        for (rank, peer) in peers.iter().enumerate() {
            for &client in &peer.silos {
                if let Some(other) = holders.get_mut(client).and_then(|slot| slot.replace(rank)) {
                    let both = format!("ranks {} and {}", members[other], members[rank]);
                    return refuse(client, &both);
                }
            }
        }
        match holders.iter().position(Option::is_none) {
            Some(client) if !self.node.is_elastic() => refuse(client, "no rank"),
            _ => Ok(Some(holders)),
        }
    }
}

fn same_settings(peers: &[RankState], members: &[usize]) -> Result<(), Fault> {
    peers.iter().zip(members).try_for_each(|(peer, rank)| {
        peer.settings.require_same(&peers[0].settings, |ours, theirs| {
            let first = members[0];
            format!("is {ours} on rank {rank} but {theirs} on rank {first}; start all ranks alike")
        })
    })
}

fn unusable(problem: impl std::fmt::Display) -> Error {
    Error::invalid(format!("the run's state cannot be handed from rank to rank: {problem}"))
}
