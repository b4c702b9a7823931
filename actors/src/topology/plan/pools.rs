//! Spreads ranks over NUMA nodes, and splits a node among its ranks.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::topology::{CpuSet, Machine};

/// The allowed part of one NUMA node.
pub struct Pool {
    pub cpus: CpuSet,
    pub cores: Vec<CpuSet>,
}

impl Pool {
    pub fn new(machine: &Machine, cpus: CpuSet) -> Self {
        Self { cores: machine.cores_in(&cpus), cpus }
    }

    /// The machine's pools by node id, unless some allowed CPU is in no node, or in two.
    pub fn all_of(machine: &Machine) -> Option<Vec<Self>> {
        let parts = machine.nodes.iter().map(|node| node.cpus.within(&machine.allowed));
        let parts: Vec<_> = parts.filter(|cpus| !cpus.is_empty()).collect();
        let exact = parts.iter().map(CpuSet::len).sum::<usize>() == machine.allowed.len()
            && parts.iter().collect::<CpuSet>() == machine.allowed;
        exact.then(|| parts.into_iter().map(|cpus| Self::new(machine, cpus)).collect())
    }

    /// Disjoint shares for `ranks`, which is at most the number of CPUs. They are whole cores
    /// where there are enough.
    pub fn split(&self, ranks: usize) -> Vec<CpuSet> {
        if ranks > self.cores.len() {
            let threads: Vec<usize> = self.cores.iter().flat_map(CpuSet::iter).collect();
            let share = |rank| rank * threads.len() / ranks..(rank + 1) * threads.len() / ranks;
            return (0..ranks).map(|rank| threads[share(rank)].iter().copied().collect()).collect();
        }
        // The slowest rank sets a job's pace, so each gets its part of every kind of core. A hybrid
        // processor's fast cores are those with more threads.
        let mut kinds: BTreeMap<_, Vec<&CpuSet>> = BTreeMap::new();
        for core in &self.cores {
            kinds.entry(Reverse(core.len())).or_default().push(core);
        }
        let mut shares = vec![Vec::new(); ranks];
        for cores in kinds.into_values() {
            let mut counts = vec![cores.len() / ranks; ranks];
            let mut poorest: Vec<usize> = (0..ranks).collect();
            poorest.sort_by_key(|&rank| shares[rank].len());
            for rank in poorest.into_iter().take(cores.len() % ranks) {
                counts[rank] += 1;
            }
            let mut cores = cores.into_iter();
            for (share, count) in shares.iter_mut().zip(counts) {
                share.extend(cores.by_ref().take(count));
            }
        }
        shares.into_iter().map(CpuSet::from_iter).collect()
    }
}

/// Gives each rank one of its `choices` of pools, which it has at least one of, so that the smallest
/// share is as large as it can be. Returns the ranks of each pool.
pub fn spread(pools: &[Pool], choices: &[Vec<usize>]) -> Vec<Vec<usize>> {
    let cores: usize = pools.iter().map(|pool| pool.cores.len()).sum();
    let by_cores = choices.len() <= cores;
    let size =
        |pool: usize| if by_cores { pools[pool].cores.len() } else { pools[pool].cpus.len() };

    // Ranks with the same choices are interchangeable; those with the fewest go first.
    let mut alike: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    for (rank, choices) in choices.iter().enumerate() {
        alike.entry((choices.len(), choices)).or_default().push(rank);
    }
    let mut residents = vec![Vec::new(); pools.len()];
    let mut load = vec![0; pools.len()];
    for ((_, choices), ranks) in alike {
        let mut homes = Vec::new();
        for _ in &ranks {
            let larger_share = |&a: &usize, &b: &usize| {
                (size(b) * (load[a] + 1))
                    .cmp(&(size(a) * (load[b] + 1)))
                    .then(load[a].cmp(&load[b]))
            };
            let Some(home) = choices.iter().copied().min_by(larger_share) else { break };
            load[home] += 1;
            homes.push(home);
        }
        // Neighbouring ranks talk most, so they share a node.
        homes.sort_unstable();
        for (home, rank) in homes.into_iter().zip(ranks) {
            residents[home].push(rank);
        }
    }
    for ranks in &mut residents {
        ranks.sort_unstable();
    }
    residents
}
