//! Steps in which a rank took far longer than its peers.

use std::collections::{BTreeMap, BTreeSet};

use noderun_actors::statistics::median;

use super::Comparison;
use crate::profile::analysis::Rank;

/// A stall makes a rank's own time exceed its peers' by at least this fraction.
const MIN_EXCESS: f64 = 0.5;
/// And it lasts at least this fraction of the mean step.
const MIN_LENGTH: f64 = 0.25;
/// Stalls matter if they cost this fraction of the run.
const MIN_COST: f64 = 0.10;
/// A rank's stalls are its own fault if they cost this many times what any other rank loses in the
/// remaining steps...
const MIN_DOMINANCE: f64 = 3.0;
/// ...and are this many times as long as the gaps between ranks in those steps.
const MIN_CONTRAST: f64 = 5.0;
/// Two stalls may be chance, unless each costs this fraction of the run.
const MIN_COST_OF_TWO: f64 = 0.25;

/// Stalls that cost much of the run, and are no one rank's habit.
pub struct Scattered {
    /// The fraction of the run that they cost.
    pub cost: f64,
    pub count: usize,
    /// How many ranks had any.
    pub ranks: usize,
    /// The position of the rank with the longest, and that stall.
    pub longest: (usize, Comparison),
    /// The federated client that explains them.
    pub client: Option<String>,
}

/// The stalls of each rank, in the order of the steps.
pub struct Stalls(pub Vec<Vec<Comparison>>);

pub fn lost_ns<'a>(steps: impl IntoIterator<Item = &'a Comparison>) -> f64 {
    steps.into_iter().map(|step| step.excess_ns().max(0.0)).sum()
}

impl Stalls {
    pub fn find(ranks: &[Rank]) -> Self {
        let of_rank = |rank: &Rank| {
            let least_ns = MIN_LENGTH * rank.compared_ns() / rank.comparisons.len() as f64;
            let is_stall = |c: &&Comparison| c.excess() >= MIN_EXCESS && c.excess_ns() >= least_ns;
            rank.comparisons.iter().filter(is_stall).copied().collect()
        };
        Self(ranks.iter().map(of_rank).collect())
    }

    /// Whether the rank at `index` stalls again and again, at a high cost, and unlike the others.
    pub fn are_habit(&self, ranks: &[Rank], index: usize) -> bool {
        let own = &self.0[index];
        // Anyone may stall once, as while a cache fills.
        let longest_ns = own.iter().map(Comparison::excess_ns).fold(0.0, f64::max);
        let cost = (lost_ns(own) - longest_ns) / ranks[index].compared_ns().max(1.0);
        if cost < if own.len() > 2 { MIN_COST } else { MIN_COST_OF_TWO } {
            return false;
        }
        // Ranks that stall in the same steps, as those of one host do, are no rivals.
        let stalled: BTreeSet<_> = own.iter().map(|stall| stall.step).collect();
        let calm =
            |other: usize| ranks[other].comparisons.iter().filter(|c| !stalled.contains(&c.step));
        let rivals = (0..ranks.len()).filter(|&other| other != index);
        let rival_ns = rivals.map(|other| lost_ns(calm(other))).fold(0.0, f64::max);
        let gap_ns = median((0..ranks.len()).flat_map(calm).map(|step| step.excess_ns().abs()));
        lost_ns(own) >= MIN_DOMINANCE * rival_ns
            && median(own.iter().map(Comparison::excess_ns)) >= MIN_CONTRAST * gap_ns
    }

    /// All of them together, if they matter.
    pub fn scattered(&self, ranks: &[Rank]) -> Option<Scattered> {
        // A step is delayed by its longest stall alone.
        let mut by_step = BTreeMap::new();
        for (index, stalls) in self.0.iter().enumerate() {
            for &stall in stalls {
                let longest = by_step.entry(stall.step).or_insert((index, stall));
                if stall.excess_ns() > longest.1.excess_ns() {
                    *longest = (index, stall);
                }
            }
        }
        let stalls: Vec<_> = by_step.into_values().collect();
        let longest = *stalls.iter().max_by(|a, b| a.1.excess_ns().total_cmp(&b.1.excess_ns()))?;
        let run_ns = ranks.iter().map(Rank::compared_ns).fold(1.0, f64::max);
        let cost = (lost_ns(stalls.iter().map(|(_, stall)| stall)) / run_ns).min(1.0);
        (cost >= MIN_COST).then(|| Scattered {
            cost,
            count: stalls.len(),
            ranks: stalls.iter().map(|(index, _)| index).collect::<BTreeSet<_>>().len(),
            longest,
            client: super::client::blame(ranks, &stalls),
        })
    }
}
