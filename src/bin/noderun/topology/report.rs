//! What each rank tells rank 0, and how that adds up to hosts.

use anyhow::{Context, Result, anyhow};
use noderun::Node;
use noderun_actors::environment::Variables;
use noderun_actors::topology::{self, Bind, CpuSet, DescribeHost, HostMap, Source};
use serde::{Deserialize, Serialize};

use super::host::HostTopology;

#[derive(Serialize, Deserialize)]
pub struct RankLocation {
    rank: usize,
    local_rank: usize,
    host_name: String,
    /// The first rank of each host describes it.
    host: Option<HostTopology>,
    /// There are none if the plan is for another machine.
    binding: Option<Binding>,
}

/// Where a running rank finds itself.
#[derive(Serialize, Deserialize)]
struct Binding {
    cpus: CpuSet,
    /// Those of its launcher. `srun` and `mpirun` start several launchers, each with its own.
    allowed: CpuSet,
    memory_node: Option<usize>,
    threads: Option<usize>,
}

impl RankLocation {
    pub fn new(node: &Node, source: Source) -> Result<Self> {
        let variables = Variables::current();
        let local_rank = variables.number("LOCAL_RANK")?.unwrap_or(0);
        let host_name = noderun_actors::procfs::host_name();
        let binding = source.is_live().then(|| Binding::read(&variables)).transpose()?;
        let title = source.sysroot.as_ref().map(|root| root.display().to_string());
        let map = (local_rank == 0).then(|| describe(node, source, &variables)).transpose()?;
        let host = map.map(|map| HostTopology {
            name: host_name.clone(),
            title: title.unwrap_or_else(|| host_name.clone()),
            map,
            ranks: Vec::new(),
        });
        Ok(Self { rank: node.rank(), local_rank, host_name, host, binding })
    }
}

fn describe(node: &Node, source: Source, variables: &Variables) -> Result<HostMap> {
    // On the real machine the ranks say where they are, and the plan only adds their devices.
    let bind = if source.is_live() {
        Bind::None
    } else {
        variables.read("NODERUN_BIND", str::parse)?.unwrap_or_default()
    };
    let ranks = variables.number("LOCAL_WORLD_SIZE")?.unwrap_or(1);
    Ok(noderun::internal::describe_host(node, DescribeHost { bind, ranks })?)
}

impl Binding {
    fn read(variables: &Variables) -> Result<Self> {
        Ok(Self {
            cpus: topology::own_cpus().context("cannot read this rank's CPU affinity")?,
            allowed: topology::host_cpus(),
            memory_node: topology::preferred_node(),
            threads: variables.number("OMP_NUM_THREADS").ok().flatten(),
        })
    }
}

/// Sorts reports, which are in rank order, into their hosts.
pub fn into_hosts(reports: Vec<RankLocation>) -> Result<Vec<HostTopology>> {
    let mut hosts: Vec<HostTopology> = Vec::new();
    for RankLocation { rank, local_rank, host_name, host, binding } in reports {
        hosts.extend(host);
        // Containers may share a name.
        let host = hosts.iter_mut().rfind(|host| host.name == host_name);
        let found = host.and_then(|host| Some((host.map.places.get(local_rank)?.clone(), host)));
        let (mut place, host) = found
            .ok_or_else(|| anyhow!("nobody described {host_name}, the host of rank {rank}"))?;
        if let Some(Binding { cpus, allowed, memory_node, threads }) = binding {
            let machine = &mut host.map.machine;
            machine.allowed = [&machine.allowed, &allowed].into_iter().collect();
            (place.cpus, place.memory_node) = (cpus, memory_node);
            place.core_share = threads.unwrap_or(place.core_share);
        }
        host.ranks.push((rank, place));
    }
    for HostTopology { map, ranks, .. } in &mut hosts {
        for (_, place) in ranks.iter_mut() {
            place.pinned = place.cpus != map.machine.allowed;
        }
    }
    Ok(hosts)
}
