//! Samples in memory.

use sha2::{Digest, Sha256};

use super::Scaling;

/// The features of all samples, one sample after another, as the file has them.
pub enum Features {
    Bytes(Vec<u8>),
    /// Doubles, since a column such as a timestamp varies too little for floats until it is scaled.
    Numbers(Vec<f64>),
}

impl Features {
    pub fn len(&self) -> usize {
        match self {
            Self::Bytes(values) => values.len(),
            Self::Numbers(values) => values.len(),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = f64> {
        let (bytes, numbers): (&[u8], &[f64]) = match self {
            Self::Bytes(values) => (values, &[]),
            Self::Numbers(values) => (&[], values),
        };
        bytes.iter().copied().map(f64::from).chain(numbers.iter().copied())
    }

    pub fn select(&self, samples: &[usize], width: usize) -> Self {
        fn rows<T: Copy>(values: &[T], samples: &[usize], width: usize) -> Vec<T> {
            let mut chosen = Vec::with_capacity(samples.len() * width);
            samples.iter().for_each(|sample| chosen.extend(&values[sample * width..][..width]));
            chosen
        }
        match self {
            Self::Bytes(values) => Self::Bytes(rows(values, samples, width)),
            Self::Numbers(values) => Self::Numbers(rows(values, samples, width)),
        }
    }
}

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
