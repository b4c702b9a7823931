//! Samples in memory.

use sha2::{Digest, Sha256};

use super::{Features, Scaling};

/// Scaled features and class numbers, ready for a network.
pub struct Samples {
    values: Values,
    width: usize,
    pub labels: Vec<u32>,
}

enum Values {
    /// Images stay bytes, in a quarter of the memory, and are divided as they are used.
    Pixels {
        bytes: Vec<u8>,
        white: f32,
    },
    Scaled(Vec<f32>),
}

impl Samples {
    pub(super) fn new(features: Features, scaling: &Scaling, labels: Vec<u32>) -> Self {
        let width = features.len() / labels.len();
        let values = match (features, scaling) {
            (Features::Bytes(bytes), &Scaling::Range { low: 0.0, high }) => {
                Values::Pixels { bytes, white: high as f32 }
            }
            (features, _) => {
                let values = features.iter().zip((0..width).cycle());
                Values::Scaled(values.map(|(value, column)| scaling.apply(value, column)).collect())
            }
        };
        Self { values, width, labels }
    }

    #[cfg(test)]
    pub fn of_floats(values: Vec<f32>, labels: Vec<u32>) -> Self {
        Self { width: values.len() / labels.len(), values: Values::Scaled(values), labels }
    }

    pub fn len(&self) -> usize {
        self.labels.len()
    }

    /// Writes one sample's features to the start of `row`.
    pub fn copy_features(&self, sample: usize, row: &mut [f32]) {
        let (start, row) = (sample * self.width, &mut row[..self.width]);
        match &self.values {
            Values::Pixels { bytes, white } => {
                for (value, &byte) in row.iter_mut().zip(&bytes[start..]) {
                    *value = f32::from(byte) / white;
                }
            }
            Values::Scaled(values) => row.copy_from_slice(&values[start..][..self.width]),
        }
    }

    pub(super) fn digest(&self, digest: &mut Sha256) {
        digest.update((self.len() as u64).to_le_bytes());
        digest.update(bytemuck::cast_slice(&self.labels));
        match &self.values {
            Values::Pixels { bytes, .. } => digest.update(bytes),
            Values::Scaled(values) => digest.update(bytemuck::cast_slice(values)),
        }
    }
}
