//! Finds the same collective on all its ranks.
//!
//! A collective ends at nearly one moment everywhere. So the rank that spent the least time in it
//! came last, whatever the clocks say, and the others' extra time was waiting.

use std::collections::HashMap;

use super::activity::Activity;
use super::intervals::Span;
use super::scan::digest;
use super::statistics::median;

/// Fewer meetings than this say nothing about clocks.
const MIN_FOR_CLOCKS: usize = 3;

/// Each rank's part in each collective, sorted so that a collective's parts are adjacent.
#[derive(Default)]
pub struct Meetings(Vec<Attendance>);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Attendance {
    key: u64,
    /// Positions in the list of ranks, and in that rank's calls.
    rank: u32,
    call: u32,
}

/// How punctual one rank was.
#[derive(Clone, Default)]
pub struct Arrivals {
    pub meetings: u64,
    /// The meetings to which it came last.
    pub last: u64,
    /// How long the others waited at those, on average over the others.
    pub delay_ns: i64,
    /// When the meetings of all ranks ended here.
    pub common_ends: Vec<i64>,
}

impl Meetings {
    pub fn find(ranks: &mut [Activity]) -> Self {
        let mut all = Vec::with_capacity(ranks.iter().map(|activity| activity.calls.len()).sum());
        for (rank, activity) in (0..).zip(ranks) {
            number_calls(activity);
            let numbered = (0..).zip(&activity.calls).filter(|(_, call)| call.numbered);
            all.extend(numbered.map(|(index, call)| Attendance {
                key: call.key,
                rank,
                call: index,
            }));
        }
        all.sort_unstable();
        all.dedup_by_key(|attendance| (attendance.key, attendance.rank));
        Self(all)
    }

    fn iter(&self) -> impl Iterator<Item = &[Attendance]> {
        self.0.chunk_by(|a, b| a.key == b.key).filter(|meeting| meeting.len() > 1)
    }

    /// How far each rank's clock is ahead of the first's, if collectives mostly seem to end on one
    /// rank before they begin on another.
    pub fn estimate_skew(&self, ranks: &[Activity]) -> Option<Vec<i64>> {
        let mut ahead = vec![Vec::new(); ranks.len()];
        let (mut meetings, mut impossible) = (0, 0);
        let first_rank = self.0.iter().map(|attendance| attendance.rank).min()?;
        for meeting in self.iter().filter(|meeting| meeting[0].rank == first_rank) {
            let spans = || meeting.iter().map(|attendance| attendance.span(ranks));
            meetings += 1;
            impossible += usize::from(spans().map(|s| s.0).max() > spans().map(|s| s.1).min());
            for (attendance, (_, end)) in meeting.iter().zip(spans()) {
                ahead[attendance.rank as usize].push(end - meeting[0].span(ranks).1);
            }
        }
        let typical = |ahead: Vec<i64>| median(ahead.into_iter().map(|ns| ns as f64)) as i64;
        (meetings >= MIN_FOR_CLOCKS && 2 * impossible > meetings)
            .then(|| ahead.into_iter().map(typical).collect())
    }

    /// Notes each rank's waiting in its activity, and returns its punctuality.
    pub fn attribute(&self, ranks: &mut [Activity]) -> Vec<Arrivals> {
        let mut arrivals = vec![Arrivals::default(); ranks.len()];
        let everyone = ranks.iter().filter(|activity| !activity.calls.is_empty()).count();
        for meeting in self.iter() {
            let lengths = meeting.iter().map(|a| (a.span(ranks).1 - a.span(ranks).0, a.rank));
            let Some((shortest, last)) = lengths.min() else { continue };
            let mut delay_ns = 0;
            for attendance in meeting {
                let rank = attendance.rank as usize;
                let call = ranks[rank].calls[attendance.call as usize];
                let (start, end) = call.span;
                if !call.wait_known {
                    ranks[rank].waiting.add((start, end - shortest));
                }
                delay_ns += (end - start - shortest) / (meeting.len() as i64 - 1);
                arrivals[rank].meetings += 1;
                arrivals[rank].common_ends.extend((meeting.len() == everyone).then_some(end));
            }
            let last = &mut arrivals[last as usize];
            last.last += u64::from(delay_ns > 0);
            last.delay_ns = last.delay_ns.saturating_add(delay_ns);
        }
        arrivals.iter_mut().for_each(|arrivals| arrivals.common_ends.sort_unstable());
        arrivals
    }
}

impl Attendance {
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
