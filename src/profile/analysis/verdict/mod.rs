//! Names the rank that the others wait for, and where it loses its time. A wrong name is worse
//! than none.
//!
//! In a synchronous job every rank's step is equally long. What differs is a rank's own time: the
//! step less the time for which communication held it up. That needs no common clock.

mod client;
mod network;
mod phase;
mod stalls;

use std::collections::{BTreeMap, BTreeSet};

use noderun_actors::statistics::{median, medians_of_others, spread};

pub use self::network::Network;
pub use self::phase::OUTSIDE_PHASES;
pub use self::stalls::Scattered;
use self::stalls::{Stalls, lost_ns};
use super::Rank;

pub const MIN_STEPS: usize = 3;
/// In the median step, a steadily slow rank's own time exceeds its peers' by at least this fraction.
pub const MIN_EXCESS: f64 = 0.10;
/// It is slower by half of that in at least this fraction of the steps.
const MIN_PERSISTENCE: f64 = 0.75;
/// Its excess is at least this many standard errors of the median...
const MIN_SIGNIFICANCE: f64 = 3.0;
/// ...and this many more each time the ranks double, since luck then has more to choose from.
const SIGNIFICANCE_PER_DOUBLING: f64 = 0.3;
/// An interval between collectives is a sliver below this fraction of the mean one.
const SLIVER: f64 = 0.25;
/// And it costs at least this fraction of the run.
const MIN_COST: f64 = 0.02;
/// No rank is named for less than this fraction of what communication or another's stalls cost.
const MIN_SHARE_OF_OTHER_CAUSE: f64 = 0.1;

/// A rank's own time in one step, and the median of its peers'.
#[derive(Clone, Copy)]
pub struct Comparison {
    pub step: u64,
    pub own_ns: f64,
    pub peers_ns: f64,
}

/// A rank that was steadily slower than its peers or stalled now and then, and the evidence. Its
/// *own time* is a step less the time for which communication held it up. Times are those of the
/// median step or, if it is not steadily slow, of the median step in which it stalled.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Straggler {
    /// The rank in the job.
    pub rank: usize,
    /// The phase in which it loses its time, or `(outside any phase)`. Absent if none is marked.
    pub phase: Option<String>,
    /// The id of the federated client or silo whose training explains that time, if one does.
    pub client: Option<String>,
    /// Whether it was slow in most steps. Otherwise it stalled in some.
    pub is_steady: bool,
    /// The time by which it fell behind its peers, as a fraction of the run.
    pub cost: f64,
    /// Its own time.
    pub own_ns: f64,
    /// The median of its peers' own times.
    pub peers_ns: f64,
    /// How much longer it took, as a fraction of its peers' time.
    pub excess: f64,
    /// How many steps were compared.
    pub steps: usize,
    /// In how many of them it took over 5 % longer or, if it is not steadily slow, stalled.
    pub slow_steps: usize,
    /// Each of its phases, the largest excess first.
    pub phases: Vec<PhaseExcess>,
    /// Further ranks that are slow in either way, slowest first.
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
    pub fn excess_ns(&self) -> f64 {
        self.own_ns - self.peers_ns
    }

    pub fn excess(&self) -> f64 {
        self.excess_ns() / self.peers_ns.max(1.0)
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

/// What held a job up.
#[derive(Default)]
pub struct Verdict {
    pub straggler: Option<Straggler>,
    /// Absent if there is a straggler.
    pub stalls: Option<Scattered>,
    pub network: Option<Network>,
}

/// Compares the ranks of one job.
pub(super) fn reach(ranks: &mut [Rank]) -> Verdict {
    let groups = peer_groups(ranks);
    for group in &groups {
        compare(ranks, group);
    }
    let stalls = Stalls::find(ranks);
    let straggler = find_straggler(ranks, &groups, &stalls);
    let stalls = if straggler.is_none() { stalls.scattered(ranks) } else { None };
    Verdict { straggler, stalls, network: network::find(ranks) }
}

/// The slowest of the ranks that are steadily slow or often stall.
fn find_straggler(ranks: &[Rank], groups: &[Vec<usize>], stalls: &Stalls) -> Option<Straggler> {
    let compared = ranks.iter().filter(|rank| rank.comparisons.len() >= MIN_STEPS);
    let usual_noise = median(compared.map(|rank| spread(&excesses(&rank.comparisons))));
    let doublings = (ranks.len() as f64 / 2.0).log2();
    let significance = MIN_SIGNIFICANCE + SIGNIFICANCE_PER_DOUBLING * doublings;
    let is_steady: Vec<_> =
        ranks.iter().map(|rank| is_steadily_slow(rank, usual_noise, significance)).collect();
    let erratic = (0..ranks.len()).filter(|&index| !is_steady[index]);
    let stalled_ns = erratic.map(|index| lost_ns(&stalls.0[index])).fold(0.0, f64::max);

    let mut suspects = Vec::new();
    for (index, rank) in ranks.iter().enumerate() {
        let steps = if is_steady[index] { &rank.comparisons } else { &stalls.0[index] };
        let other_cause_ns = stalled_ns.max(rank.times.shares.communication as f64);
        if rank.comparisons.len() >= MIN_STEPS
            && lost_ns(steps) >= MIN_SHARE_OF_OTHER_CAUSE * other_cause_ns
            && (is_steady[index] || stalls.are_habit(ranks, index))
        {
            let own_ns: f64 = rank.comparisons.iter().map(|step| step.own_ns).sum();
            suspects.push((own_ns / rank.comparisons.len() as f64, index, steps));
        }
    }
    suspects.sort_by(|a, b| b.0.total_cmp(&a.0));
    let (&(_, index, steps), others) = suspects.split_first()?;

    let group = groups.iter().find(|group| group.contains(&index))?;
    let phases = phase::compare(ranks, index, group, steps);
    let on_rank: Vec<_> = steps.iter().map(|&step| (index, step)).collect();
    Some(Straggler {
        rank: ranks[index].source.rank?,
        phase: phase::blame(&phases),
        client: client::blame(ranks, &on_rank),
        is_steady: is_steady[index],
        cost: lost_ns(steps) / ranks[index].compared_ns().max(lost_ns(steps)),
        own_ns: median(steps.iter().map(|step| step.own_ns)),
        peers_ns: median(steps.iter().map(|step| step.peers_ns)),
        excess: median(excesses(steps)),
        steps: ranks[index].comparisons.len(),
        slow_steps: count_slow(steps),
        phases,
        also_slow: others.iter().filter_map(|&(_, other, _)| ranks[other].source.rank).collect(),
    })
}

fn excesses(steps: &[Comparison]) -> Vec<f64> {
    steps.iter().map(Comparison::excess).collect()
}

fn count_slow(steps: &[Comparison]) -> usize {
    steps.iter().filter(|step| step.excess() > MIN_EXCESS / 2.0).count()
}

fn is_steadily_slow(rank: &Rank, usual_noise: f64, significance: f64) -> bool {
    let is_slow_in = |steps: &[Comparison]| {
        let (excess, count) = (median(excesses(steps)), steps.len() as f64);
        let standard_error = 1.2533 * spread(&excesses(steps)).max(usual_noise) / count.sqrt();
        steps.len() >= MIN_STEPS
            && excess >= MIN_EXCESS
            && count_slow(steps) as f64 >= MIN_PERSISTENCE * count
            && excess >= significance * standard_error
    };
    let (steps, run_ns) = (&rank.comparisons, rank.compared_ns());
    // A little logging makes a rank the slowest in every sliver, and says nothing of its work.
    let is_long = |step: &Comparison| {
        let (start, end) = rank.times.periods[&step.step];
        !rank.times.steps.is_empty() || (end - start) as f64 >= SLIVER * run_ns / steps.len() as f64
    };
    is_slow_in(steps)
        && is_slow_in(&steps.iter().copied().filter(is_long).collect::<Vec<_>>())
        && steps.len() as f64 * median(steps.iter().map(Comparison::excess_ns)) >= MIN_COST * run_ns
}
