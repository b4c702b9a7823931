//! From traces to answers: where each rank's time went, and who held up the rest.

mod activity;
mod clocks;
mod intervals;
mod meetings;
mod scan;
mod sources;
mod statistics;
pub mod straggler;
mod times;

use std::collections::BTreeSet;

pub use activity::{Named, Total};
pub use intervals::{Intervals, Span};
use noderun::profile::{Missing, Profile};
pub use scan::Scan;
pub use sources::{Clock, Source};
pub use statistics::median;
pub use times::{Device, Times};

use self::activity::Activity;
use self::meetings::Meetings;
use self::straggler::{Comparison, Straggler};
use super::inputs::Inputs;
use super::show;
use super::trace::{MAX_TIME_NS, MIN_TIME_NS};

/// Everything that the outputs show. Times are Unix nanoseconds on rank 0's clock.
pub struct Analysis {
    pub ranks: Vec<Rank>,
    /// Whether the ranks differ in number and agree on the world size, and so can be compared.
    pub one_job: bool,
    pub comparisons: Vec<Vec<Comparison>>,
    pub straggler: Option<Straggler>,
    pub records: Option<Profile>,
    pub warnings: Vec<String>,
}

/// One rank, or one trace that states none.
pub struct Rank {
    pub source: Source,
    pub times: Times,
}

impl Analysis {
    pub fn of(Inputs { traces, records, origins, mut warnings }: Inputs) -> Self {
        let (mut sources, mut activities): (Vec<_>, Vec<_>) =
            sources::sort_into_ranks(traces, origins.as_ref(), &mut warnings).into_iter().unzip();
        let one_job = sources.windows(2).all(|pair| {
            pair[0].rank.is_some()
                && pair[0].rank < pair[1].rank
                && pair[0].world_size == pair[1].world_size
        });
        let meetings = if one_job { Meetings::find(&mut activities) } else { Meetings::default() };
        if sources.iter().all(|source| source.clock == Clock::AsWritten)
            && let Some(skew) = meetings.estimate_skew(&activities)
        {
            correct_clocks(&mut sources, &mut activities, skew);
            warnings.push(
                "the traces' clocks disagree and were not measured; the ranks were lined up by \
                 the ends of their collectives"
                    .into(),
            );
        }
        let arrivals = meetings.attribute(&mut activities);
        drop(meetings);

        let times =
            activities.into_iter().zip(arrivals).map(|(a, arrivals)| Times::new(a, arrivals));
        let ranks: Vec<_> =
            sources.into_iter().zip(times).map(|(source, times)| Rank { source, times }).collect();
        let comparisons =
            if one_job { straggler::compare(&ranks) } else { vec![vec![]; ranks.len()] };
        let straggler = straggler::find(&ranks, &comparisons);
        let mut analysis = Self { ranks, one_job, comparisons, straggler, records, warnings };
        analysis.warn_of_gaps();
        analysis
    }

    /// From the first event of any rank to the last.
    pub fn extent(&self) -> Span {
        let extents = self.ranks.iter().filter_map(|rank| rank.times.recorded.extent());
        extents.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or_default()
    }

    /// The ranks that are known to be absent or incomplete, in order.
    pub fn missing_ranks(&self) -> Vec<usize> {
        let sources = self.ranks.iter().map(|rank| &rank.source);
        let troubled = sources.filter(|source| source.problem.is_some() || source.files.is_empty());
        let unrecorded =
            self.records.iter().flat_map(|records| &records.missing).flat_map(|m| &m.ranks);
        let ranks: BTreeSet<_> =
            troubled.filter_map(|s| s.rank).chain(unrecorded.copied()).collect();
        ranks.into_iter().collect()
    }

    /// Puts what the profile lacks ahead of the other warnings.
    fn warn_of_gaps(&mut self) {
        let gaps = [self.absent_ranks(), self.other_gaps()].concat();
        self.warnings.splice(0..0, gaps);
        let mut seen = BTreeSet::new();
        self.warnings.retain(|warning| seen.insert(warning.clone()));
    }

    /// One warning for each run of ranks that lack the same thing for the same reason.
    fn absent_ranks(&self) -> Vec<String> {
        let lack = |Rank { source, .. }: &Rank| {
            (source.host.clone(), source.problem.clone(), source.files.is_empty())
        };
        let (mut gaps, mut explained) = (Vec::new(), BTreeSet::new());
        for run in self.ranks.chunk_by(|a, b| lack(a) == lack(b)) {
            let ranks: Vec<_> = run.iter().filter_map(|rank| rank.source.rank).collect();
            let (host, problem, is_empty) = lack(&run[0]);
            let who = show::ranks_on(&ranks, &host);
            gaps.push(match (problem, is_empty) {
                (Some(why), true) => format!("there is no trace of {who}: {why}"),
                (Some(why), false) => format!("the trace of {who} is incomplete: {why}"),
                (None, true) => format!("{who} left no trace"),
                (None, false) => continue,
            });
            explained.extend(ranks);
        }
        let unrecorded = self.records.iter().flat_map(|records| &records.missing);
        for Missing { node, host, ranks, reason, .. } in unrecorded {
            if ranks.is_empty() || !ranks.iter().all(|rank| explained.contains(rank)) {
                let who = show::ranks_on(ranks, host);
                gaps.push(format!("node {node} lacks the record of {who}: {reason}"));
            }
        }
        gaps
    }

    fn other_gaps(&self) -> Vec<String> {
        let sources = || self.ranks.iter().map(|rank| &rank.source);
        let mut gaps = Vec::new();
        let dropped = sources().fold(0u64, |sum, source| sum.saturating_add(source.dropped_events));
        if dropped > 0 {
            gaps.push(format!(
                "at least {} found no room, so timelines end early; choose steps with \
                 NODERUN_PROFILE_STEPS, or raise NODERUN_PROFILE_EVENTS",
                show::count(dropped, "event")
            ));
        }
        let world_size = sources().find_map(|source| source.world_size).filter(|_| self.one_job);
        if let Some(world_size) = world_size.filter(|&size| size > self.ranks.len()) {
            let present: Vec<_> = sources().filter_map(|source| source.rank).collect();
            let present = show::ranks_on(&present, "");
            gaps.push(format!(
                "the job had {world_size} ranks, and only {present} left a trace here"
            ));
        }
        gaps
    }
}

fn correct_clocks(sources: &mut [Source], activities: &mut [Activity], skew: Vec<i64>) {
    for ((source, activity), ahead_ns) in sources.iter_mut().zip(activities).zip(skew) {
        source.clock = Clock::Estimated { ahead_ns };
        source.files.iter_mut().for_each(|file| file.placement.shift(-ahead_ns));
        let skewed = std::mem::take(activity);
        activity.absorb(skewed, |ns| ns.saturating_sub(ahead_ns).clamp(MIN_TIME_NS, MAX_TIME_NS));
    }
}
