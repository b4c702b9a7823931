//! This host's clocks, and how they relate to those of the reference host, which holds rank 0.
//!
//! Offsets are measured between monotonic clocks, so setting a wall clock disturbs nothing.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::record::ClockOffset;

/// A longer run keeps every other sample.
const MAX_SAMPLES: usize = 2048;
/// Two crystals are taken to drift apart by at most one part in this many.
const DRIFT_DIVISOR: i64 = 10_000;
/// A slope between samples closer than this would be mostly their error.
const MIN_SPACING_NS: i64 = 1_000_000_000;
/// Wall and monotonic clocks are slewed alike, so a change this large between them is a step.
const MIN_STEP_NS: i64 = 1_000_000;

fn read(clock: ClockId) -> i64 {
    clock_gettime(clock).map(Duration::from).unwrap_or_default().as_nanos() as i64
}

/// The clock of all recorded events: it never jumps, and a host's processes share it.
pub fn monotonic_ns() -> i64 {
    read(ClockId::CLOCK_MONOTONIC)
}

/// Unix time by this host's clock.
pub fn wall_ns() -> i64 {
    read(ClockId::CLOCK_REALTIME)
}

/// Equal in processes that share a monotonic clock: same host, boot and time namespace.
pub fn identity() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace = std::fs::read_link("/proc/self/ns/time").unwrap_or_default();
    format!("{} {} {}", crate::procfs::host_name(), boot.trim(), namespace.display())
}

/// Both clocks of one host at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reading {
    /// The monotonic clock.
    pub monotonic_ns: i64,
    /// The Unix time at which the monotonic clock was 0.
    pub epoch_ns: i64,
}

impl Reading {
    /// Reads this host's clocks. The best of three, in case the thread is interrupted.
    pub fn now() -> Self {
        let attempt = |_| {
            let (before, wall, after) = (monotonic_ns(), wall_ns(), monotonic_ns());
            (after - before, Self { monotonic_ns: after, epoch_ns: wall - before.midpoint(after) })
        };
        (0..3).map(attempt).min_by_key(|attempt| attempt.0).unwrap_or_default().1
    }

    fn wall_ns(self) -> i64 {
        self.monotonic_ns.saturating_add(self.epoch_ns)
    }
}

/// This host's clocks and the reference's, at what is nearly the same moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sample {
    /// This host, halfway through a round trip.
    pub local: Reading,
    /// The reference, at some time in that round trip.
    pub reference: Reading,
    /// Half the round trip.
    pub error_ns: i64,
}

impl Sample {
    /// From a question sent at `sent_ns`, whose answer `reference` came at `received`.
    pub fn new(sent_ns: i64, reference: Reading, received: Reading) -> Self {
        let local = Reading { monotonic_ns: sent_ns.midpoint(received.monotonic_ns), ..received };
        Self { local, reference, error_ns: received.monotonic_ns - local.monotonic_ns }
    }

    /// The same without its error, for two processes that read one monotonic clock.
    pub fn on_one_clock(self) -> Self {
        let local = Reading { monotonic_ns: self.reference.monotonic_ns, ..self.local };
        if self.offset_ns().saturating_abs() > self.error_ns.saturating_add(1) {
            // Clones of one virtual machine share an identity, and not a clock.
            return self;
        }
        Self { local, error_ns: 0, ..self }
    }

    fn offset_ns(&self) -> i64 {
        self.reference.monotonic_ns.saturating_sub(self.local.monotonic_ns)
    }

    /// The difference between the wall clocks, which is what people recognise.
    pub fn wall_offset(&self) -> ClockOffset {
        let at_unix_ns = self.reference.wall_ns();
        let ahead_ns = self.local.wall_ns().saturating_sub(at_unix_ns);
        ClockOffset { at_unix_ns, ahead_ns, error_ns: self.error_ns }
    }
}

/// Everything measured about one clock.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    /// The [`identity`] of the clock.
    pub identity: String,
    /// The [`identity`] of the clock that it was compared with.
    pub reference: String,
    /// Oldest first.
    pub samples: Vec<Sample>,
}

impl History {
    /// Adds the newest sample.
    pub fn add(&mut self, sample: Sample) {
        if self.samples.len() >= MAX_SAMPLES {
            self.samples = self.samples.iter().step_by(2).copied().collect();
        }
        self.samples.push(sample);
    }
}

/// Converts one host's times to the reference's monotonic clock.
#[derive(Clone, Debug)]
pub struct ClockMap {
    /// Every sample, oldest first.
    samples: Vec<Sample>,
    /// Those worth interpolating between; never empty.
    knots: Vec<Sample>,
}

impl ClockMap {
    /// Needs at least one sample, in any order.
    pub fn new(mut samples: Vec<Sample>) -> Option<Self> {
        samples.sort_by_key(|sample| sample.local.monotonic_ns);
        let mut knots: Vec<Sample> = Vec::new();
        for sample in &samples {
            let gap =
                |knot: &Sample| sample.local.monotonic_ns.saturating_sub(knot.local.monotonic_ns);
            // A sample says nothing new if a better one, allowing for drift, bounds it tighter.
            let beats = |better: &Sample, worse: &Sample, gap: i64| {
                let slack = if gap < MIN_SPACING_NS { 0 } else { gap / DRIFT_DIVISOR };
                better.error_ns.saturating_add(slack) <= worse.error_ns
            };
            if knots.last().is_some_and(|knot| beats(knot, sample, gap(knot))) {
                continue;
            }
            while knots.pop_if(|knot| beats(sample, knot, gap(knot))).is_some() {}
            knots.push(*sample);
        }
        (!knots.is_empty()).then_some(Self { samples, knots })
    }

    /// The reference's monotonic time at this host's monotonic time `ns`.
    pub fn convert(&self, ns: i64) -> i64 {
        let next = self.knots.partition_point(|knot| knot.local.monotonic_ns <= ns);
        let before = &self.knots[next.saturating_sub(1)];
        let after = self.knots.get(next).unwrap_or(before);
        let since = |ns: i64| ns.saturating_sub(before.local.monotonic_ns) as f64;
        let drift = match after.offset_ns().saturating_sub(before.offset_ns()) {
            0 => 0,
            change => (change as f64 * since(ns) / since(after.local.monotonic_ns)) as i64,
        };
        ns.saturating_add(before.offset_ns()).saturating_add(drift)
    }

    /// The Unix time of this host's monotonic 0, when its wall clock showed `wall_ns`.
    pub fn epoch_at(&self, wall_ns: i64) -> i64 {
        let nearest = self.samples.iter().min_by_key(|s| s.local.wall_ns().abs_diff(wall_ns));
        nearest.unwrap_or(self.first()).local.epoch_ns
    }

    /// The oldest sample.
    pub fn first(&self) -> &Sample {
        &self.samples[0]
    }

    /// The wall clock's offset at the start, with the error bound of every conversion.
    pub fn wall_offset(&self) -> ClockOffset {
        let Sample { local, reference, .. } = *self.first();
        let reference = Reading { monotonic_ns: self.convert(local.monotonic_ns), ..reference };
        let error_ns = self.knots.iter().map(|knot| knot.error_ns).max().unwrap_or(0);
        Sample { local, reference, error_ns }.wall_offset()
    }

    /// The largest step that this host's wall clock took, if it was ever set.
    pub fn wall_step_ns(&self) -> Option<i64> {
        let pairs = self.samples.windows(2);
        let steps = pairs.map(|pair| pair[1].local.epoch_ns.saturating_sub(pair[0].local.epoch_ns));
        steps.filter(|step| step.saturating_abs() >= MIN_STEP_NS).max_by_key(|s| s.unsigned_abs())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SECOND: i64 = 1_000_000_000;

    /// The reference is 5 s behind, and gains 40 parts in a million.
    fn truth(local_ns: i64) -> i64 {
        local_ns - 5 * SECOND + local_ns / 25_000
    }

    fn sample(sent_ns: i64, there_ns: i64, back_ns: i64, epoch_ns: i64) -> Sample {
        let reference = Reading { monotonic_ns: truth(sent_ns + there_ns), epoch_ns: 0 };
        let received = Reading { monotonic_ns: sent_ns + there_ns + back_ns, epoch_ns };
        Sample::new(sent_ns, reference, received)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..Default::default() })]
        #[test]
        fn conversion_stays_within_its_bound_despite_drift_and_uneven_paths(
            paths in prop::collection::vec((10_000..400_000i64, 10_000..400_000i64), 2..20),
        ) {
            let times = (0..).step_by(30 * SECOND as usize);
            let samples = times.zip(&paths).map(|(at, path)| sample(at, path.0, path.1, 0));
            let map = ClockMap::new(samples.collect()).unwrap();
            for second in 1..(paths.len() as i64 - 1) * 30 {
                let wrong = map.convert(second * SECOND) - truth(second * SECOND);
                prop_assert!(wrong.abs() <= map.wall_offset().error_ns + 100, "{wrong} ns");
            }
        }
    }

    #[test]
    fn a_slow_round_trip_does_not_spoil_its_neighbours() {
        let paths = [(0, 9_000_000), (1, 50_000), (6, 20_000_000), (11, 50_000)];
        let samples = paths.map(|(second, there)| sample(second * SECOND, there, 50_000, 0));
        let offset = ClockMap::new(samples.into()).unwrap().wall_offset();
        assert_eq!(offset.error_ns, 50_000);
        assert!((offset.ahead_ns - 5 * SECOND).abs() < 100_000, "{offset:?}");
    }

    #[test]
    fn a_stepped_wall_clock_is_noticed_and_followed() {
        let epochs = [(0, 0), (5, 0), (10, 60 * SECOND), (15, 60 * SECOND)];
        let samples = epochs.map(|(second, epoch)| sample(second * SECOND, 1000, 1000, epoch));
        assert_eq!(ClockMap::new(samples[..2].into()).unwrap().wall_step_ns(), None);
        let map = ClockMap::new(samples.into()).unwrap();
        assert_eq!(map.wall_step_ns(), Some(60 * SECOND));
        assert_eq!((map.epoch_at(6 * SECOND), map.epoch_at(68 * SECOND)), (0, 60 * SECOND));
    }
}
