//! The rules behind each value of `--bind`.

use std::cmp::Reverse;

use super::pools::{Pool, spread};
use crate::topology::claims::CpuClaims;
use crate::topology::{Assigned, CpuSet, Machine};

/// Which CPUs each local rank gets, and anything that the user should know about it.
#[derive(Debug)]
pub struct Allotment {
    pub cpus: Vec<CpuSet>,
    pub warning: Option<String>,
}

impl Allotment {
    /// Every rank may run anywhere.
    pub fn loose(machine: &Machine, ranks: usize) -> Self {
        Self { cpus: vec![machine.allowed.clone(); ranks], warning: None }
    }

    /// Every rank may run anywhere, although pinning was wanted.
    pub fn given_up(machine: &Machine, ranks: usize, cause: &str) -> Self {
        Self { warning: Some(format!("no rank is pinned: {cause}")), ..Self::loose(machine, ranks) }
    }
}

pub const NO_NODES: &str = "this host lists no NUMA nodes";

/// A job's ranks on one host.
pub struct LocalRanks<'a> {
    pub machine: &'a Machine,
    pub ranks: usize,
    /// The devices of the first ranks.
    pub devices: &'a [Assigned],
    /// Whether other jobs may be using the host without their claims showing.
    pub unseen_neighbours: bool,
}

impl LocalRanks<'_> {
    pub fn auto(&self, claims: &mut dyn CpuClaims) -> Allotment {
        let (machine, ranks) = (self.machine, self.ranks);
        let give_up = |cause: &str| Allotment::given_up(machine, ranks, cause);
        if ranks > machine.allowed.len() {
            return give_up(&format!("{ranks} ranks share {}", machine.allowed.phrase()));
        }
        let pools = match Pool::all_of(machine) {
            Some(pools) if ranks > 1 || pools.len() > 1 => pools,
            None if ranks > 1 => return give_up(NO_NODES),
            _ => return Allotment::loose(machine, ranks),
        };
        let (wishes, mut warning) = self.wishes(&pools, |pool| pool.cpus.len());
        let small = ranks < pools.len() && wishes.iter().all(Option::is_none);
        if small && self.unseen_neighbours {
            return give_up("a small job cannot tell which NUMA nodes other jobs use here");
        }
        let Some(held) = claim_pools(&pools, &wishes, claims) else {
            return self.beside_another_job(&pools, &wishes);
        };
        let cpus = self.deal(&pools, &choices(&wishes, &held), Pool::split);
        let used = machine.cores_in(&cpus.iter().collect()).len();
        let cores = machine.cores_in(&machine.allowed).len();
        if small && used < cores {
            warning = warning.or(Some(format!(
                "each rank stays within one NUMA node, so this job uses {used} of {cores} cores; \
                 start more ranks, or pass --bind none"
            )));
        }
        Allotment { cpus, warning }
    }

    /// Ranks stay near their devices, and the kernel finds them idle cores.
    fn beside_another_job(&self, pools: &[Pool], wishes: &[Wish]) -> Allotment {
        const CAUSE: &str = "another noderun job has pinned its ranks to the same CPUs";
        if wishes.iter().all(Option::is_none) {
            return Allotment::given_up(self.machine, self.ranks, CAUSE);
        }
        let near = |wish: &Wish| match wish {
            Some(near) => near.iter().map(|&pool| &pools[pool].cpus).collect(),
            None => self.machine.allowed.clone(),
        };
        let warning = Some(format!("ranks share the CPUs near their devices: {CAUSE}"));
        Allotment { cpus: wishes.iter().map(near).collect(), warning }
    }

    pub fn one_core_each(&self, claims: &mut dyn CpuClaims) -> Result<Allotment, String> {
        let (machine, ranks) = (self.machine, self.ranks);
        let pools = Pool::all_of(machine)
            .unwrap_or_else(|| vec![Pool::new(machine, machine.allowed.clone())]);
        let cores: usize = pools.iter().map(|pool| pool.cores.len()).sum();
        if ranks > cores {
            return Err(format!(
                "--bind core needs {ranks} cores, and this job may use {cores} ({}); start fewer \
                 ranks, or pass --bind auto",
                machine.allowed.phrase()
            ));
        }
        let (wishes, mut warning) = self.wishes(&pools, |pool| pool.cores.len());
        let cpus = self.deal(&pools, &choices(&wishes, &every(&pools)), |pool, ranks| {
            let free = pool.cores.iter().filter(|core| claims.take(core));
            let mut chosen: Vec<CpuSet> = free.take(ranks).cloned().collect();
            if chosen.len() < ranks {
                warning = Some("another noderun job has pinned ranks to the same cores".to_owned());
                let busy = pool.cores.iter().filter(|core| !chosen.contains(core)).cloned();
                chosen.extend(busy.take(ranks - chosen.len()).collect::<Vec<_>>());
            }
            chosen
        });
        Ok(Allotment { cpus, warning })
    }

    pub fn one_node_each(&self, claims: &mut dyn CpuClaims) -> Result<Allotment, String> {
        let pools = Pool::all_of(self.machine).ok_or_else(|| {
            format!("--bind numa cannot work: {NO_NODES}; pass --bind core or none")
        })?;
        let (wishes, warning) = self.wishes(&pools, |_| usize::MAX);
        let held = claim_pools(&pools, &wishes, claims).unwrap_or_else(|| every(&pools));
        let whole = |pool: &Pool, ranks| vec![pool.cpus.clone(); ranks];
        Ok(Allotment { cpus: self.deal(&pools, &choices(&wishes, &held), whole), warning })
    }

    /// The user's own lists, which came from the option or variable `origin`.
    pub fn as_listed(&self, lists: &[CpuSet], origin: &str) -> Result<Allotment, String> {
        let (allowed, ranks) = (&self.machine.allowed, self.ranks);
        let Some(lists) = lists.get(..ranks) else {
            return Err(format!(
                "{origin} has CPU lists for {} of this host's {ranks} ranks; give one per rank, \
                 with colons between",
                lists.len()
            ));
        };
        match lists.iter().position(|list| !list.is_subset(allowed)) {
            None => Ok(Allotment { cpus: lists.to_vec(), warning: None }),
            Some(rank) => Err(format!(
                "{origin} gives local rank {rank} {}, which this job may not use; choose from {}",
                lists[rank].without(allowed).phrase(),
                allowed.phrase()
            )),
        }
    }

    /// Each rank's pools beside its device. All are dropped if a pool would then have more ranks
    /// than its `room`.
    fn wishes(&self, pools: &[Pool], room: impl Fn(&Pool) -> usize) -> (Vec<Wish>, Option<String>) {
        let mut warning = None;
        let wish = |rank: usize| {
            let assigned = self.devices.get(rank)?;
            let cpus = assigned.device.as_ref()?.cpus.as_ref()?;
            let mut near = every(pools);
            near.retain(|&pool| pools[pool].cpus.overlaps(cpus));
            if near.is_empty() {
                let cpus = cpus.phrase();
                warning.get_or_insert(format!("this job may not use {cpus}, beside {assigned}"));
            }
            (1..pools.len()).contains(&near.len()).then_some(near)
        };
        let wishes: Vec<Wish> = (0..self.ranks).map(wish).collect();
        let residents = spread(pools, &choices(&wishes, &every(pools)));
        if pools.iter().zip(&residents).all(|(pool, ranks)| ranks.len() <= room(pool)) {
            return (wishes, warning);
        }
        let warning = "too few CPUs beside the devices are allowed, so ranks also run on others";
        (vec![None; self.ranks], Some(warning.to_owned()))
    }

    /// Spreads the ranks, and has `split` say what each pool's ranks get.
    fn deal(
        &self,
        pools: &[Pool],
        choices: &[Vec<usize>],
        mut split: impl FnMut(&Pool, usize) -> Vec<CpuSet>,
    ) -> Vec<CpuSet> {
        let mut cpus = vec![self.machine.allowed.clone(); self.ranks];
        let homes = pools.iter().zip(spread(pools, choices));
        for (pool, ranks) in homes.filter(|(_, ranks)| !ranks.is_empty()) {
            for (rank, share) in ranks.iter().zip(split(pool, ranks.len())) {
                cpus[*rank] = share;
            }
        }
        cpus
    }
}

/// The pools beside a rank's device, unless any pool will do.
type Wish = Option<Vec<usize>>;

fn every(pools: &[Pool]) -> Vec<usize> {
    (0..pools.len()).collect()
}

fn choices(wishes: &[Wish], otherwise: &[usize]) -> Vec<Vec<usize>> {
    wishes.iter().map(|wish| wish.as_deref().unwrap_or(otherwise).to_vec()).collect()
}

/// Claims the pools that ranks wish for, and one more for each other rank while there are any.
/// It claims all of these or nothing, so that no job is squeezed into what another has left.
fn claim_pools(pools: &[Pool], wishes: &[Wish], claims: &mut dyn CpuClaims) -> Option<Vec<usize>> {
    let is_wished = |pool: &usize| wishes.iter().flatten().any(|near| near.contains(pool));
    let (mut held, mut others): (Vec<_>, Vec<_>) = every(pools).into_iter().partition(is_wished);
    let indifferent = wishes.iter().filter(|wish| wish.is_none()).count();
    let needed = pools.len().min(held.len() + indifferent);
    others.sort_by_key(|&pool| Reverse(pools[pool].cores.len()));
    let mut take = |pool: &usize| claims.take(&pools[*pool].cpus);
    if held.iter().all(&mut take) {
        held.extend(others.into_iter().filter(take).take(needed - held.len()));
        if held.len() == needed {
            held.sort_unstable();
            return Some(held);
        }
    }
    claims.release();
    None
}
