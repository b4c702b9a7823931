//! Where each of a host's ranks runs.

mod bind;
mod byteps;
mod layout;
mod pools;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::fmt;
use std::process::Command;

use serde::{Deserialize, Serialize};

use super::claims::{CpuClaims, SocketClaims};
use super::{Assigned, CpuSet, Machine, affinity};
use crate::environment::Variables;
pub use bind::Bind;
pub(super) use layout::{Allotment, LocalRanks};

/// Tells a rank which CPUs its launcher had to share out.
pub const HOST_CPUS: &str = "NODERUN_HOST_CPUS";
/// How many ranks a summary names.
const SUMMARY_RANKS: usize = 8;

/// The CPUs of the whole job on this host. A pinned rank's own mask is only its share of them.
pub fn host_cpus() -> CpuSet {
    let told = std::env::var(HOST_CPUS).ok().and_then(|list| list.parse().ok());
    told.or_else(|| affinity::own_cpus().ok()).unwrap_or_else(|| CpuSet::from_iter([0]))
}

/// Where one rank runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    /// The CPUs that it may run on.
    pub cpus: CpuSet,
    /// Whether those are fewer than the job may use.
    pub pinned: bool,
    /// The node that it takes memory from first. A host of one node needs none.
    pub memory_node: Option<usize>,
    /// Its device.
    pub device: Option<Assigned>,
    /// Its share of physical cores, at least 1.
    pub core_share: usize,
    /// Its share of logical CPUs, at least 1.
    pub cpu_share: usize,
}

impl fmt::Display for Placement {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.pinned {
            write!(formatter, "{}", self.cpus.phrase())?;
        } else {
            write!(formatter, "not pinned ({})", self.cpus.phrase())?;
        }
        if let Some(node) = self.memory_node {
            write!(formatter, ", memory on node {node}")?;
        }
        self.device.iter().try_for_each(|device| write!(formatter, ", {device}"))
    }
}

/// What a plan is wanted for.
#[derive(Clone, Debug, PartialEq)]
pub struct PlanRequest {
    /// How the ranks are pinned.
    pub bind: Bind,
    /// How many they are.
    pub ranks: usize,
    /// Several processes each work out this same plan. It then claims nothing, since they could not
    /// tell each other's claims from another job's.
    pub is_shared: bool,
}

/// Where all of a host's ranks run. Other jobs keep off their CPUs until it is dropped.
#[derive(Debug)]
pub struct HostPlan {
    /// The placements, by local rank.
    pub ranks: Vec<Placement>,
    /// Why the ranks are placed less well than they might be.
    pub warning: Option<String>,
    /// The CPUs that were shared out; none if the plan is only for show.
    pub(super) host_cpus: Option<CpuSet>,
    pub(super) request: PlanRequest,
    pub(super) _claims: SocketClaims,
}

impl HostPlan {
    /// Makes `command` start its program in the place of `local_rank`. Call it once the command's
    /// other variables are set.
    pub fn apply(&self, local_rank: usize, command: &mut Command) {
        let (Some(host_cpus), Some(place)) = (&self.host_cpus, self.ranks.get(local_rank)) else {
            return;
        };
        command.env(HOST_CPUS, host_cpus.to_string());
        // Dense arithmetic gains nothing from a core's second thread; work stealing does.
        let threads =
            [("OMP_NUM_THREADS", place.core_share), ("RAYON_NUM_THREADS", place.cpu_share)];
        for (name, count) in threads {
            let given = command.get_envs().any(|(given, value)| given == name && value.is_some());
            if !given && std::env::var_os(name).is_none_or(|value| value.is_empty()) {
                command.env(name, count.to_string());
            }
        }
        if place.pinned {
            affinity::bind_child(command, &place.cpus, place.memory_node);
        }
    }

    /// One line on where ranks are pinned, if any is. Local rank 0 is called `first_rank`.
    pub fn summary(&self, first_rank: usize) -> Option<String> {
        self.host_cpus.as_ref()?;
        let pinned = self.ranks.iter().zip(first_rank..).filter(|(place, _)| place.pinned);
        let mut parts: Vec<String> =
            pinned.map(|(place, rank)| format!("rank {rank} to {}", place.cpus.phrase())).collect();
        if parts.len() > SUMMARY_RANKS {
            let more = parts.split_off(SUMMARY_RANKS).len();
            parts.push(format!("and {more} more (--dry-run lists all)"));
        }
        (!parts.is_empty()).then(|| format!("pinned {}", parts.join(", ")))
    }
}

impl LocalRanks<'_> {
    /// Lays the ranks out as `bind` says. BytePS's variables refine `auto`.
    pub fn layout(
        &self,
        bind: &Bind,
        variables: &Variables,
        claims: &mut dyn CpuClaims,
    ) -> Result<Allotment, String> {
        match bind {
            _ if self.ranks == 0 => Ok(Allotment::loose(self.machine, 0)),
            Bind::Auto if byteps::applies(variables) => byteps::layout(self, variables),
            Bind::Auto => Ok(self.auto(claims)),
            Bind::None => Ok(Allotment::loose(self.machine, self.ranks)),
            Bind::Core => self.one_core_each(claims),
            Bind::Numa => self.one_node_each(claims),
            Bind::Lists(lists) => self.as_listed(lists, "--bind"),
        }
    }

    /// Adds each rank's memory node, device and thread counts to its CPUs.
    pub fn placements(&self, cpus: Vec<CpuSet>) -> Vec<Placement> {
        let machine = self.machine;
        let most = machine.quota.map_or(usize::MAX, |quota| quota / self.ranks.max(1));
        let cpu_shares = shares(&cpus, most);
        let core_shares = shares(&as_cores(machine, &cpus), most);
        let place = |(rank, cpus): (usize, CpuSet)| {
            let pinned = cpus != machine.allowed;
            let node = machine.node_of(&cpus).filter(|node| node.memory_allowed);
            Placement {
                memory_node: node.filter(|_| pinned && machine.nodes.len() > 1).map(|node| node.id),
                device: self.devices.get(rank).cloned(),
                core_share: core_shares[rank],
                cpu_share: cpu_shares[rank],
                pinned,
                cpus,
            }
        };
        cpus.into_iter().enumerate().map(place).collect()
    }
}

/// Each set with its CPUs replaced by the numbers of their cores.
fn as_cores(machine: &Machine, sets: &[CpuSet]) -> Vec<CpuSet> {
    let cores = machine.cores.iter().enumerate();
    let core_of: HashMap<usize, usize> =
        cores.flat_map(|(core, cpus)| cpus.iter().map(move |cpu| (cpu, core))).collect();
    sets.iter()
        .map(|set| set.iter().filter_map(|cpu| core_of.get(&cpu).copied()).collect())
        .collect()
}

/// How much of each set is its owner's, when what is in k sets counts as 1/k. From 1 to `most`.
fn shares(sets: &[CpuSet], most: usize) -> Vec<usize> {
    let mut users: HashMap<usize, f64> = HashMap::new();
    for id in sets.iter().flat_map(CpuSet::iter) {
        *users.entry(id).or_default() += 1.0;
    }
    // The margin keeps a sum such as six sixths from rounding down.
    let share = |set: &CpuSet| (set.iter().map(|id| 1.0 / users[&id]).sum::<f64>() + 1e-6) as usize;
    sets.iter().map(|set| share(set).min(most).max(1)).collect()
}
