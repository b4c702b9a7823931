//! From trained models to the next shared one.
//!
//! All of a model's floats are handled as one vector of `f64` changes, parameters first and
//! buffers after them. Its integers stay integers, in a vector of their own.

mod changes;
mod fixed_point;
mod robust;
mod wire;

pub use wire::Wire;

use super::clients::MAX_CLIENTS;
use super::tensors::Kind;
use super::{Aggregate, Tensors};
use crate::{Group, Op, Result};

/// The most samples of one client. With [`MAX_CLIENTS`], it keeps weighted integers in an `i128`.
pub(super) const MAX_SAMPLES: u64 = 1 << 40;
const _: () = assert!(MAX_SAMPLES.ilog2() + MAX_CLIENTS.ilog2() + u64::BITS < i128::BITS);

/// A tensor with a value that cannot be averaged, and what is wrong with it.
pub(super) struct BadNumber {
    pub tensor: String,
    pub problem: String,
}

/// The name of a tensor whose type cannot hold the result of the strategy's step.
pub(super) struct Overflow(pub String);

/// The clients that count in a round, on all ranks.
pub(super) struct Participation {
    /// How many each rank has added.
    pub counts: Vec<usize>,
    /// Their total weight, above 0.
    pub weight: u64,
}

/// Collects the updates of this rank's clients, and combines them with those of the other ranks.
/// It serves one group, and is of no further use after a call on that group has failed.
pub(super) struct Averager {
    aggregate: Aggregate,
    wire: wire::Encoder,
    floats: usize,
    /// How many of the floats are parameters.
    parameters: usize,
    /// The largest weighted change that a client may bring.
    limit: f64,
    /// The weighted sum of the updates, in fixed point. Only a mean has one.
    sums: Vec<i128>,
    /// The updates themselves, for any other aggregate.
    held: Vec<Vec<f64>>,
    /// The weighted sum of the integers.
    counters: Vec<i128>,
}

impl Averager {
    /// For rounds of at most `clients` clients.
    pub fn new(model: &Tensors, aggregate: Aggregate, wire: Wire, clients: usize) -> Self {
        let count = |kind| changes::floats(model, kind).map(|(_, values)| values.len()).sum();
        let parameters: usize = count(Kind::Parameter);
        let floats = parameters + count(Kind::Buffer);
        let (range, sums) = match aggregate {
            Aggregate::Mean => (fixed_point::RANGE, vec![0; floats]),
            // A wild value is what these are for, so any will do that cannot overflow a sum.
            _ => (f64::MAX, Vec::new()),
        };
        Self {
            aggregate,
            wire: wire::Encoder::new(wire),
            floats,
            parameters,
            limit: range / clients as f64,
            sums,
            held: Vec::new(),
            counters: weighted_integers(model, 0),
        }
    }

    /// Adds a client, whose model has the layout of `shared`. After an error nothing is added.
    pub fn add(
        &mut self,
        shared: &Tensors,
        trained: &Tensors,
        weight: u64,
    ) -> Result<(), BadNumber> {
        if self.aggregate == Aggregate::Mean {
            changes::check(shared, trained, self.limit / weight as f64)?;
            changes::measure(shared, trained, |position, block| {
                fixed_point::add(&mut self.sums[position..], block, weight as f64);
            });
        } else {
            changes::check(shared, trained, self.limit)?;
            let mut update = Vec::with_capacity(self.floats);
            changes::measure(shared, trained, |_, block| update.extend_from_slice(block));
            self.held.push(update);
        }
        let products = weighted_integers(trained, weight);
        for (sum, product) in self.counters.iter_mut().zip(products) {
            *sum += product;
        }
        Ok(())
    }

    /// The model that follows `shared`: what all ranks have added is combined, and the parameters'
    /// part goes through `step`. The averager is then ready for the next round.
    pub fn next_model(
        &mut self,
        group: &Group,
        participation: &Participation,
        shared: &Tensors,
        step: impl FnOnce(&mut [f64]),
    ) -> Result<Result<Tensors, Overflow>> {
        if !self.counters.is_empty() {
            group.all_reduce(&mut self.counters, Op::Sum)?;
        }
        let (parameters, mut robust_changes) = (self.parameters, Vec::new());
        let changes = if self.aggregate == Aggregate::Mean {
            self.mean(group, participation.weight as f64)?
        } else {
            let held = std::mem::take(&mut self.held);
            robust_changes.resize(self.floats, 0.0);
            robust::combine(
                group,
                self.aggregate,
                &held,
                &participation.counts,
                &mut robust_changes,
            )?;
            robust_changes.as_mut_slice()
        };
        step(&mut changes[..parameters]);

        let mut model = shared.clone();
        let applied = changes::apply(&mut model, changes);
        self.sums.fill(0);
        let mut counters = self.counters.iter_mut().map(std::mem::take);
        for values in model.values_mut() {
            values.divide_integers(&mut counters, participation.weight);
        }
        Ok(applied.map(|()| model))
    }

    /// The mean update over all ranks, which takes the place of the sums.
    fn mean(&mut self, group: &Group, total: f64) -> Result<&mut [f64]> {
        // Buffers always travel exactly: an error as large as a small variance could negate it.
        let lossy = if self.wire.is_exact() { 0 } else { self.parameters };
        if lossy < self.sums.len() {
            group.all_reduce(&mut self.sums[lossy..], Op::Sum)?;
        }
        let changes = fixed_point::divide_in_place(&mut self.sums, total);
        self.wire.sum(group, &mut changes[..lossy])?;
        Ok(changes)
    }
}

fn weighted_integers(model: &Tensors, weight: u64) -> Vec<i128> {
    let mut products = Vec::new();
    for (_, tensor) in model.iter() {
        tensor.values.weigh_integers(weight, &mut products);
    }
    products
}
