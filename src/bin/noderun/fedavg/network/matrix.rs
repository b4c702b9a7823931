//! Matrices with rows of whole vectors, and the register tile that every layer is made of.

use super::simd::{LANES, Lanes, Vector};

/// A row-major matrix. Each row is padded to whole vectors.
#[derive(Clone, Debug)]
pub struct Matrix {
    /// Vectors in a row.
    pub width: usize,
    pub vectors: Vec<Lanes>,
}

impl Matrix {
    pub fn zeros(rows: usize, columns: usize) -> Self {
        let width = columns.div_ceil(LANES);
        Self { width, vectors: vec![Lanes::default(); rows * width] }
    }

    /// Values from the start of one row to the start of the next.
    #[inline(always)]
    pub fn stride(&self) -> usize {
        self.width * LANES
    }

    #[inline(always)]
    pub fn values(&self) -> &[f32] {
        bytemuck::cast_slice(&self.vectors)
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[f32] {
        bytemuck::cast_slice(&self.vectors[row * self.width..][..self.width])
    }

    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        bytemuck::cast_slice_mut(&mut self.vectors[row * self.width..][..self.width])
    }

    /// Sets the top left corner to the transpose of `rows` × `columns` values.
    pub fn transpose_from(&mut self, from: &[f32], from_stride: usize, shape: (usize, usize)) {
        let stride = self.stride();
        transpose(from, from_stride, bytemuck::cast_slice_mut(&mut self.vectors), stride, shape);
    }
}

/// Sets `to[column][row]` to `from[row][column]`, in bands that stay in the cache.
pub fn transpose(
    from: &[f32],
    from_stride: usize,
    to: &mut [f32],
    to_stride: usize,
    (rows, columns): (usize, usize),
) {
    const BAND: usize = 8;
    let banded = rows - rows % BAND;
    for first in (0..banded).step_by(BAND) {
        let band: [_; BAND] =
            std::array::from_fn(|i| &from[(first + i) * from_stride..][..columns]);
        for column in 0..columns {
            let to = &mut to[column * to_stride + first..][..BAND];
            for (to, row) in to.iter_mut().zip(band) {
                *to = row[column];
            }
        }
    }
    for row in banded..rows {
        for (column, &value) in from[row * from_stride..][..columns].iter().enumerate() {
            to[column * to_stride + row] = value;
        }
    }
}

/// `M` × `N` running sums that stay in registers.
pub struct Tile<V, const M: usize, const N: usize>(pub [[V; N]; M]);

impl<V: Vector, const M: usize, const N: usize> Tile<V, M, N> {
    #[inline(always)]
    pub fn zeros() -> Self {
        Self([[V::splat(0.0); N]; M])
    }

    /// Adds `factor × across` to one row.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "an index loop unrolls in debug builds too")]
    pub fn add_row(&mut self, row: usize, factor: V, across: &[V; N]) {
        for n in 0..N {
            self.0[row][n] = factor.mul_add(across[n], self.0[row][n]);
        }
    }
}

/// The first `N` of `lanes`.
#[inline(always)]
pub fn load<V: Vector, const N: usize>(lanes: &[Lanes]) -> [V; N] {
    let (lanes, mut vectors) = (&lanes[..N], [V::splat(0.0); N]);
    for n in 0..N {
        vectors[n] = V::load(&lanes[n]);
    }
    vectors
}

/// The first `N` of `values`, each across a whole vector.
#[inline(always)]
pub fn splat<V: Vector, const N: usize>(values: &[f32]) -> [V; N] {
    let (values, mut vectors) = (&values[..N], [V::splat(0.0); N]);
    for n in 0..N {
        vectors[n] = V::splat(values[n]);
    }
    vectors
}

/// Covers `0..$count` with the widest tiles that `$V` has registers for: runs `$body` with `$at`
/// the first index of a tile and the constant `$N` its width.
macro_rules! for_each_tile {
    ($V:ty, $count:expr, |$at:ident, $N:ident| $body:expr) => {{
        let (mut $at, count) = (0, $count);
        while <$V>::ROOMY && $at + 4 <= count {
            const $N: usize = 4;
            $body;
            $at += $N;
        }
        while <$V>::ROOMY && $at + 2 <= count {
            const $N: usize = 2;
            $body;
            $at += $N;
        }
        while $at < count {
            const $N: usize = 1;
            $body;
            $at += $N;
        }
    }};
}
pub(super) use for_each_tile;
