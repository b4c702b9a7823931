//! All that passes between sites while they agree on a model's inputs.
//!
//! Statistics travel only as sums of integers. These come out the same in any order, and are what
//! secure aggregation can hide. Names cannot be summed, so they are gathered.

use anyhow::Result;
use bytemuck::Pod;
use noderun::{Group, Op};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A real number is summed in fixed point, as digits of 32 bits. These span 2⁻²⁵⁶ to 2³²⁰, which
/// holds the squares of all usable values.
const DIGITS: i32 = 18;
const LOWEST_DIGIT: i32 = -8;

/// The ranks whose data are taken together.
#[derive(Clone, Copy)]
pub struct Sites<'a>(Option<&'a Group>);

impl<'a> Sites<'a> {
    /// This process's data, and no others.
    pub const ALONE: Self = Self(None);

    pub fn of(group: &'a Group) -> Self {
        Self(Some(group))
    }

    pub fn is_alone(self) -> bool {
        self.0.is_none()
    }

    /// Every site's value, in the order of the ranks.
    pub fn gather<T: Serialize + DeserializeOwned>(self, own: T) -> Result<Vec<T>> {
        match self.0 {
            Some(group) => Ok(group.all_gather_value(&own)?),
            None => Ok(vec![own]),
        }
    }

    /// Replaces each `u64` in `counts` with its sum over the sites, wrapping.
    pub fn add_up<T: Pod>(self, counts: &mut [T]) -> Result<()> {
        if let Some(group) = self.0 {
            group.all_reduce(bytemuck::cast_slice_mut::<T, u64>(counts), Op::Sum)?;
        }
        Ok(())
    }

    /// Each value's sum over the sites.
    pub fn sums(self, values: impl IntoIterator<Item = f64>) -> Result<Vec<f64>> {
        let mut digits = Vec::from_iter(values.into_iter().flat_map(digits_of));
        self.add_up(&mut digits)?;
        Ok(digits.as_chunks().0.iter().map(value_of).collect())
    }
}

fn digit_weights() -> impl DoubleEndedIterator<Item = f64> + ExactSizeIterator {
    (LOWEST_DIGIT..LOWEST_DIGIT + DIGITS).map(|place| 2f64.powi(32 * place))
}

fn digits_of(mut value: f64) -> [i64; DIGITS as usize] {
    let mut digits = [0; DIGITS as usize];
    for (digit, weight) in digits.iter_mut().zip(digit_weights()).rev() {
        *digit = (value / weight) as i64;
        value -= *digit as f64 * weight;
    }
    digits
}

fn value_of(digits: &[i64; DIGITS as usize]) -> f64 {
    digits.iter().zip(digit_weights()).rev().map(|(&digit, weight)| digit as f64 * weight).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_are_exact_at_any_magnitude() {
        let values = [[1e80, 1e-40, -0.1], [3.0, 1e-40, 0.0], [-1e80, 2e-40, 0.0]];
        let sums = noderun::local(3, |node| {
            Ok(Sites::of(&node.world()).sums(values[node.rank()]).unwrap())
        });
        assert_eq!(sums.unwrap(), [[3.0, 4e-40, -0.1]; 3]);
    }
}
