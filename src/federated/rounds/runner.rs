//! A run as one rank lives it, through every change of membership.
//!
//! A rank that completes a round's last call holds the result, but cannot know that the others
//! do. So each round is followed by a sync, and is reported only after that. If the
//! membership changes at any point, the ranks meet again, the one that got furthest hands over its
//! state, and they go on from the sync. A round that nobody completed is thereby redone.

use std::time::Instant;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::config::{Position, RunConfig};
use super::marks::phase;
use super::{Hooks, Rounds, Train};
use crate::federated::agreement::agree;
use crate::federated::update::Averager;
use crate::federated::{Fault, Model, State, Tensors, model};
use crate::profile::Profiler;
use crate::{Error, Group, Node, Result};

pub(super) struct Runner<'a, 'run, M: ?Sized> {
    pub config: RunConfig<'a>,
    pub hooks: Hooks<'a, M>,
    pub node: &'run Node,
    pub profiler: &'run Profiler,
    pub model: &'run mut M,
    pub train: &'run mut Train<'run, M>,
    pub state: State,
    /// Whether `state` is the job's. Until the first hand-over it is only this rank's proposal.
    pub is_running: bool,
    /// How many rounds are known to have been reported. At most the latest one has not.
    pub reported: usize,
    /// A fault of this rank's that the others have yet to hear of. It outlasts a regroup.
    pub fault: Option<Fault>,
    /// Whether the ranks have agreed that there will be no more rounds.
    is_over: bool,
}

/// What lasts as long as one membership does.
pub(super) struct EpochState<'group> {
    pub group: &'group Group,
    pub position: Position,
    pub averager: Averager,
    /// When the round before ended.
    pub round_start: Instant,
}

/// What a rank tells the others in a sync.
#[derive(Serialize, Deserialize)]
struct Vote {
    wants_to_stop: bool,
    sees_newcomers: bool,
}

enum Ending {
    Finished,
    NewcomersWait,
}

impl<'a, 'run, M: Model + ?Sized> Runner<'a, 'run, M> {
    pub fn new(
        Rounds { config, hooks, resumed }: Rounds<'a, M>,
        node: &'run Node,
        profiler: &'run Profiler,
        model: &'run mut M,
        train: &'run mut Train<'run, M>,
    ) -> Self {
        let (state, fault) = match proposal(&config, resumed, model, node.rank()) {
            Ok(state) => (state, None),
            Err(fault) => (config.initial_state(Tensors::new()), Some(fault)),
        };
        let (is_running, reported, is_over) = (false, 0, false);
        Self {
            config,
            hooks,
            node,
            profiler,
            model,
            train,
            state,
            is_running,
            reported,
            fault,
            is_over,
        }
    }

    pub fn run(mut self) -> Result<State> {
        self.node.defer_newcomers(true);
        let outcome = self.run_through_regroups();
        self.node.defer_newcomers(false);
        if outcome.is_err() && self.is_running {
            // The error at hand is the one to report.
            let _ = self.model.import(&self.state.model);
        }
        outcome.map(|()| self.state)
    }

    fn run_through_regroups(&mut self) -> Result<()> {
        let mut group = Ok(self.node.world());
        loop {
            match group.and_then(|group| self.run_with(&group)) {
                Ok(Ending::Finished) => return Ok(()),
                Ok(Ending::NewcomersWait) | Err(Error::Regroup { .. }) => {}
                // The last call can succeed on some ranks only. Those leave, and may leave too
                // few to regroup, but by then all work is done.
                Err(Error::Lost { .. }) if self.is_over && self.node.is_elastic() => {
                    return self.fault.take().map_or(Ok(()), |fault| Err(fault.into()));
                }
                Err(error) => return Err(error),
            }
            group = self.node.regroup();
        }
    }

    fn run_with(&mut self, group: &Group) -> Result<Ending> {
        let position = self.hand_over(group)?;
        let RunConfig { strategy, wire, .. } = &self.config;
        let clients = self.config.clients_per_round();
        let averager = Averager::new(&self.state.model, strategy.aggregate(), *wire, clients);
        let mut epoch = EpochState { group, position, averager, round_start: Instant::now() };
        // A step of the profile is a round with its sync and its report.
        let mut step = None;
        loop {
            let votes = self.sync(group)?;
            self.is_over = votes.iter().any(|vote| vote.wants_to_stop);
            if group.rank() == 0 {
                self.report_round();
            }
            drop(step);
            if self.is_over {
                self.attempt(|this| model::import(this.model, &this.state.model, this.node.rank()));
            }
            // Even after the last round: they could not finish without the others.
            if votes.iter().any(|vote| vote.sees_newcomers) {
                return Ok(Ending::NewcomersWait);
            }
            if self.is_over {
                if group.rank() == 0 {
                    self.report_finish();
                }
                self.agree(group, ())?;
                return Ok(Ending::Finished);
            }
            step = Some(self.profiler.step(self.state.rounds().len() as u64 + 1));
            self.run_round(&mut epoch)?;
        }
    }

    /// Returns once every rank holds the state that this one does.
    fn sync(&mut self, group: &Group) -> Result<Vec<Vote>> {
        let rounds = self.state.rounds();
        let wants_to_stop = self.is_over
            || rounds.len() >= self.config.rounds
            || rounds.last().is_some_and(&mut self.hooks.stop);
        let sees_newcomers = self.node.newcomers_waiting();
        self.agree(group, Vote { wants_to_stop, sees_newcomers })
    }

    fn report_round(&mut self) {
        self.attempt(|this| {
            if let Some(round) = this.state.rounds().last().filter(|r| r.number > this.reported) {
                let _phase = phase!(this, "on_round");
                (this.hooks.on_round)(round, &this.state).map_err(|error| {
                    let action = format!("report round {}", round.number);
                    Fault::callback(this.node.rank(), action, &error)
                })?;
                this.reported = round.number;
            }
            Ok(())
        });
    }

    fn report_finish(&mut self) {
        self.attempt(|this| {
            let Some(report) = this.hooks.on_finish.take() else { return Ok(()) };
            report(&this.state)
                .map_err(|error| Fault::callback(this.node.rank(), "report the result", &error))
        });
    }

    /// Does local work unless this rank already has a fault, and keeps the fault if it fails.
    pub fn attempt<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T, Fault>) -> Option<T> {
        if self.fault.is_some() {
            return None;
        }
        work(self).map_err(|fault| self.fault = Some(fault)).ok()
    }

    /// Gathers every rank's value, or fails on all if any has a fault.
    #[track_caller]
    pub fn agree<T: Serialize + DeserializeOwned>(&self, group: &Group, own: T) -> Result<Vec<T>> {
        agree(group, self.fault.clone().map_or(Ok(own), Err))
    }
}

/// The state that this rank would start the job from.
fn proposal<M: Model + ?Sized>(
    config: &RunConfig<'_>,
    resumed: Option<State>,
    model: &M,
    rank: usize,
) -> Result<State, Fault> {
    config.check(resumed.as_ref())?;
    let own = model::export(model, rank)?;
    let Some(state) = resumed else { return Ok(config.initial_state(own)) };
    own.pair_with(&state.model, || [format!("on rank {rank}"), "in the run to resume".to_owned()])?;
    Ok(state)
}
