//! Everything that a run carries from one round to the next.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::agreement::first_difference;
use super::times::ClientTimes;
use super::{Fault, Round, Tensors};

/// A run after some number of rounds: all that is needed to go on with it.
///
/// This is what a checkpoint holds, and what a rank that joins an elastic job is handed.
///
/// ```
/// use noderun::federated::{Clients, Metrics, Rounds, State};
///
/// # let temporary = tempfile::tempdir().unwrap();
/// # let folder = temporary.path();
/// let node = noderun::Node::from_env()?;
/// let run_until = |last_round| {
///     Rounds::new(Clients::simulated(4))
///         .rounds(last_round)
///         .resume(State::load(folder)?)
///         .on_round(|_, state| Ok(state.save(folder)?))
///         .run(&node, &mut [0.0_f32], |model, _| {
///             model[0] += 1.0;
///             Ok(Metrics::new(1))
///         })
/// };
/// run_until(2)?;
/// let state = run_until(3)?; // trains round 3 only
/// assert_eq!(state.model().values::<f32>("weights")?, [3.0]);
/// # Ok::<(), noderun::Error>(())
/// ```
#[derive(Clone, PartialEq)]
pub struct State {
    pub(super) model: Tensors,
    /// The strategy's own, as in [`Strategy::step`](super::Strategy::step).
    pub(super) memory: Vec<f64>,
    pub(super) record: Record,
}

/// The part of a [`State`] that is not tensors.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Record {
    pub settings: Settings,
    pub times: ClientTimes,
    pub rounds: Vec<Round>,
}

/// The settings that decide a run's result, as text.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Settings {
    pub library: BTreeMap<String, String>,
    pub caller: BTreeMap<String, String>,
}

impl State {
    /// The shared model.
    pub fn model(&self) -> &Tensors {
        &self.model
    }

    /// Every round so far, those before a resume included.
    pub fn rounds(&self) -> &[Round] {
        &self.record.rounds
    }

    /// What was given to [`Rounds::setting`](super::Rounds::setting).
    pub fn settings(&self) -> &BTreeMap<String, String> {
        &self.record.settings.caller
    }

    /// Moves on to the result of `round`.
    pub(super) fn advance(&mut self, round: Round, model: Tensors, memory: Vec<f64>) {
        let trained = round.clients.iter().filter(|report| report.rank.is_some());
        self.record.times.learn(
            trained
                .map(|report| (report.client, report.simulated_seconds.unwrap_or(report.seconds))),
        );
        if let Some(previous) = self.record.rounds.last_mut() {
            previous.forget_training_details();
        }
        if round.is_evaluated()
            && let Some(previous) = self.record.rounds.iter_mut().rfind(|old| old.is_evaluated())
        {
            previous.forget_evaluation_details();
        }
        self.record.rounds.push(round);
        (self.model, self.memory) = (model, memory);
    }
}

impl fmt::Debug for State {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("State"))
            .field("rounds", &self.rounds().len())
            .field("model", &self.model)
            .finish_non_exhaustive()
    }
}

impl Settings {
    /// Requires the settings of `other`. `problem` words a difference, given both values.
    pub fn require_same(
        &self,
        other: &Self,
        problem: impl FnOnce(&str, &str) -> String,
    ) -> Result<(), Fault> {
        first_difference(&self.caller, &other.caller)
            .or_else(|| first_difference(&self.library, &other.library))
            .map_or(Ok(()), |(name, ours, theirs)| Err(Fault::setting(name, problem(ours, theirs))))
    }
}
