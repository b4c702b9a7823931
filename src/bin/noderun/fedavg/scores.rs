//! Scores from counts. Every score is worked out after the counts of all parts or sites have been
//! added, so it is that of the pooled samples, however they were shared out.

use std::collections::BTreeMap;

use noderun::federated::Metrics;

use super::network::Score;

/// A histogram with a bin for each pair of a label and a prediction.
const CONFUSION: &str = "confusion";
/// For two classes, a histogram whose bins rise with the log odds. The lowest bit is the label.
const RANKING: &str = "ranking";

/// How finely samples are ranked for the AUC. Samples in one bin count as tied.
#[derive(Clone, Copy)]
pub enum Ranking {
    /// Every value of the log odds has a bin of its own.
    Exact,
    /// For counts that leave a site: 2^19 fixed bins, which widen with the log odds as floats do.
    Binned,
}

impl Ranking {
    fn bin(self, log_odds: f32) -> u64 {
        /// Log odds are told apart to this many bits, from `FINEST` to `LARGEST`.
        const BITS: u32 = 14;
        const FINEST: f32 = 1.0 / 64.0;
        const LARGEST: f32 = 1023.0;
        // The bits of a positive float rise with its value.
        let (middle, distance) = match self {
            Self::Exact => (1 << 31, log_odds.abs().to_bits()),
            Self::Binned => {
                let above = (log_odds.abs() + FINEST).min(LARGEST).to_bits() - FINEST.to_bits();
                (16 << BITS, above >> (f32::MANTISSA_DIGITS - 1 - BITS))
            }
        };
        u64::from(if log_odds < 0.0 { middle - distance } else { middle + distance })
    }
}

/// Ties the log odds whose probabilities are the same `f64`, so that the AUC is the one that anybody
/// works out from the model's probabilities. All above 36.7 are a probability of 1.
fn as_probability_tells(log_odds: f32) -> f32 {
    let odds_against = f64::from(-log_odds.abs()).exp();
    if log_odds > 0.0 {
        -((1.0 + odds_against) - 1.0).ln() as f32
    } else {
        odds_against.ln() as f32
    }
}

/// What a part or a site reports of its samples: nothing but sums.
pub fn tally(scores: &[Score], classes: usize, ranking: Ranking) -> Metrics {
    let right = scores.iter().filter(|score| score.predicted == score.label).count();
    let cell = |score: &Score| ((score.label * classes + score.predicted) as u64, 1);
    let metrics = Metrics::new(scores.len())
        .total("accuracy", right as f64)
        .total("loss", scores.iter().map(|score| f64::from(score.loss)).sum())
        .histogram(CONFUSION, scores.iter().map(cell));
    if classes != 2 {
        return metrics;
    }
    let bin = |score: &Score| {
        ((ranking.bin(as_probability_tells(score.log_odds)) << 1) | score.label as u64, 1)
    };
    metrics.histogram(RANKING, scores.iter().map(bin))
}

/// The scores of a tally, or of a sum of tallies. The ranking is not kept.
pub fn summarise(sums: &Metrics, classes: usize) -> Metrics {
    let confusion = Confusion::of(sums, classes);
    let loss = sums.get("loss");
    let figures = [
        ("accuracy", sums.get("accuracy")),
        ("loss", loss),
        ("balanced_accuracy", confusion.balanced_accuracy()),
        ("majority_accuracy", confusion.majority().map(|(_, share)| share)),
        // A network that overflows ranks nothing.
        ("auc", auc(sums.counts(RANKING)).filter(|_| !loss.is_some_and(f64::is_nan))),
    ];
    let mut summary = Metrics::new(sums.samples() as usize);
    for (name, figure) in figures {
        if let Some(figure) = figure {
            summary = summary.mean(name, figure);
        }
    }
    summary.histogram(CONFUSION, sums.counts(CONFUSION))
}

/// The chance that a sample of the second class ranks above one of the first, with ties as halves.
fn auc(ranking: impl Iterator<Item = (u64, u64)>) -> Option<f64> {
    let (mut negatives, mut positives, mut half_pairs) = (0.0, 0.0, 0.0);
    let mut previous = None;
    for (bin, count) in ranking {
        let count = count as f64;
        if bin & 1 == 0 {
            negatives += count;
        } else {
            let tied = previous.filter(|&(other, _)| other == bin - 1).map_or(0.0, |(_, n)| n);
            half_pairs += count * (2.0 * negatives - tied);
            positives += count;
        }
        previous = Some((bin, count));
    }
    (negatives > 0.0 && positives > 0.0).then(|| half_pairs / (2.0 * negatives * positives))
}

/// How often each class was taken for each class.
pub struct Confusion {
    /// By label and then by prediction. A class without samples has no row.
    pub rows: BTreeMap<usize, BTreeMap<usize, u64>>,
}

impl Confusion {
    pub fn of(metrics: &Metrics, classes: usize) -> Self {
        let mut rows = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (cell, count) in metrics.counts(CONFUSION) {
            let (label, predicted) = (cell as usize / classes, cell as usize % classes);
            if label < classes {
                rows.entry(label).or_default().insert(predicted, count);
            }
        }
        Self { rows }
    }

    pub fn count(&self, label: usize, predicted: usize) -> u64 {
        self.rows.get(&label).and_then(|row| row.get(&predicted)).copied().unwrap_or(0)
    }

    pub fn samples(&self, label: usize) -> u64 {
        self.rows.get(&label).map_or(0, |row| row.values().sum())
    }

    /// The share of a class's samples that was found.
    pub fn recall(&self, label: usize) -> Option<f64> {
        let samples = self.samples(label);
        (samples > 0).then(|| self.count(label, label) as f64 / samples as f64)
    }

    /// The mean recall of the classes that have samples.
    fn balanced_accuracy(&self) -> Option<f64> {
        let recalls = self.rows.keys().filter_map(|&label| self.recall(label));
        Some(recalls.reduce(|a, b| a + b)? / self.rows.len() as f64)
    }

    /// The commonest class, and its share of the samples.
    pub fn majority(&self) -> Option<(usize, f64)> {
        let label = *self.rows.keys().rev().max_by_key(|&&label| self.samples(label))?;
        let all: u64 = self.rows.keys().map(|&label| self.samples(label)).sum();
        Some((label, self.samples(label) as f64 / all as f64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fedavg::random::{Purpose, Random};

    fn score(label: usize, predicted: usize, log_odds: f32) -> Score {
        Score { loss: 1.0, label, predicted, log_odds }
    }

    /// The definition, pair by pair.
    fn pairwise_auc(scores: &[Score]) -> f64 {
        let [negatives, positives] =
            [0, 1].map(|label| Vec::from_iter(scores.iter().filter(|score| score.label == label)));
        let probability = |score: &Score| 1.0 / (1.0 + f64::from(-score.log_odds).exp());
        let mut halves = 0;
        for positive in &positives {
            for negative in &negatives {
                halves += usize::from(probability(positive) > probability(negative));
                halves += usize::from(probability(positive) >= probability(negative));
            }
        }
        halves as f64 / (2 * negatives.len() * positives.len()) as f64
    }

    #[test]
    fn the_auc_holds_where_scores_crowd_near_0_or_1_or_a_half_and_where_they_tie() {
        let mut random = Random::new(1, Purpose::Weights);
        let crowds =
            [(0.0, 8.0), (-12.0, 0.3), (25.0, 5.0), (36.0, 8.0), (-300.0, 50.0), (0.0, 1e-3)];
        for ((centre, spread), levels) in crowds.into_iter().flat_map(|c| [(c, 1e6), (c, 3.0)]) {
            let mut draw = |_| {
                let label = usize::from(random.uniform() < 0.2);
                let offset = ((random.uniform() + 0.3 * label as f64 - 0.5) * levels).round();
                score(label, 0, (centre + spread * offset / levels) as f32)
            };
            let scores = Vec::from_iter((0..400).map(&mut draw));
            let expected = pairwise_auc(&scores);
            for (ranking, allowed) in [(Ranking::Exact, 1e-15), (Ranking::Binned, 3e-4)] {
                let auc = summarise(&tally(&scores, 2, ranking), 2).get("auc").unwrap();
                assert!((auc - expected).abs() < allowed, "{centre}: {auc}, not {expected}");
            }
        }
    }

    #[test]
    fn bins_rise_with_the_log_odds_and_stay_in_their_range() {
        let values = [f32::NEG_INFINITY, -40.0, -1e-4, 0.0, 1e-4, 1.0, 1.001, f32::INFINITY];
        for (ranking, bins) in [(Ranking::Exact, 1 << 32), (Ranking::Binned, 1 << 19)] {
            assert!(values.map(|value| ranking.bin(value)).is_sorted_by(|a, b| a < b));
            assert!(ranking.bin(f32::INFINITY).max(ranking.bin(f32::NAN)) < bins);
            assert_eq!(ranking.bin(-0.0), ranking.bin(0.0));
        }
    }

    #[test]
    fn a_class_without_samples_does_not_count_and_one_class_has_no_auc() {
        let scores = [(0, 0), (0, 0), (0, 1), (2, 0)].map(|(a, b)| score(a, b, 0.0));
        let summary = summarise(&tally(&scores, 3, Ranking::Exact), 3);
        let figures = ["accuracy", "balanced_accuracy", "majority_accuracy", "auc"];
        assert_eq!(
            figures.map(|name| summary.get(name)),
            [Some(0.5), Some(1.0 / 3.0), Some(0.75), None]
        );
        assert_eq!(summarise(&tally(&scores[..3], 2, Ranking::Exact), 2).get("auc"), None);
    }
}
