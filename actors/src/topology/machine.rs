//! A host's CPUs, cores and NUMA nodes.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::cpu_set::MAX_CPUS;
use super::{CpuSet, affinity, cgroup, sysfs};

const CPU_FOLDER: &str = "sys/devices/system/cpu";
const NODE_FOLDER: &str = "sys/devices/system/node";

/// A host's processors. Offline CPUs appear nowhere.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    /// The online CPUs.
    pub cpus: CpuSet,
    /// Those that the job may use; never none.
    pub allowed: CpuSet,
    /// How many CPUs' worth of time the cgroup grants, if that is fewer than are allowed.
    pub quota: Option<usize>,
    /// The NUMA nodes by id; none if the kernel lists none.
    pub nodes: Vec<NumaNode>,
    /// The physical cores by lowest CPU, each as its hardware threads.
    pub cores: Vec<CpuSet>,
}

/// A NUMA node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NumaNode {
    /// The kernel's id for it. Ids may have gaps.
    pub id: usize,
    /// Its online CPUs; none for a device's or an expander's memory.
    pub cpus: CpuSet,
    /// Whether it has memory that the job may use.
    pub memory_allowed: bool,
}

impl Machine {
    /// This machine. Where `/sys` is hidden, each allowed CPU counts as a core.
    pub(super) fn here() -> Self {
        let root = Path::new("/");
        let online = online_cpus(root);
        let parallelism = std::thread::available_parallelism().map_or(1, usize::from);
        // The kernel has already cut the mask to the cpuset. It outranks the list of online CPUs,
        // which some container runtimes make up.
        let allowed = affinity::own_cpus().unwrap_or_else(|_| (0..parallelism).collect());
        let quota = (parallelism < allowed.len()).then_some(parallelism);
        Self { quota, ..Self::read(root, [&online, &allowed].into_iter().collect(), allowed) }
    }

    /// The machine whose `sys` and `proc` were copied to `root`.
    pub(super) fn from_snapshot(root: &Path) -> Result<Self, String> {
        let cpus = online_cpus(root);
        let limits = [cgroup::cpus(root), status_list(root, "Cpus_allowed_list:")];
        let allowed = limits.iter().flatten().fold(cpus.clone(), |cpus, limit| cpus.within(limit));
        let root_name = root.display();
        if cpus.is_empty() {
            Err(format!("{root_name}: no CPUs found; give the folder that holds {CPU_FOLDER}"))
        } else if allowed.is_empty() {
            Err(format!("{root_name}: its cpuset allows none of its online CPUs, {cpus}"))
        } else {
            Ok(Self::read(root, cpus, allowed))
        }
    }

    fn read(root: &Path, cpus: CpuSet, allowed: CpuSet) -> Self {
        Self { nodes: nodes(root, &cpus), cores: cores(root, &cpus), cpus, allowed, quota: None }
    }

    /// The node with this id.
    pub fn node(&self, id: usize) -> Option<&NumaNode> {
        self.nodes.iter().find(|node| node.id == id)
    }

    /// The one node that holds all of `cpus`.
    pub fn node_of(&self, cpus: &CpuSet) -> Option<&NumaNode> {
        self.nodes.iter().find(|node| !cpus.is_empty() && cpus.is_subset(&node.cpus))
    }

    /// The cores that have threads in `cpus`, each cut to those threads.
    pub fn cores_in(&self, cpus: &CpuSet) -> Vec<CpuSet> {
        self.cores.iter().map(|core| core.within(cpus)).filter(|core| !core.is_empty()).collect()
    }
}

fn online_cpus(root: &Path) -> CpuSet {
    let folder = root.join(CPU_FOLDER);
    sysfs::list(folder.join("online")).unwrap_or_else(|| {
        // A CPU that cannot be taken offline has no `online` file.
        let online = |cpu: &Path| sysfs::text(cpu.join("online")).is_none_or(|flag| flag != "0");
        let cpus = sysfs::numbered(&folder, "cpu").into_iter();
        cpus.filter(|(id, cpu)| *id < MAX_CPUS && online(cpu)).map(|(id, _)| id).collect()
    })
}

/// Sibling lists are the only sure guide: `core_id` repeats across packages and clusters.
fn cores(root: &Path, cpus: &CpuSet) -> Vec<CpuSet> {
    let mut unseen = cpus.clone();
    let mut cores = Vec::new();
    while let Some(cpu) = unseen.first() {
        let folder = root.join(format!("{CPU_FOLDER}/cpu{cpu}/topology"));
        let siblings = sysfs::list_or_mask(&folder, "thread_siblings_list", "thread_siblings")
            .or_else(|| sysfs::list_or_mask(&folder, "core_cpus_list", "core_cpus"))
            .unwrap_or_default();
        cores.push(siblings.iter().chain([cpu]).filter(|&thread| unseen.remove(thread)).collect());
    }
    cores
}

fn nodes(root: &Path, cpus: &CpuSet) -> Vec<NumaNode> {
    let folder = root.join(NODE_FOLDER);
    let memory = [sysfs::list(folder.join("has_memory")), status_list(root, "Mems_allowed_list:")];
    let node = |(id, folder): (usize, std::path::PathBuf)| NumaNode {
        id,
        cpus: sysfs::list_or_mask(&folder, "cpulist", "cpumap").unwrap_or_default().within(cpus),
        memory_allowed: memory.iter().flatten().all(|nodes| nodes.contains(id)),
    };
    sysfs::numbered(&folder, "node").into_iter().map(node).collect()
}

fn status_list(root: &Path, label: &str) -> Option<CpuSet> {
    sysfs::field(&sysfs::text(root.join("proc/self/status"))?, label)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::testing::{cpus, tree};

    #[test]
    fn offline_cpus_leave_their_cores_and_nodes() {
        let root = tree(&[
            ("sys/devices/system/cpu/cpu0/topology/thread_siblings", "00000005"),
            ("sys/devices/system/cpu/cpu1/topology/thread_siblings_list", "1,3"),
            ("sys/devices/system/cpu/cpu2/online", "1"),
            ("sys/devices/system/cpu/cpu3/online", "0"),
            ("sys/devices/system/cpu/cpufreq/boost", "1"),
            ("sys/devices/system/node/node10/cpulist", "1,3"),
            ("sys/devices/system/node/node2/cpumap", "5"),
            ("sys/devices/system/node/node250/cpulist", "\n"),
            ("proc/self/status", "Cpus_allowed_list:\t1-3\nMems_allowed_list:\t2\n"),
        ]);
        let machine = Machine::from_snapshot(root.path()).unwrap();
        assert_eq!((&machine.cpus, &machine.allowed), (&cpus("0-2"), &cpus("1-2")));
        assert_eq!(machine.cores, [cpus("0,2"), cpus("1")]);
        let nodes =
            machine.nodes.iter().map(|node| (node.id, node.cpus.len(), node.memory_allowed));
        assert_eq!(nodes.collect::<Vec<_>>(), [(2, 2, true), (10, 1, false), (250, 0, false)]);
    }

    #[test]
    fn a_folder_that_is_no_snapshot_is_refused() {
        let root = tree(&[("notes.txt", "")]);
        assert!(Machine::from_snapshot(root.path()).unwrap_err().contains(CPU_FOLDER));
    }

    #[test]
    fn this_machines_cores_hold_each_cpu_once() {
        let machine = Machine::here();
        assert!(!machine.allowed.is_empty() && machine.allowed.is_subset(&machine.cpus));
        assert_eq!(machine.cores.iter().collect::<CpuSet>(), machine.cpus);
        assert_eq!(machine.cores.iter().map(CpuSet::len).sum::<usize>(), machine.cpus.len());
    }
}
