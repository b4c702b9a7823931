//! Sums and means of metrics. Each adds the ranks' parts in rank order, whatever the algorithm.

use super::Group;
use super::call::Kind;
use crate::{Element, Error, Result};

impl Group {
    /// The sum of all ranks' values. A rank may have any number of them, or none.
    #[track_caller]
    pub fn sum(&self, values: &[f64]) -> Result<f64> {
        Ok(self.totals(Kind::Sum, Some([values.iter().sum(), 0.0]))?[0])
    }

    /// The mean of all ranks' values, which is not the mean of their means. It is an error on every
    /// rank if there are none.
    #[track_caller]
    pub fn mean(&self, values: &[f64]) -> Result<f64> {
        match self.totals(Kind::Mean, Some([values.iter().sum(), values.len() as f64]))? {
            [_, 0.0] => Err(Error::invalid("no rank has any values, so they have no mean")),
            [sum, count] => Ok(sum / count),
        }
    }

    /// Σ value × weight / Σ weight, over all ranks. A value of weight 0 is ignored, even a NaN. It
    /// is an error on every rank if a weight is negative or not finite, or if all are 0.
    ///
    /// ```
    /// let means = noderun::local(2, |node| match node.rank() {
    ///     0 => node.world().weighted_mean(&[1.0, 3.0], &[1.0, 1.0]),
    ///     _ => node.world().weighted_mean(&[6.0], &[2.0]),
    /// })?;
    /// assert_eq!(means, [4.0, 4.0]);
    /// # Ok::<(), noderun::Error>(())
    /// ```
    #[track_caller]
    pub fn weighted_mean(&self, values: &[f64], weights: &[f64]) -> Result<f64> {
        let is_valid = values.len() == weights.len()
            && weights.iter().all(|weight| weight.is_finite() && *weight >= 0.0);
        let counted = values.iter().zip(weights).filter(|(_, weight)| **weight > 0.0);
        let products = counted.map(|(value, weight)| value * weight);
        let own = is_valid.then(|| [products.sum(), weights.iter().sum()]);
        match self.totals(Kind::WeightedMean, own)? {
            [_, 0.0] => Err(Error::invalid(
                "the total weight is 0, so there is no mean; give at least one value a positive weight",
            )),
            [sum, weight] => Ok(sum / weight),
        }
    }

    /// One number from every rank, in rank order.
    #[track_caller]
    pub fn all_gather_scalar<T: Element>(&self, value: T) -> Result<Vec<T>> {
        Ok(self.all_gather(&[value])?.into_raw_vec_and_offset().0)
    }

    /// `own` is `None` if this rank's weights are wrong.
    #[track_caller]
    fn totals(&self, kind: Kind, own: Option<[f64; 2]>) -> Result<[f64; 2]> {
        let [sum, weight] = own.unwrap_or([0.0, -1.0]).map(f64::to_bits);
        let mut totals = [0.0; 2];
        let parts = self.gather_words(self.call(kind), [sum, weight])?;
        for (rank, part) in parts.into_iter().enumerate() {
            let [sum, weight] = part.map(f64::from_bits);
            if weight < 0.0 {
                return Err(Error::invalid(format!(
                    "rank {rank} passed wrong weights; give each value one finite weight of 0 or more"
                )));
            }
            totals = [totals[0] + sum, totals[1] + weight];
        }
        Ok(totals)
    }
}
