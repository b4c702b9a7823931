//! Puts each trace's times on rank 0's clock.

use std::collections::HashMap;
use std::sync::Arc;

use noderun_actors::profiling::clock::{ClockMap, History, Sample};

use crate::profile::trace::{MAX_TIME_NS, MIN_TIME_NS};

/// A trace that begins this near to a reading of a clock is taken to count on that clock.
const NEAR_NS: u64 = 7 * 24 * 3600 * 1_000_000_000;

/// The clocks that were measured in one run.
#[derive(Default)]
pub struct Clocks {
    maps: HashMap<String, Arc<ClockMap>>,
    /// The Unix time of the reference's monotonic 0.
    epoch_ns: i64,
}

/// Converts one file's times to Unix time on rank 0's clock.
#[derive(Clone, Default)]
pub struct TimeMap {
    before_ns: i64,
    map: Option<Arc<ClockMap>>,
    pub after_ns: i64,
}

impl Clocks {
    /// Pools the samples of processes that share a clock, which keeps their traces exactly in step.
    pub fn new(histories: &[History]) -> Self {
        let Some((first, sample)) = histories.iter().find_map(|h| Some((h, h.samples.first()?)))
        else {
            return Self::default();
        };
        let mut pooled: HashMap<_, Vec<Sample>> = HashMap::new();
        for history in histories.iter().filter(|history| history.reference == first.reference) {
            pooled.entry(history.identity.clone()).or_default().extend(&history.samples);
        }
        let map = |(identity, samples)| Some((identity, Arc::new(ClockMap::new(samples)?)));
        Self {
            maps: pooled.into_iter().filter_map(map).collect(),
            epoch_ns: sample.reference.epoch_ns,
        }
    }

    pub fn get(&self, identity: &str) -> Option<&Arc<ClockMap>> {
        self.maps.get(identity)
    }

    /// For noderun's own trace, whose times are those of the monotonic clock `identity`.
    pub fn place_monotonic(&self, identity: &str) -> Option<TimeMap> {
        let map = Some(self.get(identity)?.clone());
        Some(TimeMap { before_ns: 0, map, after_ns: self.epoch_ns })
    }

    /// For another program's trace, which begins at `start_ns` after `base_ns` on one of the two
    /// clocks of the host `identity`, or else on a clock of its own.
    pub fn place(&self, identity: &str, base_ns: i64, start_ns: i64) -> Option<TimeMap> {
        let (map, start_ns) = (self.get(identity)?, base_ns.saturating_add(start_ns));
        let began = map.first().local.monotonic_ns;
        // Kineto converts all its times by one rule, so the wall clock is consulted only once.
        let is_near = |epoch_ns: &i64| start_ns.saturating_sub(*epoch_ns).abs_diff(began) < NEAR_NS;
        let epoch_ns = Some(map.epoch_at(start_ns)).filter(is_near).or_else(|| {
            // A trace that counts from its own start has times as small as a new host's uptime.
            Some(0).filter(|zero| is_near(zero) && start_ns >= began)
        })?;
        Some(TimeMap {
            before_ns: base_ns.saturating_sub(epoch_ns),
            ..self.place_monotonic(identity)?
        })
    }
}

impl TimeMap {
    /// Takes the file's times as they are.
    pub fn as_written(base_ns: i64) -> Self {
        Self { before_ns: base_ns, ..Self::default() }
    }

    pub fn at(&self, ns: i64) -> i64 {
        let local = ns.saturating_add(self.before_ns);
        let converted = self.map.as_ref().map_or(local, |map| map.convert(local));
        converted.saturating_add(self.after_ns).clamp(MIN_TIME_NS, MAX_TIME_NS)
    }
}
