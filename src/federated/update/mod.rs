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
use super::{Aggregate, Strategy, Tensors};
use crate::{Group, Op, Result};

/// The most samples of one client. With [`MAX_CLIENTS`], it keeps weighted integers in an `i128`.
pub(super) const MAX_SAMPLES: u64 = 1 << 40;
const _: () = assert!(MAX_SAMPLES.ilog2() + MAX_CLIENTS.ilog2() + u64::BITS < i128::BITS);

/// A tensor with a value that cannot be averaged, and what is wrong with it.
pub(super) struct BadNumber {
    pub tensor: String,
    pub problem: String,
}

/// Collects the updates of this rank's clients, and combines them with those of the other ranks.
/// It serves one group, and is of no further use after a call on that group has failed.
pub(super) struct Averager {
    aggregate: Aggregate,
    wire: wire::Channel,
    /// How many of the floats are parameters.
    parameters: usize,
    /// The largest weighted change that a client may bring.
    limit: f64,
    /// One client's update, and after [`Self::combine`] the combined one.
    changes: Vec<f64>,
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
            wire: wire::Channel::new(wire),
            parameters,
            limit: range / clients as f64,
            changes: vec![0.0; floats],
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
            changes::measure(shared, trained, self.limit / weight as f64, &mut self.changes)?;
            fixed_point::add(&mut self.sums, &self.changes, weight as f64);
        } else {
            changes::measure(shared, trained, self.limit, &mut self.changes)?;
            self.held.push(self.changes.clone());
        }
        let products = weighted_integers(trained, weight);
        self.counters.iter_mut().zip(products).for_each(|(sum, product)| *sum += product);
        Ok(())
    }

    /// Combines what all ranks have added: `counts` clients on each, with the weight `total`.
    pub fn combine(&mut self, group: &Group, counts: &[usize], total: u64) -> Result<()> {
        if self.aggregate == Aggregate::Mean {
            self.mean(group, total as f64)?;
        } else {
            let held = std::mem::take(&mut self.held);
            robust::combine(group, self.aggregate, &held, counts, &mut self.changes)?;
        }
        if !self.counters.is_empty() {
            group.all_reduce(&mut self.counters, Op::Sum)?;
        }
        Ok(())
    }

    fn mean(&mut self, group: &Group, total: f64) -> Result<()> {
        // Buffers always travel exactly: an error as large as a small variance could negate it.
        let lossy = if self.wire.is_exact() { 0 } else { self.parameters };
        if lossy < self.sums.len() {
            group.all_reduce(&mut self.sums[lossy..], Op::Sum)?;
        }
        fixed_point::drain(&mut self.sums, total, &mut self.changes);
        self.wire.sum(group, &mut self.changes[..lossy])
    }

    /// The model that follows `shared`, once the updates are combined. The error names a tensor
    /// that the strategy's step overflows.
    pub fn next_model(
        &mut self,
        shared: &Tensors,
        strategy: &dyn Strategy,
        memory: &mut Vec<f64>,
        total: u64,
    ) -> Result<Tensors, String> {
        strategy.step(&mut self.changes[..self.parameters], memory);
        let mut model = shared.clone();
        let mut counters = self.counters.iter_mut().map(std::mem::take);
        model.values_mut().for_each(|values| values.divide_integers(&mut counters, total));
        changes::apply(&mut model, &self.changes)?;
        Ok(model)
    }
}

fn weighted_integers(model: &Tensors, weight: u64) -> Vec<i128> {
    let mut products = Vec::new();
    model.iter().for_each(|(_, tensor)| tensor.values.weigh_integers(weight, &mut products));
    products
}
