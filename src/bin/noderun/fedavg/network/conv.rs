//! A 5 × 5 convolution, ReLU and 2 × 2 max-pooling, as one layer.
//!
//! It is a direct convolution with a sample in each lane: a *block* of sixteen samples is a
//! `[channel][y][x]` array of vectors. No lane is idle however few channels there are, and pooling
//! needs no shuffles.

use super::CHUNK;
use super::matrix::{Matrix, Tile, for_each_tile, load, splat};
use super::sgd::{Step, Weights};
use super::simd::{Kernel, LANES, Lanes, Unit, Vector};
use crate::fedavg::shape::Volume;

pub const SIDE: usize = 5;

impl Volume {
    /// What a layer with `channels` filters makes of this. Pooling drops an odd row or column.
    pub fn after_layer(self, channels: usize) -> Self {
        let side = |length: usize| (length + 1 - SIDE) / 2;
        Self { channels, height: side(self.height), width: side(self.width) }
    }
}

pub struct Conv {
    /// A row per (channel, y, x) of the filter. The filters fill at most one vector.
    pub weights: Weights,
    from: Volume,
    pub to: Volume,
    /// Block by block: the activations, and after the backward pass their gradient.
    pub output: Vec<Lanes>,
    /// Which pixel of its window, 1 to 4, gave each activation; 0 if ReLU cut it off.
    winners: Vec<Lanes>,
    /// For one block, the gradient before pooling, as `[y][x][filter]`.
    unpooled: Vec<Lanes>,
    /// The gradient of `weights`, summed over blocks.
    gradient: Matrix,
}

impl Conv {
    pub fn new(from: Volume, filters: usize) -> Self {
        assert!(filters <= LANES);
        let (to, taps) = (from.after_layer(filters), from.channels * SIDE * SIDE);
        let zeros = |count| vec![Lanes::default(); count];
        Self {
            weights: Weights::zeros(taps, filters),
            from,
            to,
            output: zeros(to.size() * CHUNK / LANES),
            winners: zeros(to.size() * CHUNK / LANES),
            unpooled: zeros(to.size() * 4),
            gradient: Matrix::zeros(taps + 1, filters),
        }
    }

    pub fn forward(&mut self, unit: Unit, input: &[Lanes], blocks: usize) {
        for (block, input) in input.chunks_exact(self.from.size()).take(blocks).enumerate() {
            unit.run(Forward { layer: self, input, block });
        }
    }

    /// Descends on the gradient in `output`. With `pass_back`, replaces `input` with its gradient.
    pub fn backward(
        &mut self,
        unit: Unit,
        input: &mut [Lanes],
        blocks: usize,
        step: Step,
        pass_back: bool,
    ) {
        self.gradient.vectors.fill(Lanes::default());
        for (block, input) in input.chunks_exact_mut(self.from.size()).take(blocks).enumerate() {
            unit.run(Unpool { layer: self, block });
            unit.run(AddGradient { layer: self, input });
            if pass_back {
                unit.run(PassBack { layer: self, input });
            }
        }
        unit.run(Descend { layer: self, step });
    }
}

struct Forward<'a> {
    layer: &'a mut Conv,
    input: &'a [Lanes],
    block: usize,
}

impl Kernel for Forward<'_> {
    #[inline(always)]
    fn run<V: Vector>(self) {
        let Conv { weights, from, to, output, winners, .. } = self.layer;
        let (from, to) = (*from, *to);
        let (taps, bias) = weights.matrix.vectors.split_at(weights.inputs);
        let (tap_rows, _) = taps.as_chunks::<SIDE>();
        for y in 0..to.height {
            for x in 0..to.width {
                for_each_tile!(V, to.channels, |filter, N| {
                    // One pooling window: four pixels by N filters.
                    let mut tile = Tile::<V, 4, N>([splat(&bias[0].0[filter..]); 4]);
                    for (channel, tap_rows) in tap_rows.chunks_exact(SIDE).enumerate() {
                        for (dy, taps) in tap_rows.iter().enumerate() {
                            let upper = &self.input[from.at(channel, 2 * y + dy, 2 * x)..];
                            let (upper, lower) = (&upper[..=SIDE], &upper[from.width..][..=SIDE]);
                            for dx in 0..SIDE {
                                let across = splat(&taps[dx].0[filter..]);
                                tile.add_row(0, V::load(&upper[dx]), &across);
                                tile.add_row(1, V::load(&upper[dx + 1]), &across);
                                tile.add_row(2, V::load(&lower[dx]), &across);
                                tile.add_row(3, V::load(&lower[dx + 1]), &across);
                            }
                        }
                    }
                    for n in 0..N {
                        let (mut best, mut winner) = (V::splat(0.0), V::splat(0.0));
                        for pixel in 0..4 {
                            let value = tile.0[pixel][n];
                            winner = value.if_above(best, V::splat(1.0 + pixel as f32), winner);
                            best = best.if_above(value, best, value);
                        }
                        let at = self.block * to.size() + to.at(filter + n, y, x);
                        (output[at], winners[at]) = (best.lanes(), winner.lanes());
                    }
                });
            }
        }
    }
}

/// Routes each activation's gradient to the pixel that won its window.
struct Unpool<'a> {
    layer: &'a mut Conv,
    block: usize,
}

impl Kernel for Unpool<'_> {
    #[inline(always)]
    fn run<V: Vector>(self) {
        let Conv { weights, to, output, winners, unpooled, gradient, .. } = self.layer;
        let (to, zero) = (*to, V::splat(0.0));
        for filter in 0..to.channels {
            let mut bias = zero;
            for y in 0..to.height {
                for x in 0..to.width {
                    let at = self.block * to.size() + to.at(filter, y, x);
                    let (mut unclaimed, winner) = (V::load(&output[at]), V::load(&winners[at]));
                    bias = bias.add(winner.if_above(zero, unclaimed, zero));
                    for pixel in (0..4).rev() {
                        let below = V::splat(pixel as f32);
                        let place = (2 * y + pixel / 2) * 2 * to.width + 2 * x + pixel % 2;
                        unpooled[place * to.channels + filter] =
                            winner.if_above(below, unclaimed, zero).lanes();
                        unclaimed = winner.if_above(below, zero, unclaimed);
                    }
                }
            }
            gradient.vectors[weights.inputs].0[filter] += bias.sum();
        }
    }
}

struct AddGradient<'a> {
    layer: &'a mut Conv,
    input: &'a [Lanes],
}

impl Kernel for AddGradient<'_> {
    #[inline(always)]
    fn run<V: Vector>(self) {
        let Conv { from, to, unpooled, gradient, .. } = self.layer;
        let (from, filters, width) = (*from, to.channels, 2 * to.width);
        for_each_tile!(V, filters, |filter, N| {
            for (row, taps) in gradient.vectors.chunks_exact_mut(SIDE).enumerate() {
                // One row of the filter: five taps by N filters.
                let mut tile = Tile::<V, SIDE, N>::zeros();
                for (y, line) in unpooled.chunks_exact(width * filters).enumerate() {
                    let input = &self.input[from.at(row / SIDE, y + row % SIDE, 0)..];
                    let mut at = filter;
                    for window in input[..width + SIDE - 1].array_windows::<SIDE>() {
                        let across = load(&line[at..]);
                        for (dx, pixel) in window.iter().enumerate() {
                            tile.add_row(dx, V::load(pixel), &across);
                        }
                        at += filters;
                    }
                }
                for (dx, tap) in taps[..SIDE].iter_mut().enumerate() {
                    for n in 0..N {
                        tap.0[filter + n] += tile.0[dx][n].sum();
                    }
                }
            }
        });
    }
}

struct PassBack<'a> {
    layer: &'a mut Conv,
    input: &'a mut [Lanes],
}

impl Kernel for PassBack<'_> {
    #[inline(always)]
    fn run<V: Vector>(self) {
        let Conv { weights, from, to, unpooled, .. } = self.layer;
        let (from, filters, width) = (*from, to.channels.min(LANES), 2 * to.width);
        let (tap_rows, _) = weights.matrix.vectors.as_chunks::<SIDE>();
        self.input.fill(Lanes::default());
        for (y, line) in unpooled.chunks_exact(width * filters).enumerate() {
            for_each_tile!(V, width, |x, N| {
                let mut pixels = [&[][..]; N];
                for (n, pixel) in pixels.iter_mut().enumerate() {
                    *pixel = &line[(x + n) * filters..][..filters];
                }
                for (row, taps) in tap_rows.iter().enumerate() {
                    // What N pixels send back through one row of all the filters.
                    let mut tile = Tile::<V, SIDE, N>::zeros();
                    for filter in 0..filters {
                        let mut across = [V::splat(0.0); N];
                        for (n, pixel) in pixels.iter().enumerate() {
                            across[n] = V::load(&pixel[filter]);
                        }
                        for (dx, tap) in taps.iter().enumerate() {
                            tile.add_row(dx, V::splat(tap.0[filter]), &across);
                        }
                    }
                    let at = from.at(row / SIDE, y + row % SIDE, x);
                    let sums = &mut self.input[at..][..N + SIDE - 1];
                    for n in 0..N {
                        for dx in 0..SIDE {
                            sums[n + dx] = V::load(&sums[n + dx]).add(tile.0[dx][n]).lanes();
                        }
                    }
                }
            });
        }
    }
}

struct Descend<'a> {
    layer: &'a mut Conv,
    step: Step,
}

impl Kernel for Descend<'_> {
    #[inline(always)]
    fn run<V: Vector>(self) {
        let mut descent = self.layer.weights.descent(self.step);
        for (row, gradient) in self.layer.gradient.vectors.iter().enumerate() {
            descent.take(row, 0, Tile([[V::load(gradient)]]));
        }
    }
}
