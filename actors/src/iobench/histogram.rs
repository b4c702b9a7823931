//! Request latencies in constant memory.

use std::time::Duration;

/// Each power of two is cut into 64 buckets, so a bucket's middle is within 0.8 % of its values.
const PRECISION_BITS: u32 = 6;
const BUCKETS: usize = (u64::BITS - PRECISION_BITS + 1) as usize * (1 << PRECISION_BITS);

pub struct Histogram {
    counts: Vec<u64>,
}

impl Default for Histogram {
    fn default() -> Self {
        Self { counts: vec![0; BUCKETS] }
    }
}

impl Histogram {
    pub fn record(&mut self, latency: Duration) {
        let nanos = u64::try_from(latency.as_nanos()).unwrap_or(u64::MAX);
        let shift = nanos.max(1).ilog2().saturating_sub(PRECISION_BITS);
        self.counts[(shift << PRECISION_BITS) as usize + (nanos >> shift) as usize] += 1;
    }

    pub fn merge(&mut self, other: &Self) {
        for (ours, theirs) in self.counts.iter_mut().zip(&other.counts) {
            *ours += theirs;
        }
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// The latency that `share` of the requests did not exceed.
    pub fn quantile(&self, share: f64) -> Duration {
        let wanted = (self.count() as f64 * share).ceil() as u64;
        let mut seen = 0;
        let reached = self.counts.iter().position(|count| {
            seen += count;
            seen >= wanted
        });
        let bucket = reached.unwrap_or(BUCKETS - 1) as u64;
        let shift = (bucket >> PRECISION_BITS).saturating_sub(1);
        let least = (bucket - (shift << PRECISION_BITS)) << shift;
        Duration::from_nanos(least + (1 << shift) / 2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_within_a_percent_at_every_scale() {
        for unit in [1, 7, 1_000, 1_000_003, u64::MAX / 1000] {
            let mut halves = [Histogram::default(), Histogram::default()];
            for step in 1..=1000 {
                halves[step as usize % 2].record(Duration::from_nanos(step * unit));
            }
            let [mut all, other] = halves;
            all.merge(&other);
            for share in [0.01, 0.5, 0.99, 1.0] {
                let ratio = all.quantile(share).as_nanos() as f64 / (share * 1e3 * unit as f64);
                assert!((ratio - 1.0).abs() < 0.008, "{unit} at {share}: {ratio}");
            }
        }
    }
}
