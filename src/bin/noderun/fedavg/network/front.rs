//! The two convolutions of the `cnn`, and the changes of layout on either side of them.

use super::CHUNK;
use super::conv::Conv;
use super::matrix::{Matrix, transpose};
use super::sgd::Step;
use super::simd::{LANES, Lanes, Unit};
use crate::fedavg::shape::Volume;

/// The smallest side that survives two convolutions and poolings. Smaller images are padded.
const SMALLEST_IMAGE: usize = 16;

pub struct Front {
    image: Volume,
    padded: Volume,
    blocks: Vec<Lanes>,
    pub first: Conv,
    pub second: Conv,
    /// What the dense layers see, a row per sample.
    pub features: Matrix,
}

impl Front {
    pub fn new(image: Volume) -> Self {
        let (height, width) = (image.height.max(SMALLEST_IMAGE), image.width.max(SMALLEST_IMAGE));
        let padded = Volume { height, width, ..image };
        let first = Conv::new(padded, 6);
        let second = Conv::new(first.to, 16);
        let blocks = vec![Lanes::default(); padded.size() * CHUNK / LANES];
        let features = Matrix::zeros(CHUNK, second.to.size());
        Self { image, padded, blocks, first, second, features }
    }

    pub fn forward(&mut self, unit: Unit, input: &Matrix, count: usize) -> &Matrix {
        let (image, padded, blocks) = (self.image, self.padded, count.div_ceil(LANES));
        let (top, left) = ((padded.height - image.height) / 2, (padded.width - image.width) / 2);
        for (index, block) in self.blocks.chunks_exact_mut(padded.size()).take(blocks).enumerate() {
            let rows = &input.values()[index * LANES * input.stride()..];
            for line in 0..image.channels * image.height {
                let start = padded.at(line / image.height, top + line % image.height, left);
                let to = bytemuck::cast_slice_mut(&mut block[start..]);
                let from = &rows[line * image.width..];
                transpose(from, input.stride(), to, LANES, (LANES, image.width));
            }
        }
        self.first.forward(unit, &self.blocks, blocks);
        self.second.forward(unit, &self.first.output, blocks);
        let (size, stride) = (self.second.to.size(), self.features.stride());
        let rows = self.features.vectors.chunks_exact_mut(LANES * self.features.width);
        for (block, rows) in self.second.output.chunks_exact(size).zip(rows).take(blocks) {
            let (from, to) = (bytemuck::cast_slice(block), bytemuck::cast_slice_mut(rows));
            transpose(from, LANES, to, stride, (size, LANES));
        }
        &self.features
    }

    /// `gradient` has a row per feature. Lanes past the last sample get none.
    pub fn backward(&mut self, unit: Unit, gradient: &Matrix, count: usize, step: Step) {
        let (size, blocks) = (self.second.to.size(), count.div_ceil(LANES));
        for (index, block) in self.second.output.chunks_exact_mut(size).take(blocks).enumerate() {
            let used = LANES.min(count - index * LANES);
            for (lanes, row) in block.iter_mut().zip(gradient.vectors.chunks_exact(gradient.width))
            {
                *lanes = row[index];
                lanes.0[used..].fill(0.0);
            }
        }
        self.second.backward(unit, &mut self.first.output, blocks, step, true);
        self.first.backward(unit, &mut self.blocks, blocks, step, false);
    }
}
