//! A model with one of everything, and training that exposes any dependence on order.

use std::fmt::Debug;

use noderun::federated::{BoxError, Clients, Fault, Metrics, Model, Rounds, State, Task, Tensors};
use noderun::half::bf16;
use noderun::ndarray::{Array0, Array2, arr0};
use noderun::{Builder, Error, Node, Result};

use crate::support::DEADLINE;

#[derive(Clone, Debug, PartialEq)]
pub struct Toy {
    pub dense: Array2<f32>,
    pub precise: Vec<f64>,
    pub coarse: Vec<bf16>,
    pub variance: Vec<f32>,
    pub batches: Array0<i64>,
}

/// Odd, and too large for an `f64` to hold.
pub const MANY_BATCHES: i64 = (1 << 60) + 1;

impl Default for Toy {
    fn default() -> Self {
        Self {
            dense: Array2::from_shape_fn((7, 43), |(row, column)| (row + 2 * column) as f32 / 64.0),
            precise: vec![0.1; 5],
            coarse: vec![bf16::ONE; 3],
            variance: vec![0.3; 2],
            batches: arr0(MANY_BATCHES),
        }
    }
}

impl Model for Toy {
    fn export(&self, tensors: &mut Tensors) -> Result<(), BoxError> {
        tensors.parameter("dense", &self.dense);
        tensors.parameter("precise", &self.precise);
        tensors.parameter("coarse", &self.coarse);
        tensors.buffer("bn.variance", &self.variance);
        tensors.buffer("bn.batches", &self.batches);
        Ok(())
    }

    fn import(&mut self, tensors: &Tensors) -> Result<(), BoxError> {
        tensors.copy_to("dense", &mut self.dense)?;
        tensors.copy_to("precise", &mut self.precise)?;
        tensors.copy_to("coarse", &mut self.coarse)?;
        tensors.copy_to("bn.variance", &mut self.variance)?;
        tensors.copy_to("bn.batches", &mut self.batches)?;
        Ok(())
    }
}

/// Numbers from -1 to 1.
pub fn noise(mut seed: u64) -> impl FnMut() -> f64 {
    move || {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (seed >> 11) as f64 / (1_u64 << 52) as f64 - 1.0
    }
}

/// Updates whose magnitudes differ a millionfold, so that a sum of floats would show its order.
pub fn train(toy: &mut Toy, task: &Task) -> Result<Metrics, BoxError> {
    let mut noise = noise(task.seed);
    let scale = [1e-3, 1.0, 1e3][task.client % 3];
    toy.dense.map_inplace(|value| *value = 0.9 * *value + (scale * noise()) as f32);
    for value in &mut toy.precise {
        *value = 0.9 * *value + scale * noise();
    }
    for value in &mut toy.coarse {
        *value += bf16::from_f64(noise());
    }
    for value in &mut toy.variance {
        *value = 0.5 * *value + noise().abs() as f32;
    }
    toy.batches += task.client as i64;
    Ok(Metrics::new(10 + 7 * task.client).mean("loss", scale * noise()))
}

pub fn evaluate(toy: &mut Toy, part: usize) -> Result<Metrics, BoxError> {
    Ok(Metrics::new(3 + part).mean("score", toy.precise[part % 5] * 10_f64.powi(part as i32)))
}

/// Four rounds with 7 of 12 clients.
pub fn usual<'a>() -> Rounds<'a, Toy> {
    Rounds::new(Clients::simulated(12)).rounds(4).fraction(0.6).seed(7).evaluate(7, evaluate)
}

/// Trains a [`Toy`] on `ranks` ranks, all of which must end with the same state.
pub fn run<'a>(ranks: usize, rounds: impl Fn(&Node) -> Rounds<'a, Toy> + Sync) -> State {
    on_all(ranks, |node| {
        let mut toy = Toy::default();
        let state = rounds(node).run(node, &mut toy, train)?;
        assert_eq!(&Tensors::of(&toy)?, state.model());
        Ok(state)
    })
}

/// For jobs that neither hang nor take a rank on a loaded machine for a lost one.
pub fn patient() -> Builder {
    Node::builder().timeout(DEADLINE).heartbeat_timeout(DEADLINE)
}

/// The one value that `job` returns on every rank.
pub fn on_all<T>(ranks: usize, job: impl Fn(&Node) -> Result<T> + Sync) -> T
where
    T: Debug + PartialEq + Send,
{
    let mut values = patient().local(ranks, |node| job(&node)).unwrap();
    let last = values.pop().unwrap();
    for value in values.iter() {
        assert_eq!(value, &last);
    }
    last
}

/// The one fault with which `job` fails on every rank, leaving the job usable.
pub fn fault_on_all<T: Debug>(ranks: usize, job: impl Fn(&Node) -> Result<T> + Sync) -> Fault {
    on_all(ranks, |node| match job(node) {
        Err(Error::Federated(fault)) => node.world().barrier().map(|()| fault),
        other => panic!("expected a fault, got {other:?}"),
    })
}

/// All that a seed decides: the model, and each round's metrics.
pub fn result(state: &State) -> (String, Vec<(Metrics, Option<Metrics>)>) {
    let rounds = state.rounds().iter();
    (state.model().sha256(), rounds.map(|r| (r.training.clone(), r.evaluation.clone())).collect())
}

#[track_caller]
pub fn assert_says(error: &impl ToString, phrase: &str) {
    let message = error.to_string();
    assert!(message.contains(phrase), "`{message}` does not say `{phrase}`");
}
