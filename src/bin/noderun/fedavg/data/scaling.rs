//! How raw values become a network's inputs.

use serde::{Deserialize, Serialize};

use super::{Features, Shape};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", tag = "kind")]
pub enum Scaling {
    /// For images: `(value - low) / (high - low)`.
    Range { low: f64, high: f64 },
    /// For tables: `(value - mean) / deviation`, column by column.
    Standard { mean: Vec<f64>, deviation: Vec<f64> },
}

impl Scaling {
    pub(super) fn fit(features: &Features, shape: Shape) -> Self {
        let Shape::Row(width) = shape else {
            let (low, high) = match features {
                Features::Bytes(bytes) => (0.0, bytes.iter().fold(0, |a, &b| b.max(a)).into()),
                Features::Numbers(numbers) => {
                    numbers.iter().fold((0.0, f64::MIN), |(low, high), v| (v.min(low), v.max(high)))
                }
            };
            let high = if high > low { high } else { 0.0f64.max(high) + 1.0 };
            return Self::Range { low, high };
        };
        // Welford's method, under which a constant column has a variance of exactly zero.
        let (mut mean, mut squares) = (vec![0.0; width], vec![0.0; width]);
        for (index, value) in features.iter().enumerate() {
            let (row, column) = (index / width, index % width);
            let distance = value - mean[column];
            mean[column] += distance / (row + 1) as f64;
            squares[column] += distance * (value - mean[column]);
        }
        let rows = (features.len() / width) as f64;
        let deviation = squares.iter().map(|sum: &f64| (sum / rows).sqrt());
        let deviation = deviation.map(|d| if d > 0.0 { d } else { 1.0 }).collect();
        Self::Standard { mean, deviation }
    }

    pub(super) fn apply(&self, value: f64, column: usize) -> f32 {
        (match self {
            Self::Range { low, high } => (value - low) / (high - low),
            Self::Standard { mean, deviation } => (value - mean[column]) / deviation[column],
        }) as f32
    }
}
