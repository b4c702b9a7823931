//! Federated rounds: select clients, train them, average, and keep going when ranks come and go.

mod config;
mod hand_over;
mod marks;
mod round;
mod runner;

use std::fmt;

use self::config::{Evaluated, RunConfig};
use self::runner::Runner;
use super::{
    BoxError, Clients, Grouping, Metrics, Model, Round, Speeds, State, Strategy, Tensors, Wire,
};
use crate::{Node, Result};

/// One client's work in one round.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Task<'a> {
    /// The client's number, from 0.
    pub client: usize,
    /// The client's id.
    pub id: &'a str,
    /// The round, from 1.
    pub round: usize,
    /// The seed for all of this task's random choices. It follows from the run's seed, the round
    /// and the client, so a task gives the same result on whichever rank it runs.
    pub seed: u64,
    /// Add `proximal_mu * (w - shared)` to the gradient of each parameter `w`. It is 0 unless the
    /// strategy is like [`FedProx`](super::FedProx).
    pub proximal_mu: f64,
    /// The model that training starts from.
    pub shared: &'a Tensors,
}

/// How much each client counts in a mean.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Weighting {
    /// By its number of samples.
    #[default]
    Samples,
    /// The same as any other client that has samples.
    Equal,
}

type Train<'a, M> = dyn FnMut(&mut M, &Task<'_>) -> Result<Metrics, BoxError> + 'a;
type Evaluate<'a, M> = dyn FnMut(&mut M, usize) -> Result<Metrics, BoxError> + 'a;
type Summarise<'a> = dyn Fn(Metrics) -> Metrics + 'a;
type Stop<'a> = dyn FnMut(&Round) -> bool + 'a;
type OnRound<'a> = dyn FnMut(&Round, &State) -> Result<(), BoxError> + 'a;
type OnFinish<'a> = dyn FnOnce(&State) -> Result<(), BoxError> + 'a;

/// The caller's code, apart from training.
struct Hooks<'a, M: ?Sized> {
    evaluate: Box<Evaluate<'a, M>>,
    validate: Box<Evaluate<'a, M>>,
    summarise: Box<Summarise<'a>>,
    stop: Box<Stop<'a>>,
    on_round: Box<OnRound<'a>>,
    on_finish: Option<Box<OnFinish<'a>>>,
}

/// A federated run. Every rank sets up the same one and calls [`run`](Self::run).
///
/// One seed gives one model, bit for bit, at any world size and with any grouping, as long as
/// training depends on nothing but its [`Task`] and the client's data. In an elastic job the
/// rounds regroup by themselves, and losing a rank changes nothing unless it held a silo.
///
/// ```
/// use noderun::federated::{Clients, FedAvgM, Metrics, Rounds};
///
/// let data = [vec![1.0, 2.0, 3.0], vec![6.0]];
/// noderun::local(2, |node| {
///     let mut estimate = vec![0.0_f64];
///     Rounds::new(Clients::simulated(data.len()))
///         .rounds(100)
///         .strategy(FedAvgM::default().momentum(0.5))
///         .on_round(|round, _| Ok(println!("{}: {:?}", round.number, round.training.get("error"))))
///         .run(&node, &mut estimate, |estimate, task| {
///             let samples = &data[task.client];
///             let error = estimate[0] - samples.iter().sum::<f64>() / samples.len() as f64;
///             estimate[0] -= 0.5 * error;
///             Ok(Metrics::new(samples.len()).mean("error", error))
///         })?;
///     assert!((estimate[0] - 3.0).abs() < 1e-9);
///     Ok(())
/// })?;
/// # Ok::<(), noderun::Error>(())
/// ```
#[must_use = "nothing happens until `run` is called"]
pub struct Rounds<'a, M: ?Sized> {
    config: RunConfig<'a>,
    hooks: Hooks<'a, M>,
    resumed: Option<State>,
}

impl<'a, M: Model + ?Sized> Rounds<'a, M> {
    /// Ten rounds of [`FedAvg`](super::FedAvg) with all of `clients`, summed exactly.
    pub fn new(clients: Clients) -> Self {
        let hooks = Hooks {
            evaluate: Box::new(|_, _| Ok(Metrics::default())),
            validate: Box::new(|_, _| Ok(Metrics::default())),
            summarise: Box::new(|metrics| metrics),
            stop: Box::new(|_| false),
            on_round: Box::new(|_, _| Ok(())),
            on_finish: None,
        };
        Self { config: RunConfig::new(clients), hooks, resumed: None }
    }

    /// The number of the last round.
    pub fn rounds(mut self, rounds: usize) -> Self {
        self.config.rounds = rounds;
        self
    }

    /// The share of clients selected for each round, rounded to the nearest count of at least 1.
    pub fn fraction(mut self, fraction: f64) -> Self {
        self.config.fraction = fraction;
        self
    }

    /// Decides selection, dropout, speeds and every [`Task::seed`]. The default is 0.
    pub fn seed(mut self, seed: u64) -> Self {
        self.config.seed = seed;
        self
    }

    /// How simulated clients are spread over the ranks. The default is greedy.
    pub fn grouping(mut self, grouping: Grouping) -> Self {
        self.config.grouping = grouping;
        self
    }

    /// How updates become the next model.
    pub fn strategy(mut self, strategy: impl Strategy + 'a) -> Self {
        self.config.strategy = Box::new(strategy);
        self
    }

    /// How much each client counts. The default is by samples.
    pub fn weighting(mut self, weighting: Weighting) -> Self {
        self.config.weighting = weighting;
        self
    }

    /// The form in which updates travel. Only a mean can use another than [`Wire::Exact`].
    pub fn wire(mut self, wire: Wire) -> Self {
        self.config.wire = wire;
        self
    }

    /// The chance that a selected client sits a round out. If all do, the model stays as it is.
    pub fn dropout(mut self, chance: f64) -> Self {
        self.config.dropout = chance;
        self
    }

    /// Gives the clients simulated speeds.
    pub fn speeds(mut self, speeds: Speeds) -> Self {
        self.config.speeds = Some(speeds);
        self
    }

    /// Whether a round goes on without a client whose update holds NaN, infinity or a value out
    /// of range. By default it fails.
    pub fn leave_out_bad_updates(mut self, leave_out: bool) -> Self {
        self.config.leave_out_bad_updates = leave_out;
        self
    }

    /// Records something of the caller's that decides the result, such as a learning rate or a
    /// digest of the data. It must be the same on all ranks, and in a run that is resumed.
    pub fn setting(mut self, name: impl Into<String>, value: impl fmt::Display) -> Self {
        self.config.caller_settings.insert(name.into(), value.to_string());
        self
    }

    /// A [`setting`](Self::setting) that stored runs may lack, because it was added since. Such a
    /// run counts as having had `default`.
    pub fn added_setting<T: fmt::Display>(
        mut self,
        name: impl Into<String>,
        value: T,
        default: T,
    ) -> Self {
        let name = name.into();
        self.config.caller_defaults.insert(name.clone(), default.to_string());
        self.setting(name, value)
    }

    /// Evaluates each new model on test data that every rank has, cut into `parts`. The ranks
    /// share the parts out, and `evaluate` gets the model and a part's number.
    ///
    /// Keep `parts` independent of the world size, and the metrics will be too. A closure that
    /// calls the model's methods must state its type, as in `|model: &mut Network, part|`.
    pub fn evaluate(
        mut self,
        parts: usize,
        evaluate: impl FnMut(&mut M, usize) -> Result<Metrics, BoxError> + 'a,
    ) -> Self {
        self.config.evaluated = Some(Evaluated::Parts(parts));
        self.hooks.evaluate = Box::new(evaluate);
        self
    }

    /// Evaluates each new model on every client's own test data, in place of
    /// [`evaluate`](Self::evaluate). The closure gets a client's number; a silo's runs on its rank.
    pub fn evaluate_clients(
        mut self,
        evaluate: impl FnMut(&mut M, usize) -> Result<Metrics, BoxError> + 'a,
    ) -> Self {
        self.config.evaluated = Some(Evaluated::Clients);
        self.hooks.evaluate = Box::new(evaluate);
        self
    }

    /// Also evaluates each new model on every client's validation data, which settings can be chosen
    /// on without touching the test data. The closure gets a client's number; a silo's runs on its
    /// rank. The result is [`Round::validation`].
    pub fn validate_clients(
        mut self,
        validate: impl FnMut(&mut M, usize) -> Result<Metrics, BoxError> + 'a,
    ) -> Self {
        self.config.is_validated = true;
        self.hooks.validate = Box::new(validate);
        self
    }

    /// Works out figures that are no mean over samples, such as an AUC from pooled
    /// [histograms](Metrics::histogram). A round stores what `summarise` makes of its evaluation, of
    /// each part of that, and of its validation. It runs on every rank, and must give the same there.
    pub fn summarise(mut self, summarise: impl Fn(Metrics) -> Metrics + 'a) -> Self {
        self.hooks.summarise = Box::new(summarise);
        self
    }

    /// Evaluates only rounds whose number is a multiple of `rounds`, and the last one that
    /// [`rounds`](Self::rounds) allows.
    pub fn evaluate_every(mut self, rounds: usize) -> Self {
        self.config.evaluate_every = rounds;
        self
    }

    /// Ends the run early, after a round for which `stop` is true on any rank. A resumed run asks
    /// about its last round again.
    pub fn stop_when(mut self, stop: impl FnMut(&Round) -> bool + 'a) -> Self {
        self.hooks.stop = Box::new(stop);
        self
    }

    /// Goes on from an earlier run, usually [`State::load`]'s. One rank with a state is enough;
    /// of several, the one with the most rounds is used.
    ///
    /// The number of rounds, the grouping and the evaluation may differ from that run's.
    pub fn resume(mut self, state: impl Into<Option<State>>) -> Self {
        self.resumed = state.into();
        self
    }

    /// Calls `report` for each round, on the lowest live rank only, once every rank holds that
    /// round's result. This is the place to print and to [save](State::save).
    ///
    /// If that rank is lost, the next one takes over. It may repeat one round, but skips none.
    pub fn on_round(
        mut self,
        report: impl FnMut(&Round, &State) -> Result<(), BoxError> + 'a,
    ) -> Self {
        self.hooks.on_round = Box::new(report);
        self
    }

    /// Calls `report` after the last round, on the lowest live rank only. The others wait for it,
    /// and if it is lost the next one makes the call, so this is the place to write results.
    pub fn on_finish(mut self, report: impl FnOnce(&State) -> Result<(), BoxError> + 'a) -> Self {
        self.hooks.on_finish = Some(Box::new(report));
        self
    }

    /// Checks the settings, and compares them with those of a resumed run. [`run`](Self::run)
    /// does so too; this needs no job.
    ///
    /// # Errors
    ///
    /// [`Fault::Setting`](super::Fault::Setting), which names the first that is wrong.
    pub fn check(&self) -> Result<()> {
        Ok(self.config.check(self.resumed.as_ref())?)
    }

    /// Runs the rounds on all ranks of the job, from the lowest rank's `model`.
    ///
    /// `train` gets `model` holding the shared tensors, trains it in place on one client's data,
    /// and returns how many samples that client has, at most 2^40. Neither it nor any other
    /// closure may make collective calls. Afterwards `model` holds the latest shared tensors, also
    /// after an error.
    ///
    /// # Errors
    ///
    /// An error from any closure, a bad number in an update, a total weight of 0, or settings or
    /// models that differ, come back on every rank as the same [`Fault`](super::Fault).
    /// Otherwise it fails as any collective call can, but never with
    /// [`Error::Regroup`](crate::Error::Regroup).
    pub fn run(
        self,
        node: &Node,
        model: &mut M,
        mut train: impl FnMut(&mut M, &Task<'_>) -> Result<Metrics, BoxError>,
    ) -> Result<State> {
        Runner::new(self, node, &node.profiler(), model, &mut train).run()
    }
}

impl<M: ?Sized> fmt::Debug for Rounds<'_, M> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("Rounds"))
            .field("plan", &self.config)
            .field("resumed", &self.resumed)
            .finish_non_exhaustive()
    }
}
