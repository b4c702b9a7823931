//! Finds the same call on all its ranks, and tells waiting for a peer from moving data.
//!
//! A rank waits until the last of its peers has come. What follows is communication, however long
//! no byte arrives. Where the clocks were not measured, a call is taken to end at one moment
//! everywhere, so that the rank that spent the least time in it came last.

use std::collections::HashMap;

use noderun_actors::statistics::{median, medians_of_others};

use super::activity::{Activity, Call};
use super::intervals::Span;
use super::scan::digest;

/// Fewer collectives than this say nothing about clocks.
const MIN_FOR_CLOCKS: usize = 3;
/// Shorter gaps between two ranks' events may come from waking a thread.
const RESOLUTION_NS: i64 = 100_000;
/// A rank's own measure of waiting stands unless it is off by this fraction of its time. Less is
/// more likely a peer that lost its CPU within a call than a slow link.
const MIN_CORRECTION: f64 = 0.02;
/// A rank leaves a collective late from this long after its peers.
const MIN_LAG_NS: i64 = 1_000_000;

/// Each rank's part in each call, sorted so that a call's parts are adjacent.
pub struct Collectives(Vec<Part>);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Part {
    key: u64,
    /// Positions in the list of ranks, and in that rank's calls.
    rank: u32,
    call: u32,
}

/// What is known of the traces as a whole.
#[derive(Clone, Copy)]
pub struct Coverage {
    /// No rank lacks a trace. The others might have been waiting for such a rank.
    pub has_every_rank: bool,
    /// If all times are on measured clocks, the most by which two may disagree.
    pub clock_error_ns: Option<i64>,
}

/// When one rank came to its collectives, and when it left them.
#[derive(Clone, Default)]
pub struct Arrivals {
    pub collectives: u64,
    /// The collectives to which it came last.
    pub last: u64,
    /// How long the others waited at those, on average over the others.
    pub delay_ns: i64,
    /// When the collectives of all ranks ended here, in any order.
    pub common_ends: Vec<i64>,
    /// The collectives that it left after its median peer, by measured clocks.
    pub left_late: u64,
    /// By how much in all, and by how much it left others early.
    pub late_ns: i64,
    pub early_ns: i64,
}

impl Collectives {
    pub fn find(ranks: &mut [Activity]) -> Self {
        let mut all = Vec::with_capacity(ranks.iter().map(|activity| activity.calls.len()).sum());
        for (rank, activity) in (0..).zip(ranks) {
            number_calls(activity);
            let numbered = (0..).zip(&activity.calls).filter(|(_, call)| call.numbered);
            all.extend(numbered.map(|(index, call)| Part { key: call.key, rank, call: index }));
        }
        all.sort_unstable();
        all.dedup_by_key(|part| (part.key, part.rank));
        Self(all)
    }

    fn calls(&self) -> impl Iterator<Item = &[Part]> {
        self.0.chunk_by(|a, b| a.key == b.key).filter(|parts| parts.len() > 1)
    }

    /// How far each rank's clock is ahead of the first's, if collectives mostly seem to end on one
    /// rank before they begin on another.
    pub fn estimate_skew(&self, ranks: &[Activity]) -> Option<Vec<i64>> {
        let mut ahead = vec![Vec::new(); ranks.len()];
        let (mut collectives, mut impossible) = (0, 0);
        let synchronizes = |part: &Part| part.call(ranks).synchronizes;
        let first_rank = self.0.iter().filter(|part| synchronizes(part)).map(|p| p.rank).min()?;
        for parts in self.calls().filter(|p| p[0].rank == first_rank && synchronizes(&p[0])) {
            let spans = || parts.iter().map(|part| part.span(ranks));
            collectives += 1;
            impossible += usize::from(spans().map(|s| s.0).max() > spans().map(|s| s.1).min());
            for (part, (_, end)) in parts.iter().zip(spans()) {
                ahead[part.rank as usize].push(end - parts[0].span(ranks).1);
            }
        }
        let typical = |ahead: Vec<i64>| median(ahead.into_iter().map(|ns| ns as f64)) as i64;
        (collectives >= MIN_FOR_CLOCKS && 2 * impossible > collectives)
            .then(|| ahead.into_iter().map(typical).collect())
    }

    /// Settles how long each call waited, and returns each rank's arrivals.
    pub fn attribute(&self, ranks: &mut [Activity], coverage: Coverage) -> Vec<Arrivals> {
        let mut arrivals = vec![Arrivals::default(); ranks.len()];
        let everyone = ranks.iter().filter(|a| a.calls.iter().any(|c| c.synchronizes)).count();
        for parts in self.calls() {
            if !parts[0].call(ranks).synchronizes {
                continue;
            }
            let lengths = parts.iter().map(|part| (part.length(ranks), part.rank));
            let Some((shortest, last)) = lengths.min() else { continue };
            let mut delay_ns = 0;
            for part in parts {
                let (rank, extra_ns) = (part.rank as usize, part.length(ranks) - shortest);
                let call = &mut ranks[rank].calls[part.call as usize];
                call.waited_ns.get_or_insert(extra_ns);
                delay_ns += extra_ns / (parts.len() as i64 - 1);
                arrivals[rank].collectives += 1;
                arrivals[rank].common_ends.extend((parts.len() == everyone).then_some(call.span.1));
            }
            let last = &mut arrivals[last as usize];
            last.last += u64::from(delay_ns > 0);
            last.delay_ns = last.delay_ns.saturating_add(delay_ns);
            if let Some(error_ns) = coverage.clock_error_ns {
                note_departures(parts, ranks, error_ns, &mut arrivals);
            }
        }
        if coverage.has_every_rank {
            self.limit_waiting(ranks, coverage.clock_error_ns);
        }
        arrivals
    }

    /// Takes out of each call's waiting the time that a slow link explains.
    fn limit_waiting(&self, ranks: &mut [Activity], clock_error_ns: Option<i64>) {
        // A trace that ends early lacks its part in the last calls of its groups.
        let mut sizes = HashMap::new();
        for parts in self.calls() {
            let size = sizes.entry(parts[0].call(ranks).group).or_insert(0);
            *size = parts.len().max(*size);
        }
        let is_whole = |parts: &&[Part]| sizes[&parts[0].call(ranks).group] == parts.len();
        let whole: Vec<_> = self.calls().filter(is_whole).collect();
        let last_to_come = |parts: &[Part], ranks: &[Activity]| match clock_error_ns {
            Some(_) => parts.iter().copied().max_by_key(|part| part.span(ranks).0),
            None => parts.iter().copied().min_by_key(|part| part.length(ranks)),
        };

        // How long each call went on once all had come.
        let mut moving_ns: Vec<_> = ranks.iter().map(|rank| vec![0; rank.calls.len()]).collect();
        for parts in &whole {
            let Some(last) = last_to_come(parts, ranks) else { continue };
            for part in *parts {
                let after_last = match clock_error_ns {
                    Some(_) => part.span(ranks).1 - last.span(ranks).0,
                    None if part.call(ranks).synchronizes => last.length(ranks),
                    None => 0,
                };
                moving_ns[part.rank as usize][part.call as usize] =
                    after_last.clamp(0, part.length(ranks));
            }
        }
        let moving_before = |part: &Part| {
            let before = (part.call as usize).checked_sub(1);
            before.map_or(0, |before| moving_ns[part.rank as usize][before])
        };
        let mut surpluses = vec![Vec::new(); ranks.len()];
        let resolution_ns = RESOLUTION_NS.max(clock_error_ns.unwrap_or(0));
        for parts in &whole {
            let Some(last) = last_to_come(parts, ranks) else { continue };
            for part in *parts {
                // The last rank may be late only because the call before held it for longer.
                let handicap_ns = (moving_before(&last) - moving_before(part)).max(0);
                let early_ns =
                    part.length(ranks) - moving_ns[part.rank as usize][part.call as usize];
                let limit_ns = (early_ns - handicap_ns).max(0);
                let surplus_ns = part.call(ranks).waited_ns.unwrap_or(0) - limit_ns;
                if surplus_ns > resolution_ns {
                    surpluses[part.rank as usize].push((part.call as usize, surplus_ns));
                }
            }
        }
        for (Activity { calls, .. }, surpluses) in ranks.iter_mut().zip(surpluses) {
            let (Some(first), Some(last)) = (calls.first(), calls.last()) else { continue };
            let surplus_ns: f64 = surpluses.iter().map(|&(_, ns)| ns as f64).sum();
            if surplus_ns >= MIN_CORRECTION * (last.span.1 - first.span.0) as f64 {
                for (call, surplus_ns) in surpluses {
                    calls[call].waited_ns = calls[call].waited_ns.map(|ns| ns - surplus_ns);
                }
            }
        }
    }
}

/// Compares the moment at which each rank left a collective with its peers'.
fn note_departures(parts: &[Part], ranks: &[Activity], error_ns: i64, arrivals: &mut [Arrivals]) {
    let origin = parts[0].span(ranks).1;
    let ends: Vec<_> = parts.iter().map(|part| (part.span(ranks).1 - origin) as f64).collect();
    for ((part, end), peers) in parts.iter().zip(&ends).zip(medians_of_others(&ends)) {
        let (rank, lag_ns) = (&mut arrivals[part.rank as usize], (end - peers) as i64);
        if lag_ns > MIN_LAG_NS.max(error_ns) {
            rank.left_late += 1;
            rank.late_ns = rank.late_ns.saturating_add(lag_ns);
        } else if lag_ns < 0 {
            rank.early_ns = rank.early_ns.saturating_sub(lag_ns);
        }
    }
}

impl Part {
    fn call<'a>(&self, ranks: &'a [Activity]) -> &'a Call {
        &ranks[self.rank as usize].calls[self.call as usize]
    }

    fn span(&self, ranks: &[Activity]) -> Span {
        self.call(ranks).span
    }

    fn length(&self, ranks: &[Activity]) -> i64 {
        let (start, end) = self.span(ranks);
        end - start
    }
}

/// Other programs do not number their calls, so a call is known by its step and its place among
/// the calls of its kind in that step. One before the first step stays unknown.
fn number_calls(Activity { calls, steps, .. }: &mut Activity) {
    calls.sort_unstable_by_key(|call| call.span);
    let mut counts: HashMap<_, u64> = HashMap::new();
    for call in calls.iter_mut().filter(|call| !call.numbered) {
        let begun = steps.partition_point(|step| step.span.0 <= call.span.0);
        let step = begun.checked_sub(1).map(|index| steps[index].number);
        if step.is_some() || steps.is_empty() {
            let count = counts.entry((call.key, step)).or_default();
            *count += 1;
            (call.key, call.numbered) = (digest((call.key, step, *count)), true);
        }
    }
}
