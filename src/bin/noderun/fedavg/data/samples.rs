//! Samples in memory.

use sha2::{Digest, Sha256};

use super::part::Numeric;
use super::schema::{Column, Kind};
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
    /// A value for each column, so that memory does not grow with the number of categories. That of
    /// a category is its place in the list, or NaN.
    Coded {
        values: Vec<f32>,
        slots: Vec<Slot>,
    },
}

/// Where a column's value goes among the inputs.
struct Slot {
    /// The column's first input.
    input: usize,
    is_category: bool,
}

impl Slot {
    fn of(columns: &[Column]) -> Vec<Self> {
        let slots = columns.iter().scan(0, |next, column| {
            let input = *next;
            *next += column.width();
            Some(Self { input, is_category: column.kind == Kind::Category })
        });
        slots.collect()
    }
}

impl Samples {
    /// `samples` must have the shape that `scaling` and any `columns` were fitted to.
    pub(super) fn new(
        samples: Numeric,
        columns: &[Column],
        scaling: &Scaling,
        labels: Vec<u32>,
    ) -> Self {
        let width = samples.shape.size();
        let values = match (samples.features, scaling) {
            (features, _) if columns.iter().any(|column| column.kind == Kind::Category) => {
                let slots = Slot::of(columns);
                let values = features.iter().zip(slots.iter().cycle()).map(|(value, slot)| {
                    if slot.is_category { value as f32 } else { scaling.apply(value, slot.input) }
                });
                Values::Coded { values: values.collect(), slots }
            }
            (Features::Bytes(bytes), &Scaling::Range { low: 0.0, high }) => {
                Values::Pixels { bytes, white: high as f32 }
            }
            (features, _) => {
                let values = features.iter().zip((0..width).cycle());
                Values::Scaled(values.map(|(value, input)| scaling.apply(value, input)).collect())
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
            Values::Coded { values, slots } => {
                row.fill(0.0);
                for (slot, &value) in slots.iter().zip(&values[sample * slots.len()..]) {
                    if !slot.is_category {
                        row[slot.input] = value;
                    } else if !value.is_nan() {
                        row[slot.input + value as usize] = 1.0;
                    }
                }
            }
        }
    }

    pub(super) fn digest(&self, digest: &mut Sha256) {
        digest.update((self.len() as u64).to_le_bytes());
        digest.update(bytemuck::cast_slice(&self.labels));
        match &self.values {
            Values::Pixels { bytes, .. } => digest.update(bytes),
            Values::Scaled(values) | Values::Coded { values, .. } => {
                digest.update(bytemuck::cast_slice(values))
            }
        }
    }
}
