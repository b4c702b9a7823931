//! Names the rank that the others wait for, and the phase in which it loses its time.
//!
//! In a synchronous job every rank's step is equally long. What differs is a rank's own time: the
//! step less the time for which communication held it up. That needs no common clock.

use std::collections::{BTreeMap, BTreeSet};

use noderun_actors::statistics::{median, medians_of_others, spread};

use super::Rank;
use super::intervals::Span;

pub const MIN_STEPS: usize = 3;
/// In the median step, a straggler's own time exceeds its peers' by at least this fraction.
pub const MIN_EXCESS: f64 = 0.10;
/// It is slower by half of that in at least this fraction of the steps.
const MIN_PERSISTENCE: f64 = 0.75;
/// Its excess is at least this many standard errors of the median.
const MIN_SIGNIFICANCE: f64 = 3.0;
/// And it costs at least this fraction of a step.
const MIN_COST: f64 = 0.02;
/// Of nested phases, the innermost that holds this much of the excess is blamed.
const INNER_SHARE: f64 = 0.8;
pub const OUTSIDE_PHASES: &str = "(outside any phase)";

/// A rank's own time in one step, and the median of its peers'.
#[derive(Clone, Copy)]
pub struct Comparison {
    pub step: u64,
    pub own_ns: f64,
    pub peers_ns: f64,
}

/// A rank that was steadily slower than its peers, and the evidence. Its *own time* is a step less
/// the time for which communication held it up. Times are those of the median step.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Straggler {
    /// The rank in the job.
    pub rank: usize,
    /// The phase in which it loses its time, or `(outside any phase)`. Absent if none is marked.
    pub phase: Option<String>,
    /// Its own time.
    pub own_ns: f64,
    /// The median of its peers' own times.
    pub peers_ns: f64,
    /// How much longer it took, as a fraction of its peers' time.
    pub excess: f64,
    /// How many steps were compared.
    pub steps: usize,
    /// In how many of them it took over 5 % longer.
    pub slow_steps: usize,
    /// Each of its phases, the largest excess first.
    pub phases: Vec<PhaseExcess>,
    /// Further ranks that pass the same test, slowest first.
    pub also_slow: Vec<usize>,
}

/// A [`Straggler`] against its peers in one phase.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PhaseExcess {
    /// The phase's name.
    pub name: String,
    /// The straggler's own time in the phase.
    pub own_ns: f64,
    /// The median of its peers' own times in the phase.
    pub peers_ns: f64,
}

impl Comparison {
    pub fn excess(&self) -> f64 {
        (self.own_ns - self.peers_ns) / self.peers_ns.max(1.0)
    }
}

/// Ranks are compared within their pipeline stage, unless some rank is alone in its stage.
fn peer_groups(ranks: &[Rank]) -> Vec<Vec<usize>> {
    let mut stages: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (index, rank) in ranks.iter().enumerate().filter(|(_, r)| !r.times.periods.is_empty()) {
        stages.entry(rank.source.stage).or_default().push(index);
    }
    let groups: Vec<_> = stages.into_values().collect();
    if groups.iter().all(|group| group.len() > 1) { groups } else { vec![groups.concat()] }
}

/// Fills in the comparisons of the ranks of `group`.
fn compare(ranks: &mut [Rank], group: &[usize]) {
    let steps: BTreeSet<u64> =
        group.iter().flat_map(|&index| ranks[index].times.periods.keys()).copied().collect();
    for step in steps {
        let own = |&index: &usize| {
            let times = &ranks[index].times;
            Some((index, times.own_ns(*times.periods.get(&step)?)))
        };
        let (present, own): (Vec<_>, Vec<_>) = group.iter().filter_map(own).unzip();
        if present.len() > 1 {
            for ((&index, &own_ns), peers_ns) in
                present.iter().zip(&own).zip(medians_of_others(&own))
            {
                ranks[index].comparisons.push(Comparison { step, own_ns, peers_ns });
            }
        }
    }
}

/// Compares the ranks of one job, and returns the slowest that passes every test.
pub(super) fn find(ranks: &mut [Rank]) -> Option<Straggler> {
    let groups = peer_groups(ranks);
    for group in &groups {
        compare(ranks, group);
    }
    let excesses = |rank: &Rank| Vec::from_iter(rank.comparisons.iter().map(Comparison::excess));
    let compared = ranks.iter().filter(|rank| !rank.comparisons.is_empty());
    let usual_noise = median(compared.map(|rank| spread(&excesses(rank))));
    let candidate = |(index, rank): (usize, &Rank)| {
        let excesses = excesses(rank);
        let (steps, excess) = (excesses.len(), median(excesses.iter().copied()));
        let slow_steps = excesses.iter().filter(|&&excess| excess > MIN_EXCESS / 2.0).count();
        let standard_error = 1.2533 * spread(&excesses).max(usual_noise) / (steps as f64).sqrt();
        let own_ns = median(rank.comparisons.iter().map(|step| step.own_ns));
        let peers_ns = median(rank.comparisons.iter().map(|step| step.peers_ns));
        let step_ns = median(rank.times.periods.values().map(|s| (s.1 - s.0) as f64));
        let passes = steps >= MIN_STEPS
            && excess >= MIN_EXCESS
            && slow_steps as f64 >= MIN_PERSISTENCE * steps as f64
            && excess >= MIN_SIGNIFICANCE * standard_error
            && own_ns - peers_ns >= MIN_COST * step_ns;
        let straggler = Straggler {
            rank: rank.source.rank?,
            phase: None,
            own_ns,
            peers_ns,
            excess,
            steps,
            slow_steps,
            phases: Vec::new(),
            also_slow: Vec::new(),
        };
        passes.then_some((index, straggler))
    };
    let mut candidates: Vec<_> = ranks.iter().enumerate().filter_map(candidate).collect();
    candidates.sort_by(|a, b| b.1.own_ns.total_cmp(&a.1.own_ns));
    let mut candidates = candidates.into_iter();
    let (index, worst) = candidates.next()?;
    let phases = compare_phases(ranks, index, groups.iter().find(|group| group.contains(&index))?);
    let also_slow = candidates.map(|(_, other)| other.rank).collect();
    Some(Straggler { phase: blame(&phases), phases, also_slow, ..worst })
}

fn compare_phases(ranks: &[Rank], index: usize, group: &[usize]) -> Vec<PhaseExcess> {
    let steps = &ranks[index].comparisons;
    let names: Vec<_> = ranks[index].times.phases.keys().map(String::as_str).collect();
    if names.is_empty() {
        return Vec::new();
    }
    let median_own = |index: usize| {
        let times = &ranks[index].times;
        let steps = || steps.iter().filter_map(|step| times.periods.get(&step.step).copied());
        let own_within = |spans: &super::Intervals, step: Span| -> f64 {
            spans.within(step).map(|span| times.own_ns(span)).sum()
        };
        let all = times.phases.values().flat_map(|phase| phase.spans.within((i64::MIN, i64::MAX)));
        let all = all.collect();
        let outside = median(steps().map(|step| times.own_ns(step) - own_within(&all, step)));
        let in_phase = |name: &&str| {
            let phase = times.phases.get(*name);
            phase.map_or(0.0, |phase| median(steps().map(|step| own_within(&phase.spans, step))))
        };
        names.iter().map(in_phase).chain([outside]).collect::<Vec<_>>()
    };
    let peers: Vec<_> = group.iter().copied().filter(|&i| i != index).map(median_own).collect();
    let mut phases: Vec<_> =
        (names.iter().chain([&OUTSIDE_PHASES]).zip(median_own(index)).enumerate())
            .map(|(column, (name, own_ns))| PhaseExcess {
                name: (*name).to_owned(),
                own_ns,
                peers_ns: median(peers.iter().map(|peer| peer[column])),
            })
            .collect();
    phases.sort_by(|a, b| (b.own_ns - b.peers_ns).total_cmp(&(a.own_ns - a.peers_ns)));
    phases
}

fn blame(phases: &[PhaseExcess]) -> Option<String> {
    let excess = |phase: &PhaseExcess| phase.own_ns - phase.peers_ns;
    let largest = excess(phases.first()?);
    let suspects =
        phases.iter().filter(|phase| largest > 0.0 && excess(phase) >= INNER_SHARE * largest);
    suspects.min_by(|a, b| a.own_ns.total_cmp(&b.own_ns)).map(|phase| phase.name.clone())
}
