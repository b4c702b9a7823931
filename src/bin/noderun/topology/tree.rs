//! Draws a host as a tree: NUMA nodes, with their devices and ranks.

use std::fmt;

use noderun_actors::topology::{CpuSet, Device, NumaNode, Placement};

use super::host::HostTopology;
use crate::output::{counted, printable};

/// A line, and those that hang from it.
pub struct Tree {
    label: String,
    branches: Vec<Tree>,
}

impl Tree {
    fn leaf(label: String) -> Self {
        Self { label, branches: Vec::new() }
    }

    fn draw_branches(&self, indent: &str, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, branch) in self.branches.iter().enumerate() {
            let is_last = position + 1 == self.branches.len();
            let (joint, stem) = if is_last { ("└─", "  ") } else { ("├─", "│ ") };
            write!(formatter, "\n{indent}{joint} {}", printable(&branch.label))?;
            branch.draw_branches(&format!("{indent}{stem} "), formatter)?;
        }
        Ok(())
    }
}

impl fmt::Display for Tree {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&printable(&self.label))?;
        self.draw_branches("", formatter)
    }
}

pub fn of(host: &HostTopology) -> Tree {
    let machine = &host.map.machine;
    let (with_cpus, memory_only): (Vec<_>, Vec<_>) =
        machine.nodes.iter().partition(|node| !node.cpus.is_empty());
    let mut branches: Vec<Tree> = limits_and_addresses(host).into_iter().map(Tree::leaf).collect();
    branches.extend(with_cpus.into_iter().map(|node| node_branch(host, node)));
    if !memory_only.is_empty() {
        let ids: CpuSet = memory_only.iter().map(|node| node.id).collect();
        let plural = if ids.len() == 1 { "" } else { "s" };
        branches.push(Tree::leaf(format!("NUMA node{plural} {ids}: memory only")));
    }
    branches.extend(residents(host, None));
    Tree { label: heading(host), branches }
}

fn heading(host: &HostTopology) -> String {
    let (machine, inventory) = (&host.map.machine, &host.map.inventory);
    let counts = [
        count(machine.cpus.len(), "CPU"),
        count(machine.cores.len(), "core"),
        count(machine.nodes.len(), "NUMA node"),
        count(inventory.devices.len(), inventory.kind),
    ];
    format!("{}: {}", host.title, counts.join(", "))
}

fn limits_and_addresses(host: &HostTopology) -> Vec<String> {
    let (map, machine) = (&host.map, &host.map.machine);
    let mut lines = Vec::new();
    if machine.allowed != machine.cpus {
        lines.push(format!("allowed: {}", machine.allowed.phrase()));
    }
    lines.extend(machine.quota.map(|quota| format!("quota: the time of {}", count(quota, "CPU"))));
    lines.extend(map.device_list.clone());
    let trouble = map.inventory.trouble.iter();
    lines.extend(trouble.map(|cause| format!("devices may be missing: {cause}")));
    lines.extend(map.interfaces.iter().map(|interface| {
        let addresses: Vec<_> = interface.addresses.iter().map(ToString::to_string).collect();
        format!("{}: {}", interface.name, addresses.join(", "))
    }));
    lines
}

fn node_branch(host: &HostTopology, node: &NumaNode) -> Tree {
    let cores = count(host.map.machine.cores_in(&node.cpus).len(), "core");
    let label = format!("NUMA node {}: {}, {cores}", node.id, node.cpus.phrase());
    Tree { label, branches: residents(host, Some(node.id)) }
}

/// The devices and ranks whose CPUs lie within one node, or with `None` those whose CPUs do not.
fn residents(host: &HostTopology, node: Option<usize>) -> Vec<Tree> {
    let (machine, inventory) = (&host.map.machine, &host.map.inventory);
    let lives_here = |cpus: Option<&CpuSet>| {
        cpus.and_then(|cpus| machine.node_of(cpus)).map(|node| node.id) == node
    };
    let devices = inventory.devices.iter().filter(|device| lives_here(device.cpus.as_ref()));
    let devices = devices.map(|device| {
        format!("{} {}{}", inventory.kind, device.index, device_details(device, node.is_none()))
    });
    let ranks = host.ranks.iter().filter(|(_, place)| lives_here(Some(&place.cpus))).map(rank_line);
    devices.chain(ranks).map(Tree::leaf).collect()
}

fn device_details(device: &Device, say_where: bool) -> String {
    let mut details: Vec<String> = device.name.iter().chain(&device.pci).cloned().collect();
    if say_where {
        details.extend(device.numa_node.map(|id| format!("on NUMA node {id}")));
        details.extend(device.cpus.iter().map(|cpus| format!("near {}", cpus.phrase())));
    }
    if details.is_empty() { String::new() } else { format!(": {}", details.join(", ")) }
}

fn rank_line((rank, place): &(usize, Placement)) -> String {
    format!("rank {rank}: {place}, {}", count(place.core_share, "thread"))
}

fn count(number: usize, noun: impl fmt::Display) -> String {
    if number == 0 { format!("no {noun}s") } else { counted(number, noun) }
}
