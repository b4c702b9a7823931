//! Divides one rank's time into compute, communication, waiting and the rest.

use std::collections::BTreeMap;

use super::activity::{Activity, Call, Step, Tables};
use super::collectives::Arrivals;
use super::intervals::{Intervals, Span};

/// A run without steps is cut into this many stretches, at the ends of collectives.
const STRETCHES: usize = 24;
/// The time between two steps counts into the later one from this fraction of it.
const MIN_GAP: f64 = 0.01;

pub struct Times {
    pub recorded: Intervals,
    pub steps: Vec<Step>,
    /// What ranks are compared over: the latest run of each step, or else stretches.
    pub periods: BTreeMap<u64, Span>,
    /// When a kernel computed; without a device, whenever the rank was not held up.
    pub compute: Intervals,
    /// When communication ran and no work did.
    pub held_up: Intervals,
    /// The part of that spent waiting for a peer.
    pub waiting: Intervals,
    pub shares: Shares,
    pub device: Option<Device>,
    /// When its accelerators did anything, and the part of that whose kind is not known.
    pub device_busy_ns: i64,
    pub unknown_ns: i64,
    pub phases: BTreeMap<String, PhaseTimes>,
    /// The training of each federated client, with its id, in order.
    pub clients: Vec<(Span, String)>,
    pub arrivals: Arrivals,
    pub totals: Tables,
    pub peak_bytes: Option<u64>,
}

/// Nanoseconds within the steps, or within the whole recording if there are none.
#[derive(Clone, Copy, Default)]
pub struct Shares {
    pub compute: i64,
    pub communication: i64,
    pub waiting: i64,
    /// The device was idle or copying.
    pub other: i64,
}

/// Nanoseconds from a device's first event to its last, all streams together.
#[derive(Clone, Copy)]
pub struct Device {
    pub span: i64,
    pub idle: i64,
    pub compute: i64,
    pub non_compute: i64,
    pub communication: i64,
    pub overlap: i64,
}

pub struct PhaseTimes {
    pub spans: Intervals,
    pub memory: Option<(u64, u64)>,
}

impl Times {
    pub(super) fn new(mut activity: Activity, mut arrivals: Arrivals) -> Self {
        for Call { span: (start, end), waited_ns, .. } in activity.calls {
            activity.waiting.add((start, start + waited_ns.unwrap_or(0).min(end - start)));
        }
        activity.clients.sort_unstable();
        let (all, kernels) = (activity.device.finish(), activity.kernels.finish());
        let (device_transfers, recorded) =
            (activity.device_transfers.finish(), activity.recorded.finish());
        let device = all.extent().map(|(start, end)| Device {
            span: end - start,
            idle: end - start - all.length(),
            compute: kernels.length(),
            non_compute: all.length() - kernels.length(),
            communication: device_transfers.length(),
            overlap: device_transfers.intersection(&kernels).length(),
        });

        let in_steps: Intervals = activity.steps.iter().map(|step| step.span).collect();
        let window = if in_steps.is_empty() { &recorded } else { &in_steps };
        let on_device = kernels.union(&activity.accelerator.finish());
        let device_busy_ns = all.union(&on_device).length();
        let has_device = device.is_some() || !on_device.is_empty();
        let host_work = activity.host_work.finish();
        let held_up = (device_transfers.union(&activity.transfers.finish()))
            .without(if has_device { &on_device } else { &host_work })
            .union(&activity.blocked.finish().without(&on_device));
        let compute = if has_device { on_device } else { window.without(&held_up) };
        let waiting = activity.waiting.finish().intersection(&held_up);
        let [computed, held, waited] =
            [&compute, &held_up, &waiting].map(|times| times.intersection(window).length());
        let shares = Shares {
            compute: computed,
            communication: held - waited,
            waiting: waited,
            other: window.length() - computed - held,
        };

        let mut ends = std::mem::take(&mut arrivals.common_ends);
        ends.sort_unstable();
        let periods = if activity.steps.is_empty() {
            let cuts: Vec<_> = ends.iter().step_by((ends.len() / STRETCHES).max(1)).collect();
            (1..).zip(cuts.windows(2).map(|pair| (*pair[0], *pair[1]))).collect()
        } else {
            periods(&activity.steps)
        };
        let phases = activity.phases.0.into_iter();
        Self {
            phases: phases
                .map(|(name, p)| (name, PhaseTimes { spans: p.spans.finish(), memory: p.memory }))
                .collect(),
            steps: activity.steps,
            clients: activity.clients,
            device_busy_ns,
            unknown_ns: activity.unknown.finish().length(),
            totals: activity.totals,
            peak_bytes: activity.peak_bytes,
            recorded,
            periods,
            compute,
            held_up,
            waiting,
            shares,
            device,
            arrivals,
        }
    }

    /// The time within `span` that the rank had to itself: all but where communication held it up.
    pub fn own_ns(&self, span: Span) -> f64 {
        (span.1 - span.0 - self.held_up.length_within(span)) as f64
    }

    pub fn median_step_ns(&self) -> Option<f64> {
        let lengths = self.steps.iter().map(|step| step.written.1 as f64);
        (!self.steps.is_empty()).then(|| noderun_actors::statistics::median(lengths))
    }
}

/// A rank that is slow between two steps, as in loading data, holds the others up just the same.
fn periods(steps: &[Step]) -> BTreeMap<u64, Span> {
    let period = |(index, step): (usize, &Step)| {
        let (start, end) = step.span;
        let before = index.checked_sub(1).map(|index| &steps[index]).filter(|before| {
            let gap_ns = (start - before.span.1) as f64;
            before.number.checked_add(1) == Some(step.number)
                && gap_ns > MIN_GAP * (end - start) as f64
        });
        (step.number, (before.map_or(start, |before| before.span.1), end))
    };
    steps.iter().enumerate().map(period).collect()
}

impl Shares {
    /// Compute, communication, waiting and the rest, as fractions of their sum.
    pub fn fractions(self) -> [f64; 4] {
        let parts =
            [self.compute, self.communication, self.waiting, self.other].map(|ns| ns as f64);
        parts.map(|part| part / parts.iter().sum::<f64>().max(1.0))
    }
}

impl Device {
    /// The percentage of communication that compute hid, to two decimals.
    pub fn overlap_percent(self) -> Option<f64> {
        let share = self.overlap as f64 / self.communication as f64;
        (self.communication > 0).then(|| (share * 1e4).round() / 100.0)
    }
}
