//! Seeded random draws whose recipes are fixed here, so that no crate upgrade changes a run.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

/// Each use of a seed has a stream of its own.
#[derive(Clone, Copy)]
pub enum Purpose {
    TestSplit = 1,
    Partition = 2,
    Weights = 3,
    Batches = 4,
    ValidationSplit = 5,
}

pub struct Random(ChaCha8Rng);

impl Random {
    pub fn new(seed: u64, purpose: Purpose) -> Self {
        let mut key = [0; 32];
        key[..8].copy_from_slice(&seed.to_le_bytes());
        key[8] = purpose as u8;
        Self(ChaCha8Rng::from_seed(key))
    }

    /// Uniform between 0 and 1, and never either.
    pub fn uniform(&mut self) -> f64 {
        ((self.0.next_u64() >> 12) as f64 + 0.5) / (1u64 << 52) as f64
    }

    /// Uniform in `0..count`, with a bias below `count / 2^64`.
    pub fn below(&mut self, count: usize) -> usize {
        ((u128::from(self.0.next_u64()) * count as u128) >> 64) as usize
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
    }

    /// The logarithm of a Gamma(`shape`) draw, which for a small shape is too tiny to hold itself.
    /// This is Marsaglia and Tsang's method for `shape + 1`, scaled down by `U^(1/shape)`.
    pub fn log_gamma(&mut self, shape: f64) -> f64 {
        let d = shape + 2.0 / 3.0;
        loop {
            let x = self.normal();
            let v = (1.0 + x / (9.0 * d).sqrt()).powi(3);
            if v > 0.0 && self.uniform().ln() < 0.5 * x * x + d * (1.0 - v + v.ln()) {
                return (d * v).ln() + self.uniform().ln() / shape;
            }
        }
    }

    fn normal(&mut self) -> f64 {
        (-2.0 * self.uniform().ln()).sqrt() * (std::f64::consts::TAU * self.uniform()).cos()
    }
}

#[cfg(test)]
impl Random {
    /// `bytes` with a few changed, dropped or repeated, and sometimes cut short.
    pub fn mutated(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut bytes = bytes.to_vec();
        for _ in 0..=self.below(3) {
            let at = self.below(bytes.len());
            match self.below(8) {
                _ if bytes.is_empty() => break,
                0 => bytes.truncate(at),
                1 | 2 => drop(bytes.remove(at)),
                3 | 4 => bytes.insert(at, bytes[self.below(bytes.len())]),
                5 => bytes[at] = bytes[self.below(bytes.len())],
                _ => bytes[at] = self.below(256) as u8,
            }
        }
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gamma_draws_have_the_mean_and_variance_of_their_shape() {
        let mut random = Random::new(1, Purpose::Partition);
        for shape in [0.1, 0.5, 4.0] {
            let draws: Vec<f64> = (0..100_000).map(|_| random.log_gamma(shape).exp()).collect();
            let mean = draws.iter().sum::<f64>() / 1e5;
            let variance = draws.iter().map(|draw| (draw - mean).powi(2)).sum::<f64>() / 1e5;
            assert!((mean / shape - 1.0).abs() < 0.03, "{shape}: mean {mean}");
            assert!((variance / shape - 1.0).abs() < 0.08, "{shape}: variance {variance}");
        }
    }
}
