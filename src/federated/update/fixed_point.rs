//! Sums that do not depend on their order: each term is cut once to a multiple of 2^-63, and from
//! then on is an `i128`.
//!
//! The scale is fixed, so it needs no knowledge of the weights, which clients report only after
//! training. Conversions go through two 64-bit halves, which take one instruction each; a cast
//! between `f64` and `i128` is a library call.

const FRACTION_BITS: u32 = 63;
const ONE: f64 = (1_u64 << FRACTION_BITS) as f64;

/// The smallest step of a sum.
pub(super) const UNIT: f64 = 1.0 / ONE;
/// The magnitudes of a sum's terms must add up to less than this, which is half of what fits.
pub(super) const RANGE: f64 = (1_u64 << (126 - FRACTION_BITS)) as f64;

/// Adds `weight` times `terms` to `sums`.
pub(super) fn add(sums: &mut [i128], terms: &[f64], weight: f64) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += to_fixed(term * weight);
    }
}

/// Sets `quotients` to `sums` over `divisor`, and `sums` back to zero.
pub(super) fn drain(sums: &mut [i128], divisor: f64, quotients: &mut [f64]) {
    for (quotient, sum) in quotients.iter_mut().zip(sums) {
        *quotient = to_float(std::mem::take(sum)) / divisor;
    }
}

#[inline]
fn to_fixed(value: f64) -> i128 {
    let whole = value as i64;
    let fraction = ((value - whole as f64) * ONE) as i64;
    (i128::from(whole) << FRACTION_BITS) + i128::from(fraction)
}

#[inline]
fn to_float(sum: i128) -> f64 {
    // With a signed low half, a small negative sum is not the difference of two large numbers.
    let low = sum as i64;
    let high = ((sum - i128::from(low)) >> 64) as i64;
    high as f64 * 2.0 + low as f64 * UNIT
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::federated::keyed::{Draws, Purpose};

    #[test]
    fn conversions_agree_with_the_casts_at_every_magnitude() {
        let mut draws = Draws::new(0, Purpose::Training, 0, 0);
        for exponent in (-80..63).cycle().take(50_000) {
            let value = (draws.unit() * 2.0 - 1.0) * 2_f64.powi(exponent);
            let fixed = to_fixed(value);
            assert_eq!(fixed, (value * ONE) as i128, "{value:e}");
            assert_eq!(to_float(fixed), fixed as f64 * UNIT, "{value:e}");
        }
    }

    #[test]
    fn a_small_term_survives_large_ones_that_cancel() {
        let (mut sums, mut mean) = ([0], [0.0]);
        [1e15, 0.001, -1e15].into_iter().for_each(|term| add(&mut sums, &[term], 3.0));
        drain(&mut sums, 3.0, &mut mean);
        assert_eq!((sums, mean), ([0], [0.001]));
    }
}
