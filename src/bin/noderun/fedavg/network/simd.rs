//! Sixteen `f32` lanes on whatever vector unit this CPU has.
//!
//! The lane count is the same everywhere, so the order of additions is too: the instruction set
//! decides only how many registers a [`Vector`] takes.
#![allow(unsafe_code)]

use bytemuck::{Pod, Zeroable};

pub const LANES: usize = 16;

/// A vector in memory: one cache line.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Lanes(pub [f32; LANES]);

/// A vector in registers. Code that is generic over it must be `#[inline(always)]` all the way up
/// to [`Kernel::run`], or it is compiled without the instructions that it needs to be fast.
pub trait Vector: Copy {
    /// Whether two dozen of these fit in the registers at once.
    const ROOMY: bool;

    fn splat(value: f32) -> Self;
    fn load(lanes: &Lanes) -> Self;
    fn lanes(self) -> Lanes;
    fn add(self, other: Self) -> Self;
    /// `self * factor + addend`.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// Per lane, `then` where `self > other` and `otherwise` elsewhere, NaN included.
    fn if_above(self, other: Self, then: Self, otherwise: Self) -> Self;

    /// Keeps a NaN, so that a diverged model shows.
    #[inline(always)]
    fn relu(self) -> Self {
        let zero = Self::splat(0.0);
        zero.if_above(self, zero, self)
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        let Lanes(all) = self.lanes();
        let mut four = [0.0; 4];
        for lane in 0..4 {
            four[lane] = (all[lane] + all[lane + 8]) + (all[lane + 4] + all[lane + 12]);
        }
        (four[0] + four[2]) + (four[1] + four[3])
    }
}

/// A computation that is compiled once per instruction set.
pub trait Kernel {
    fn run<V: Vector>(self);
}

/// An instruction set that this CPU has; there is no other way to get one.
#[derive(Clone, Copy, Debug)]
pub struct Unit(Set);

#[derive(Clone, Copy, Debug)]
enum Set {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    /// For x86 without FMA, which would emulate it very slowly. The one set with bits of its own.
    #[cfg(target_arch = "x86_64")]
    Unfused,
    /// For other CPUs. On x86 only tests run it.
    #[cfg(any(test, not(target_arch = "x86_64")))]
    Fused,
}

impl Unit {
    pub fn best() -> Self {
        Self::available().next().expect("every CPU has a portable set")
    }

    /// Fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        let sets = [
            #[cfg(target_arch = "x86_64")]
            (Set::Avx512, is_x86_feature_detected!("avx512f")),
            #[cfg(target_arch = "x86_64")]
            (Set::Avx2, is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")),
            #[cfg(target_arch = "x86_64")]
            (Set::Unfused, true),
            #[cfg(any(test, not(target_arch = "x86_64")))]
            (Set::Fused, true),
        ];
        sets.into_iter().filter_map(|(set, present)| present.then_some(Self(set)))
    }

    pub fn run(self, kernel: impl Kernel) {
        match self.0 {
            // SAFETY: `available` saw the feature.
            #[cfg(target_arch = "x86_64")]
            Set::Avx512 => unsafe { x86::run_avx512(kernel) },
            // SAFETY: `available` saw both features.
            #[cfg(target_arch = "x86_64")]
            Set::Avx2 => unsafe { x86::run_avx2(kernel) },
            #[cfg(target_arch = "x86_64")]
            Set::Unfused => kernel.run::<Portable<false>>(),
            #[cfg(any(test, not(target_arch = "x86_64")))]
            Set::Fused => kernel.run::<Portable<true>>(),
        }
    }

    #[cfg(test)]
    pub fn is_fused(self) -> bool {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Set::Unfused => false,
            _ => true,
        }
    }
}

/// Plain loops, which the compiler turns into NEON or SSE. `FUSED` rounds a multiply-add once, as
/// the other instruction sets do.
#[derive(Clone, Copy)]
struct Portable<const FUSED: bool>(Lanes);

impl<const FUSED: bool> Portable<FUSED> {
    #[inline(always)]
    fn from_fn(value: impl FnMut(usize) -> f32) -> Self {
        Self(Lanes(std::array::from_fn(value)))
    }

    #[inline(always)]
    fn at(&self, lane: usize) -> f32 {
        self.0.0[lane]
    }
}

impl<const FUSED: bool> Vector for Portable<FUSED> {
    const ROOMY: bool = false;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self(Lanes([value; LANES]))
    }

    #[inline(always)]
    fn load(lanes: &Lanes) -> Self {
        Self(*lanes)
    }

    #[inline(always)]
    fn lanes(self) -> Lanes {
        self.0
    }

    #[inline]
    fn add(self, other: Self) -> Self {
        Self::from_fn(|lane| self.at(lane) + other.at(lane))
    }

    #[inline]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self::from_fn(|lane| {
            let (a, b, c) = (self.at(lane), factor.at(lane), addend.at(lane));
            if FUSED { a.mul_add(b, c) } else { a * b + c }
        })
    }

    #[inline]
    fn if_above(self, other: Self, then: Self, otherwise: Self) -> Self {
        let pick = |lane: usize| if self.at(lane) > other.at(lane) { &then } else { &otherwise };
        Self::from_fn(|lane| pick(lane).at(lane))
    }
}

/// The two types here are private, and reach a kernel only through the `run_` function that has
/// their CPU features. That is the "feature is present" of every safety comment below.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{Kernel, Lanes, Vector};

    #[target_feature(enable = "avx512f")]
    pub fn run_avx512(kernel: impl Kernel) {
        kernel.run::<Avx512>();
    }

    #[target_feature(enable = "avx2,fma")]
    pub fn run_avx2(kernel: impl Kernel) {
        kernel.run::<Avx2>();
    }

    #[derive(Clone, Copy)]
    struct Avx512(__m512);

    impl Vector for Avx512 {
        const ROOMY: bool = true;

        #[inline(always)]
        fn splat(value: f32) -> Self {
            // SAFETY: the feature is present.
            Self(unsafe { _mm512_set1_ps(value) })
        }

        #[inline(always)]
        fn load(lanes: &Lanes) -> Self {
            // SAFETY: both types are sixteen floats.
            Self(unsafe { transmute::<Lanes, __m512>(*lanes) })
        }

        #[inline(always)]
        fn lanes(self) -> Lanes {
            // SAFETY: both types are sixteen floats.
            unsafe { transmute::<__m512, Lanes>(self.0) }
        }

        #[inline(always)]
        fn add(self, other: Self) -> Self {
            // SAFETY: the feature is present.
            Self(unsafe { _mm512_add_ps(self.0, other.0) })
        }

        #[inline(always)]
        fn mul_add(self, factor: Self, addend: Self) -> Self {
            // SAFETY: the feature is present.
            Self(unsafe { _mm512_fmadd_ps(self.0, factor.0, addend.0) })
        }

        #[inline(always)]
        fn if_above(self, other: Self, then: Self, otherwise: Self) -> Self {
            // SAFETY: the feature is present.
            Self(unsafe {
                let above = _mm512_cmp_ps_mask::<_CMP_GT_OQ>(self.0, other.0);
                _mm512_mask_blend_ps(above, otherwise.0, then.0)
            })
        }
    }

    #[derive(Clone, Copy)]
    struct Avx2([__m256; 2]);

    impl Vector for Avx2 {
        const ROOMY: bool = false;

        #[inline(always)]
        fn splat(value: f32) -> Self {
            // SAFETY: the feature is present.
            Self([unsafe { _mm256_set1_ps(value) }; 2])
        }

        #[inline(always)]
        fn load(lanes: &Lanes) -> Self {
            // SAFETY: both types are sixteen floats.
            Self(unsafe { transmute::<Lanes, [__m256; 2]>(*lanes) })
        }

        #[inline(always)]
        fn lanes(self) -> Lanes {
            // SAFETY: both types are sixteen floats.
            unsafe { transmute::<[__m256; 2], Lanes>(self.0) }
        }

        #[inline(always)]
        fn add(self, Self(b): Self) -> Self {
            let Self(a) = self;
            // SAFETY: the feature is present.
            Self(unsafe { [_mm256_add_ps(a[0], b[0]), _mm256_add_ps(a[1], b[1])] })
        }

        #[inline(always)]
        fn mul_add(self, Self(b): Self, Self(c): Self) -> Self {
            let Self(a) = self;
            // SAFETY: the feature is present.
            Self(unsafe { [_mm256_fmadd_ps(a[0], b[0], c[0]), _mm256_fmadd_ps(a[1], b[1], c[1])] })
        }

        #[inline(always)]
        fn if_above(self, Self(b): Self, Self(then): Self, Self(otherwise): Self) -> Self {
            let Self(a) = self;
            // SAFETY: the feature is present.
            Self(unsafe {
                [
                    _mm256_blendv_ps(
                        otherwise[0],
                        then[0],
                        _mm256_cmp_ps::<_CMP_GT_OQ>(a[0], b[0]),
                    ),
                    _mm256_blendv_ps(
                        otherwise[1],
                        then[1],
                        _mm256_cmp_ps::<_CMP_GT_OQ>(a[1], b[1]),
                    ),
                ]
            })
        }
    }
}
