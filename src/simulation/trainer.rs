//! A rank's rounds in miniature, over the real executor.
//!
//! Each call gathers every rank's state and a contribution. All go on from the most advanced state,
//! so the same call hands over after a regroup. A round's result depends on who took part, and it is
//! reported only once all are seen to hold it.

use std::sync::Arc;

use noderun_actors::{NodeId, Roster};
use noderun_transport::MeshId;

use super::network::{MemoryMesh, Network};
use crate::Algorithm;
use crate::collectives::algorithms::Request;
use crate::collectives::executor::{Data, Executor, Progress};
use crate::collectives::plan::Plan;
use crate::collectives::schedule::Blocks;
use crate::collectives::selection::GroupLayout;
use crate::group::call::{header, mix};

/// The round, the run that it belongs to, and its result. A job that loses all of its ranks at
/// once begins another run.
pub type State = [u64; 3];
type Entry = [u64; 4];

#[derive(Default)]
pub struct Trainer {
    state: State,
    call: Option<Call>,
}

struct Call {
    id: MeshId,
    number: u64,
    me: usize,
    node: NodeId,
    plan: Plan,
    mesh: MemoryMesh,
    executor: Executor,
    entries: Vec<Entry>,
}

impl Trainer {
    pub fn epoch(&self) -> Option<u64> {
        self.call.as_ref().map(|call| call.id.epoch)
    }

    /// Abandons the call in progress if `roster` has other ranks.
    pub fn regroup(&mut self, roster: &Roster, node: NodeId, network: &Network) {
        if roster.ready && self.epoch() == Some(roster.epoch) {
            return;
        }
        let ids: Arc<[NodeId]> = roster.ranks().map(|rank| rank.id).collect();
        self.call = ids.iter().position(|&id| id == node).filter(|_| roster.ready).map(|me| {
            let (id, ranks) = (MeshId { epoch: roster.epoch, group: roster.job }, ids.len());
            let request = Request::AllGather {
                algorithm: Algorithm::RecursiveDoubling,
                blocks: Blocks::even(0..4 * ranks, ranks),
            };
            let plan = Plan::new(
                &request.schedule(
                    &GroupLayout { ranks, hosts: Vec::new(), servers: 0, servers_win: false },
                    me,
                ),
                size_of::<u64>(),
            );
            let (mesh, entries) =
                (network.mesh(id, ids.clone(), me), vec![Entry::default(); ranks]);
            let mut call = Call {
                id,
                number: 0,
                me,
                node,
                plan,
                mesh,
                executor: Executor::default(),
                entries,
            };
            call.begin(self.state);
            call
        });
    }

    /// Makes one pass, and returns a round that all ranks are now known to hold.
    pub fn poll(&mut self) -> Result<Option<State>, String> {
        let Some(call) = &mut self.call else { return Ok(None) };
        let buffer: &mut [u8] = bytemuck::cast_slice_mut(&mut call.entries);
        let mut data = Data { input: &[], buffer, base: 0, combine: None };
        let progress = call.executor.poll(&call.plan, &mut data, &mut call.mesh);
        if progress.map_err(|fault| format!("a call met another's data: {fault:?}"))?
            != Progress::Done
        {
            return Ok(None);
        }
        let states = call.entries.iter().map(|&[round, run, result, _]| [round, run, result]);
        let latest @ [round, run, result] = states.clone().max().unwrap_or_default();
        let is_shared = round > 0 && states.clone().all(|state| state == latest);
        let result = call.entries.iter().fold(result, |result, entry| mix(result, entry[3]));
        self.state =
            [round + 1, if round == 0 { call.id.group << 32 | call.id.epoch } else { run }, result];
        call.begin(self.state);
        Ok(is_shared.then_some(latest))
    }
}

impl Call {
    fn begin(&mut self, [round, run, result]: State) {
        self.number += 1;
        self.entries[self.me] = [round, run, result, self.node.0];
        self.executor.begin(&self.plan, Some(header(self.id, self.number, 0)));
    }
}
