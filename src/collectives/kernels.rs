//! The element-wise loops, compiled for each vector width and chosen at run time.
//!
//! They work on bytes of any alignment, since links deliver those. Every operator gives the same
//! bits with its operands either way round, so two ranks that combine each other's data agree.
// The dispatch that `multiversion` generates calls a clone only after detecting its CPU features.
#![allow(unsafe_code)]

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::element::{DType, Op};

/// Updates the first slice from the second, which holds as many elements.
pub(crate) type Kernel = fn(&mut [u8], &[u8]);

/// How to reduce one type with one operator.
#[derive(Clone, Copy)]
pub(crate) struct Reduction {
    /// The type that is sent and combined.
    pub wire: DType,
    pub combine: Kernel,
    /// To the wire type and back, if that is not the caller's. Both sides must be aligned.
    pub convert: Option<(Kernel, Kernel)>,
    /// What remains to do with the wire elements, given the number of ranks.
    pub finish: Option<fn(&mut [u8], usize)>,
}

impl Reduction {
    #[inline]
    pub fn new(dtype: DType, op: Op) -> Self {
        match (dtype, op) {
            (DType::F16, _) => Self::of::<f32>(op).through(widen_half::<f16>, narrow_half::<f16>),
            (DType::Bf16, _) => {
                Self::of::<f32>(op).through(widen_half::<bf16>, narrow_half::<bf16>)
            }
            (DType::U8, Op::Mean) => Self::wide_mean::<u8, u32>(),
            (DType::I32, Op::Mean) => Self::wide_mean::<i32, i64>(),
            (DType::U32, Op::Mean) => Self::wide_mean::<u32, u64>(),
            (DType::I64, Op::Mean) => Self::wide_mean::<i64, i128>(),
            (DType::U64, Op::Mean) => Self::wide_mean::<u64, i128>(),
            (DType::F64, _) => Self::of::<f64>(op),
            (DType::F32, _) => Self::of::<f32>(op),
            (DType::I128, _) => Self::of::<i128>(op),
            (DType::I64, _) => Self::of::<i64>(op),
            (DType::I32, _) => Self::of::<i32>(op),
            (DType::U64, _) => Self::of::<u64>(op),
            (DType::U32, _) => Self::of::<u32>(op),
            (DType::U8, _) => Self::of::<u8>(op),
        }
    }

    fn of<T: Number>(op: Op) -> Self {
        let combine: Kernel = match op {
            Op::Sum | Op::Mean => |ours, theirs| zip(ours, theirs, T::sum),
            Op::Product => |ours, theirs| zip(ours, theirs, T::product),
            Op::Min => |ours, theirs| zip(ours, theirs, T::least),
            Op::Max => |ours, theirs| zip(ours, theirs, T::greatest),
        };
        Self {
            wire: T::DTYPE,
            combine,
            convert: None,
            finish: (op == Op::Mean).then_some(divide::<T>),
        }
    }

    fn wide_mean<Narrow: Pod + TryFrom<Wide>, Wide: Number + From<Narrow>>() -> Self {
        Self::of::<Wide>(Op::Mean).through(
            |wide, narrow| zip(wide, narrow, |_: Wide, value: Narrow| value.into()),
            // A mean lies between its terms, so it fits their type.
            |narrow, wide| {
                zip(narrow, wide, |own: Narrow, mean: Wide| mean.try_into().unwrap_or(own))
            },
        )
    }

    fn through(self, widen: Kernel, narrow: Kernel) -> Self {
        Self { convert: Some((widen, narrow)), ..self }
    }
}

// NEON needs no clone: it is part of every 64-bit Arm target.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn zip<A: Pod, B: Pod, F: Fn(A, B) -> A>(ours: &mut [u8], theirs: &[u8], combine: F) {
    for (ours, theirs) in
        ours.chunks_exact_mut(size_of::<A>()).zip(theirs.chunks_exact(size_of::<B>()))
    {
        let value = combine(pod_read_unaligned(ours), pod_read_unaligned(theirs));
        ours.copy_from_slice(bytes_of(&value));
    }
}

#[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn divide<T: Number>(sums: &mut [u8], count: usize) {
    for sum in sums.chunks_exact_mut(size_of::<T>()) {
        let mean = pod_read_unaligned::<T>(sum).divided(count);
        sum.copy_from_slice(bytes_of(&mean));
    }
}

fn widen_half<H: Pod>(wide: &mut [u8], narrow: &[u8])
where
    [H]: HalfFloatSliceExt,
{
    bytemuck::cast_slice::<u8, H>(narrow).convert_to_f32_slice(bytemuck::cast_slice_mut(wide));
}

fn narrow_half<H: Pod>(narrow: &mut [u8], wide: &[u8])
where
    [H]: HalfFloatSliceExt,
{
    bytemuck::cast_slice_mut::<u8, H>(narrow).convert_from_f32_slice(bytemuck::cast_slice(wide));
}

trait Number: super::element::sealed::Typed {
    fn sum(self, other: Self) -> Self;
    fn product(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
    fn divided(self, count: usize) -> Self;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn product(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }

            #[inline(always)]
            fn least(self, other: Self) -> Self {
                self.min(other)
            }

            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                self.max(other)
            }

            #[inline(always)]
            fn divided(self, count: usize) -> Self {
                Self::try_from(count).map_or(0, |count| self / count)
            }
        }
    )*};
}
integers!(i128, i64, i32, u64, u32, u8);

// Hardware passes on the payload of whichever NaN comes first, so each result is made the one NaN.
macro_rules! floats {
    ($($type:ty),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                let sum = self + other;
                if sum.is_nan() { Self::NAN } else { sum }
            }

            #[inline(always)]
            fn product(self, other: Self) -> Self {
                let product = self * other;
                if product.is_nan() { Self::NAN } else { product }
            }

            #[inline(always)]
            fn least(self, other: Self) -> Self {
                let least = if self.total_cmp(&other).is_le() { self } else { other };
                if self.is_nan() | other.is_nan() { Self::NAN } else { least }
            }

            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                let greatest = if self.total_cmp(&other).is_ge() { self } else { other };
                if self.is_nan() | other.is_nan() { Self::NAN } else { greatest }
            }

            #[inline(always)]
            fn divided(self, count: usize) -> Self {
                self / count as Self
            }
        }
    )*};
}
floats!(f64, f32);

#[cfg(test)]
mod tests {
    use super::*;

    /// The bits of `a op b`, from a misaligned operand long enough for the vector loop.
    fn combined(op: Op, a: f32, b: f32) -> u32 {
        let mut ours = [a; 131];
        let theirs = [&[0], bytemuck::cast_slice(&[b; 131])].concat();
        (Reduction::new(DType::F32, op).combine)(bytemuck::cast_slice_mut(&mut ours), &theirs[1..]);
        assert!(ours.iter().all(|value| value.to_bits() == ours[0].to_bits()));
        ours[0].to_bits()
    }

    #[test]
    fn the_order_of_two_operands_never_changes_a_bit() {
        let odd_nan = f32::from_bits(0xffc0_1234);
        let values = [0.0, -0.0, 1.5, -3.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, odd_nan];
        for op in [Op::Sum, Op::Product, Op::Min, Op::Max] {
            for (a, b) in values.iter().flat_map(|&a| values.map(|b| (a, b))) {
                assert_eq!(combined(op, a, b), combined(op, b, a), "{a} {op} {b}");
            }
        }
    }

    #[test]
    fn min_and_max_keep_a_nan_and_order_the_zeros() {
        assert!(f32::from_bits(combined(Op::Min, 1.0, f32::NAN)).is_nan());
        assert!(f32::from_bits(combined(Op::Max, f32::NAN, 1.0)).is_nan());
        assert_eq!(combined(Op::Min, 0.0, -0.0), (-0.0f32).to_bits());
        assert_eq!(combined(Op::Max, -0.0, 0.0), 0);
    }
}
