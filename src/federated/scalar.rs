//! The element types of a tensor, and one container for all of them.

use std::fmt::Debug;

use half::{bf16, f16};
use safetensors::Dtype;

/// An element of a tensor: `f64`, `f32`, `f16`, `bf16`, `i64`, `i32`, `u64`, `u32` or `u8`.
///
/// The trait is sealed, so that types can be added.
pub trait Scalar: Copy + Debug + PartialEq + Send + Sync + 'static + Stored {}

/// Seals [`Scalar`], and moves vectors in and out of [`Values`].
pub trait Stored: bytemuck::Pod {
    #[doc(hidden)]
    const NAME: &str;
    #[doc(hidden)]
    fn wrap(values: Vec<Self>) -> Values;
    #[doc(hidden)]
    fn peel(values: &Values) -> Option<&[Self]>;
}

macro_rules! scalars {
    ($($variant:ident($type:ident)),*) => {
        /// A tensor's elements in row-major order.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Values {
            $($variant(Vec<$type>)),*
        }

        impl Values {
            pub fn type_name(&self) -> &'static str {
                match self { $(Self::$variant(_) => $type::NAME),* }
            }

            pub fn dtype(&self) -> Dtype {
                match self { $(Self::$variant(_) => Dtype::$variant),* }
            }

            pub fn len(&self) -> usize {
                match self { $(Self::$variant(values) => values.len()),* }
            }

            pub fn bytes(&self) -> &[u8] {
                match self { $(Self::$variant(values) => bytemuck::cast_slice(values)),* }
            }

            pub fn bytes_mut(&mut self) -> &mut [u8] {
                match self { $(Self::$variant(values) => bytemuck::cast_slice_mut(values)),* }
            }

            /// Copies from bytes of any alignment. `None` for a type that is no [`Scalar`].
            pub fn from_bytes(dtype: Dtype, bytes: &[u8]) -> Option<Self> {
                match dtype {
                    $(Dtype::$variant => Some(Self::$variant(bytemuck::pod_collect_to_vec(bytes))),)*
                    _ => None,
                }
            }
        }

        $(
            impl Scalar for $type {}

            impl Stored for $type {
                const NAME: &str = stringify!($type);

                fn wrap(values: Vec<Self>) -> Values {
                    Values::$variant(values)
                }

                fn peel(values: &Values) -> Option<&[Self]> {
                    if let Values::$variant(values) = values { Some(values) } else { None }
                }
            }
        )*
    };
}

scalars!(F64(f64), F32(f32), F16(f16), BF16(bf16), I64(i64), I32(i32), U64(u64), U32(u32), U8(u8));

/// Evaluates `$body` with the vector inside `$values` if it holds floats, else `$otherwise`.
macro_rules! with_floats {
    ($values:expr, |$floats:ident| $body:expr, $otherwise:expr) => {{
        use $crate::federated::scalar::Values;
        match $values {
            Values::F64($floats) => $body,
            Values::F32($floats) => $body,
            Values::F16($floats) => $body,
            Values::BF16($floats) => $body,
            _ => $otherwise,
        }
    }};
}
pub(super) use with_floats;

macro_rules! with_integers {
    ($values:expr, |$integers:ident| $body:expr) => {
        match $values {
            Values::I64($integers) => $body,
            Values::I32($integers) => $body,
            Values::U64($integers) => $body,
            Values::U32($integers) => $body,
            Values::U8($integers) => $body,
            _ => {}
        }
    };
}

impl Values {
    pub fn holds_floats(&self) -> bool {
        with_floats!(self, |_floats| true, false)
    }

    /// Appends each integer times `weight`. Floats add nothing.
    pub fn weigh_integers(&self, weight: u64, products: &mut Vec<i128>) {
        let weight = i128::from(weight);
        with_integers!(self, |own| products.extend(own.iter().map(|&x| i128::from(x) * weight)));
    }

    /// Sets each integer to the next of `sums` over `total`, truncated. Floats take nothing.
    pub fn divide_integers(&mut self, sums: &mut impl Iterator<Item = i128>, total: u64) {
        // A mean lies between its terms, so it fits their type.
        let mut means = sums.map(|sum| sum / i128::from(total));
        with_integers!(self, |own| own.iter_mut().zip(&mut means).for_each(|(x, m)| *x = m as _));
    }
}

/// A floating-point [`Scalar`]. Arithmetic on any of them goes through `f64`.
pub(super) trait Float: Scalar {
    const LARGEST: f64;
    fn widen(self) -> f64;
    fn narrow(value: f64) -> Self;
}

macro_rules! float {
    ($type:ident, $largest:expr, $narrow:expr) => {
        impl Float for $type {
            const LARGEST: f64 = $largest;

            #[inline]
            fn widen(self) -> f64 {
                f64::from(self)
            }

            #[inline]
            fn narrow(value: f64) -> Self {
                $narrow(value)
            }
        }
    };
}

float!(f64, f64::MAX, std::convert::identity);
float!(f32, f32::MAX as f64, |value| value as f32);
// The `const` conversions round in software, so their result does not depend on the CPU.
float!(f16, f16::MAX.to_f64_const(), f16::from_f64_const);
float!(bf16, bf16::MAX.to_f64_const(), bf16::from_f64_const);

/// The position of the first `false`. A pass that never stops early comes first, because that one
/// vectorises.
#[inline(always)]
pub(super) fn first_false(mut tests: impl Iterator<Item = bool> + Clone) -> Option<usize> {
    let mut all_pass = true;
    for passes in tests.clone() {
        all_pass &= passes;
    }
    if all_pass { None } else { tests.position(|passes| !passes) }
}
