//! Finds the same collective on all its ranks.
//!
//! A collective ends at nearly one moment everywhere. So the rank that spent the least time in it
//! came last, whatever the clocks say, and the others' extra time was waiting.

use std::collections::HashMap;

use noderun_actors::statistics::median;

use super::activity::Activity;
use super::intervals::Span;
use super::scan::digest;

/// Fewer collectives than this say nothing about clocks.
const MIN_FOR_CLOCKS: usize = 3;

/// Each rank's part in each collective, sorted so that a collective's parts are adjacent.
pub struct Collectives(Vec<Part>);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Part {
    key: u64,
    /// Positions in the list of ranks, and in that rank's calls.
    rank: u32,
    call: u32,
}

/// When one rank came to its collectives.
#[derive(Clone, Default)]
pub struct Arrivals {
    pub collectives: u64,
    /// The collectives to which it came last.
    pub last: u64,
    /// How long the others waited at those, on average over the others.
    pub delay_ns: i64,
    /// When the collectives of all ranks ended here, in any order.
    pub common_ends: Vec<i64>,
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

    fn iter(&self) -> impl Iterator<Item = &[Part]> {
        self.0.chunk_by(|a, b| a.key == b.key).filter(|parts| parts.len() > 1)
    }

    /// How far each rank's clock is ahead of the first's, if collectives mostly seem to end on one
    /// rank before they begin on another.
    pub fn estimate_skew(&self, ranks: &[Activity]) -> Option<Vec<i64>> {
        let mut ahead = vec![Vec::new(); ranks.len()];
        let (mut collectives, mut impossible) = (0, 0);
        let first_rank = self.0.iter().map(|part| part.rank).min()?;
        for parts in self.iter().filter(|parts| parts[0].rank == first_rank) {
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

    /// Notes each rank's waiting in its activity, and returns its arrivals.
    pub fn attribute(&self, ranks: &mut [Activity]) -> Vec<Arrivals> {
        let mut arrivals = vec![Arrivals::default(); ranks.len()];
        let everyone = ranks.iter().filter(|activity| !activity.calls.is_empty()).count();
        for parts in self.iter() {
            let lengths = parts.iter().map(|a| (a.span(ranks).1 - a.span(ranks).0, a.rank));
            let Some((shortest, last)) = lengths.min() else { continue };
            let mut delay_ns = 0;
            for part in parts {
                let rank = part.rank as usize;
                let call = ranks[rank].calls[part.call as usize];
                let (start, end) = call.span;
                if !call.wait_known {
                    ranks[rank].waiting.add((start, end - shortest));
                }
                delay_ns += (end - start - shortest) / (parts.len() as i64 - 1);
                arrivals[rank].collectives += 1;
                arrivals[rank].common_ends.extend((parts.len() == everyone).then_some(end));
            }
            let last = &mut arrivals[last as usize];
            last.last += u64::from(delay_ns > 0);
            last.delay_ns = last.delay_ns.saturating_add(delay_ns);
        }
        arrivals
    }
}

impl Part {
    fn span(&self, ranks: &[Activity]) -> Span {
        ranks[self.rank as usize].calls[self.call as usize].span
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
