//! Pinning as BytePS's launcher is told to do it, through its variables.

use std::collections::VecDeque;

use super::bind::parse_lists;
use super::layout::{Allotment, LocalRanks, NO_NODES};
use super::pools::Pool;
use crate::environment::Variables;
use crate::topology::{CpuSet, Machine};

const SWITCH: &str = "BYTEPS_NUMA_ON";
const LISTS: &str = "BYTEPS_VISIBLE_CPU_CORES";
const WHOLE_CORES: &str = "BYTEPS_MULTITHREADED_CPU";
const QUOTA: &str = "BYTEPS_NUMA_DEFAULT_QUOTA";
const ROOT_QUOTA: &str = "BYTEPS_NUMA_ROOT_QUOTA";
const BLACKLIST: &str = "BYTEPS_CPU_BLACKLIST";

/// Whether the job was set up for BytePS.
pub fn applies(variables: &Variables) -> bool {
    let names = ["DMLC_ROLE", SWITCH, LISTS, WHOLE_CORES, QUOTA, ROOT_QUOTA, BLACKLIST];
    names.iter().any(|name| variables.has(name))
}

pub fn layout(request: &LocalRanks<'_>, variables: &Variables) -> Result<Allotment, String> {
    let (machine, ranks) = (request.machine, request.ranks);
    if variables.get(SWITCH).is_some_and(|value| value != "1") {
        return Ok(Allotment::loose(machine, ranks));
    }
    if let Some(text) = variables.get(LISTS) {
        let lists = parse_lists(text).map_err(|cause| format!("{LISTS}: {cause}"))?;
        return request.as_listed(&lists, LISTS);
    }
    Ok(match Quotas::from(variables)?.allocate(machine, ranks) {
        Ok(cpus) => Allotment { cpus, warning: None },
        Err(cause) => Allotment::given_up(machine, ranks, &cause),
    })
}

struct Quotas {
    /// Whether a quota counts cores with all their threads, or single CPUs.
    whole_cores: bool,
    each: Option<usize>,
    /// That of the last rank, which also talks to the servers.
    root: Option<usize>,
    blacklist: CpuSet,
}

impl Quotas {
    fn from(variables: &Variables) -> Result<Self, String> {
        let count = |name: &str, least: usize| {
            let parse = |text: &str| {
                let count = text.parse().ok().filter(|count: &usize| *count >= least);
                count
                    .ok_or_else(|| format!("{name}={text:?}: write a number of cores from {least}"))
            };
            variables.get(name).map(parse).transpose()
        };
        let blacklist = variables.get(BLACKLIST).map(str::parse).transpose();
        Ok(Self {
            whole_cores: !variables.has(WHOLE_CORES) || variables.is_on(WHOLE_CORES),
            each: count(QUOTA, 1)?,
            root: count(ROOT_QUOTA, 0)?.filter(|quota| *quota > 0),
            blacklist: blacklist
                .map_err(|cause| format!("{BLACKLIST}: {cause}"))?
                .unwrap_or_default(),
        })
    }

    /// Fills the nodes in order. An error is the cause for pinning nobody.
    fn allocate(&self, machine: &Machine, ranks: usize) -> Result<Vec<CpuSet>, String> {
        let units = |pool: Pool| {
            if self.whole_cores {
                VecDeque::from(pool.cores)
            } else {
                pool.cpus.iter().map(|cpu| CpuSet::from_iter([cpu])).collect()
            }
        };
        let mut free: Vec<_> =
            Pool::all_of(machine).ok_or(NO_NODES)?.into_iter().map(units).collect();
        let total: usize = free.iter().map(VecDeque::len).sum();
        if ranks > total {
            return Err(format!("{ranks} ranks share {total} cores"));
        }
        let each = (total / ranks).min(self.each.unwrap_or(usize::MAX));
        let root = self.root.unwrap_or(total - each * (ranks - 1));
        let banned = self.banned(machine);
        let share = |rank: usize| {
            let largest = free.iter().map(VecDeque::len).max().unwrap_or(0);
            let quota = largest.min(if rank + 1 == ranks { root } else { each });
            let node = free.iter_mut().find(|node| node.len() >= quota);
            let taken: Vec<CpuSet> =
                node.into_iter().flat_map(|node| node.drain(..quota)).collect();
            let cpus = CpuSet::from_iter(&taken).without(&banned);
            if cpus.is_empty() {
                return Err(format!("{BLACKLIST} leaves local rank {rank} no CPU"));
            }
            Ok(cpus)
        };
        (0..ranks).map(share).collect()
    }

    /// A core's first thread stands for the whole core.
    fn banned(&self, machine: &Machine) -> CpuSet {
        let listed = |core: &&CpuSet| core.first().is_some_and(|cpu| self.blacklist.contains(cpu));
        let cores = machine.cores.iter().filter(|core| self.whole_cores && listed(core));
        cores.chain([&self.blacklist]).collect()
    }
}
