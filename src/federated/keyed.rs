//! Random choices that depend on (seed, round, client) alone, so that every rank makes the same.
//!
//! The recipes are written out here because those of `rand` may change between its releases, and
//! a seed must keep its model.

use std::collections::BTreeSet;
use std::f64::consts::TAU;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

/// Keeps the streams of one (seed, round, client) apart. The numbers must never change.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Selection = 1,
    Training = 2,
    Dropout = 3,
    Speed = 4,
}

pub(super) struct Draws(ChaCha8Rng);

impl Draws {
    pub fn new(seed: u64, purpose: Purpose, round: usize, client: usize) -> Self {
        let key = [seed, purpose as u64, round as u64, client as u64].map(u64::to_le_bytes);
        Self(ChaCha8Rng::from_seed(bytemuck::cast(key)))
    }

    pub fn word(&mut self) -> u64 {
        self.0.next_u64()
    }

    /// Uniform in [0, 1).
    pub fn unit(&mut self) -> f64 {
        (self.word() >> 11) as f64 / (1_u64 << 53) as f64
    }

    /// Standard normal, by Box and Muller's transform.
    pub fn normal(&mut self) -> f64 {
        (-2.0 * (1.0 - self.unit()).ln()).sqrt() * (TAU * self.unit()).cos()
    }

    /// `count` different numbers below `bound`, ascending, by Floyd's algorithm.
    pub fn subset(&mut self, count: usize, bound: usize) -> Vec<usize> {
        let mut chosen = BTreeSet::new();
        for top in bound - count..bound {
            let draw = ((u128::from(self.word()) * (top as u128 + 1)) >> 64) as usize;
            if !chosen.insert(draw) {
                chosen.insert(top);
            }
        }
        chosen.into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subsets_are_whole_and_favour_nobody() {
        let mut counts = [0; 10];
        for round in 0..10_000 {
            let subset = Draws::new(1, Purpose::Selection, round, 0).subset(3, 10);
            assert_eq!(subset.len(), 3);
            for client in subset {
                counts[client] += 1;
            }
        }
        assert!(counts.iter().all(|count| (2_800..3_200).contains(count)), "{counts:?}");
    }

    #[test]
    fn normal_draws_have_mean_zero_and_variance_one() {
        let mut draws = Draws::new(1, Purpose::Speed, 0, 0);
        let sample: Vec<f64> = (0..10_000).map(|_| draws.normal()).collect();
        let moment = |power| sample.iter().map(|x| x.powi(power)).sum::<f64>() / 10_000.0;
        assert!(moment(1).abs() < 0.05 && (moment(2) - 1.0).abs() < 0.05);
    }
}
