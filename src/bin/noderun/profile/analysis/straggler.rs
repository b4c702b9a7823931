//! Names the rank that the others wait for, and the phase in which it loses its time.
//!
//! In a synchronous job every rank's step is equally long. What differs is a rank's own time: the
//! step less the time for which communication held it up. That needs no common clock.

use std::collections::{BTreeMap, BTreeSet};

use super::Rank;
use super::intervals::Span;
use super::statistics::{median, medians_of_others, spread};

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

pub struct Straggler {
    /// Its position in the list of ranks.
    pub index: usize,
    /// Medians over the steps.
    pub excess: f64,
    pub own_ns: f64,
    pub peers_ns: f64,
    pub steps: usize,
    pub slow_steps: usize,
    /// Absent if no phase is marked.
    pub phase: Option<String>,
    /// Largest excess first.
    pub phases: Vec<PhaseExcess>,
    /// Further ranks that pass the same test, slowest first.
    pub others: Vec<usize>,
}

/// Own time in one phase, in the median step.
pub struct PhaseExcess {
    pub name: String,
    pub own_ns: f64,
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

/// For each rank, every step that it shares with a peer.
pub fn compare(ranks: &[Rank]) -> Vec<Vec<Comparison>> {
    let mut comparisons = vec![Vec::new(); ranks.len()];
    for group in peer_groups(ranks) {
        let steps: BTreeSet<_> =
            group.iter().flat_map(|&i| ranks[i].times.periods.keys()).collect();
        for &step in steps {
            let own = |&index: &usize| {
                let times = &ranks[index].times;
                Some((index, times.own_ns(*times.periods.get(&step)?)))
            };
            let (present, own): (Vec<_>, Vec<_>) = group.iter().filter_map(own).unzip();
            if present.len() > 1 {
                for ((index, &own_ns), peers_ns) in
                    present.iter().zip(&own).zip(medians_of_others(&own))
                {
                    comparisons[*index].push(Comparison { step, own_ns, peers_ns });
                }
            }
        }
    }
    comparisons
}

pub fn find(ranks: &[Rank], comparisons: &[Vec<Comparison>]) -> Option<Straggler> {
    let excesses: Vec<Vec<_>> =
        comparisons.iter().map(|steps| steps.iter().map(Comparison::excess).collect()).collect();
    let usual_noise = median(excesses.iter().filter(|e| !e.is_empty()).map(|e| spread(e)));
    let candidate = |(index, excesses): (usize, &Vec<f64>)| {
        let (steps, excess) = (excesses.len(), median(excesses.iter().copied()));
        let slow_steps = excesses.iter().filter(|&&excess| excess > MIN_EXCESS / 2.0).count();
        let standard_error = 1.2533 * spread(excesses).max(usual_noise) / (steps as f64).sqrt();
        let own_ns = median(comparisons[index].iter().map(|step| step.own_ns));
        let peers_ns = median(comparisons[index].iter().map(|step| step.peers_ns));
        let step_ns = median(ranks[index].times.periods.values().map(|s| (s.1 - s.0) as f64));
        let passes = steps >= MIN_STEPS
            && excess >= MIN_EXCESS
            && slow_steps as f64 >= MIN_PERSISTENCE * steps as f64
            && excess >= MIN_SIGNIFICANCE * standard_error
            && own_ns - peers_ns >= MIN_COST * step_ns;
        let (phase, phases, others) = Default::default();
        passes.then_some(Straggler {
            index,
            excess,
            own_ns,
            peers_ns,
            steps,
            slow_steps,
            phase,
            phases,
            others,
        })
    };
    let mut candidates: Vec<_> = excesses.iter().enumerate().filter_map(candidate).collect();
    candidates.sort_by(|a, b| b.own_ns.total_cmp(&a.own_ns));
    let mut candidates = candidates.into_iter();
    let mut worst = candidates.next()?;
    worst.others = candidates.map(|other| other.index).collect();
    worst.phases = compare_phases(ranks, worst.index, &comparisons[worst.index]);
    worst.phase = blame(&worst.phases);
    Some(worst)
}

fn compare_phases(ranks: &[Rank], index: usize, steps: &[Comparison]) -> Vec<PhaseExcess> {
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
    let group = peer_groups(ranks).into_iter().find(|group| group.contains(&index));
    let peers: Vec<_> =
        group.into_iter().flatten().filter(|&i| i != index).map(median_own).collect();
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
