//! Sums that do not depend on their order: each term is cut once to a multiple of 2^-63, and from
//! then on is an `i128`.
//!
//! The scale is fixed, so it needs no knowledge of the weights, which clients report only after
//! training. The work is done on 64-bit halves, which vectorise; a cast between `f64` and `i128`
//! is a library call.

use multiversion::multiversion;

const FRACTION_BITS: u32 = 63;
const ONE: f64 = (1_u64 << FRACTION_BITS) as f64;

/// The smallest step of a sum.
pub(super) const UNIT: f64 = 1.0 / ONE;
/// The magnitudes of a sum's terms must add up to less than this, which is half of what fits.
pub(super) const RANGE: f64 = (1_u64 << (126 - FRACTION_BITS)) as f64;

/// Adds `weight` times `terms` to `sums`.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub(super) fn add(sums: &mut [i128], terms: &[f64], weight: f64) {
    let halves: &mut [[u64; 2]] = bytemuck::cast_slice_mut(sums);
    for ([low, high], term) in halves.iter_mut().zip(terms) {
        let [term_low, term_high] = to_fixed(term * weight);
        *low = low.wrapping_add(term_low);
        *high = high.wrapping_add(term_high).wrapping_add(u64::from(*low < term_low));
    }
}

/// Turns `sums` into their quotients by `divisor`, which take over the first half of their memory.
pub(super) fn divide_in_place(sums: &mut [i128], divisor: f64) -> &mut [f64] {
    let length = sums.len();
    for index in 0..length {
        // This overwrites half of the sum at `index / 2`, which has been read.
        let quotient = to_float(sums[index]) / divisor;
        bytemuck::cast_slice_mut::<_, f64>(sums)[index] = quotient;
    }
    &mut bytemuck::cast_slice_mut(sums)[..length]
}

/// The low and the high half of a value within [`RANGE`], cut toward zero.
#[inline(always)]
fn to_fixed(value: f64) -> [u64; 2] {
    const EXPONENT_BIAS: u64 = 1023;
    let bits = value.to_bits();
    // Start with the leading 1 in bit 127, and shift down. Zeros and subnormals, which have no
    // such 1, are shifted out altogether.
    let significand = (bits << 11) | (1 << 63);
    let shift = (EXPONENT_BIAS + 127 - u64::from(FRACTION_BITS)).wrapping_sub((bits >> 52) & 0x7ff);
    let down = |by: u64| if by < 64 { significand >> by } else { 0 };
    let up = |by: u64| if by < 64 { significand << by } else { 0 };
    let (low, high) = (up(64_u64.wrapping_sub(shift)) | down(shift.wrapping_sub(64)), down(shift));
    if value.is_sign_negative() {
        [low.wrapping_neg(), (!high).wrapping_add(u64::from(low == 0))]
    } else {
        [low, high]
    }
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
        for exponent in (-80..63).chain([-1060, -2000]).cycle().take(50_000) {
            let value = (draws.unit() * 2.0 - 1.0) * 2_f64.powi(exponent);
            let (before, fixed) = (i128::from(draws.word()), (value * ONE) as i128);
            let mut sums = [before; 19];
            add(&mut sums, &[value; 19], 1.0);
            assert_eq!(sums, [before + fixed; 19], "{value:e}");
            assert_eq!(to_float(fixed), fixed as f64 * UNIT, "{value:e}");
        }
    }

    #[test]
    fn a_small_term_survives_large_ones_that_cancel() {
        let mut sums = [0; 3];
        for large in [1e15, -1e15] {
            add(&mut sums, &[large; 3], 2.0);
            add(&mut sums, &[0.001, -0.25, 7.0], 2.0);
        }
        assert_eq!(divide_in_place(&mut sums, 4.0), [0.001, -0.25, 7.0]);
    }
}
