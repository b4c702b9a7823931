//! The CPUs nearest the drive that holds a file.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::sys::stat::{major, minor};

use super::{Bind, CpuSet, host_cpus, own_cpus, sysfs};

/// How many layers of RAID, device mapper and multipath are looked through.
const MAX_LAYERS: usize = 6;

/// The job's CPUs that are nearest the drive under `path`.
///
/// There are none for a file system without a block device, or if all are equally near. A rank
/// that the user has bound chooses among its own CPUs only.
pub fn cpus_near_drive(path: &Path) -> Option<CpuSet> {
    let device = path.ancestors().find_map(|path| path.metadata().ok())?.dev();
    let block = format!("/sys/dev/block/{}:{}", major(device), minor(device));
    let bound = std::env::var("NODERUN_BIND").is_ok_and(|bind| bind.parse() != Ok(Bind::Auto));
    let usable = if bound { own_cpus().ok()? } else { host_cpus() };
    let near = near_block_device(Path::new(&block), MAX_LAYERS)?.within(&usable);
    (!near.is_empty() && near != usable).then_some(near)
}

fn near_block_device(link: &Path, layers: usize) -> Option<CpuSet> {
    let mut device = link.canonicalize().ok()?;
    if device.join("partition").exists() {
        device.pop();
    }
    let members = ["slaves", "multipath"].map(|kind| sysfs::entries(device.join(kind))).concat();
    if members.is_empty() {
        // The controller is the nearest PCI device above the drive.
        let local = |folder| sysfs::list_or_mask(folder, "local_cpulist", "local_cpus");
        return device.ancestors().find_map(local);
    }
    let near = members.iter().map(|member| near_block_device(member, layers.checked_sub(1)?));
    Some(near.collect::<Option<Vec<_>>>()?.iter().collect())
}

#[cfg(test)]
mod tests {
    use std::fs::create_dir_all;
    use std::os::unix::fs::symlink;

    use super::*;
    use crate::topology::testing::{cpus, tree};

    #[test]
    fn a_volume_is_near_the_controllers_of_its_members() {
        let root = tree(&[
            ("pci0/local_cpulist", "0-3"),
            ("pci0/nvme/nvme0/nvme0n1/nvme0n1p2/partition", "2"),
            ("pci1/local_cpulist", "4-7"),
            ("pci1/nvme/nvme1/nvme1n1/size", "1"),
            ("virtual/md0/md0p1/partition", "1"),
            ("virtual/loop0/size", "1"),
        ]);
        let path = |name: &str| root.path().join(name);
        let near = |name: &str| near_block_device(&path(name), MAX_LAYERS);
        let add_member = |name: &str, member: &str| {
            create_dir_all(path("virtual/md0/slaves")).unwrap();
            symlink(path(member), path("virtual/md0/slaves").join(name)).unwrap();
        };
        assert_eq!(near("pci1/nvme/nvme1/nvme1n1"), Some(cpus("4-7")));
        assert_eq!(near("virtual/loop0"), None);
        add_member("a", "pci0/nvme/nvme0/nvme0n1/nvme0n1p2");
        assert_eq!(near("virtual/md0/md0p1"), Some(cpus("0-3")));
        add_member("b", "pci1/nvme/nvme1/nvme1n1");
        assert_eq!(near("virtual/md0"), Some(cpus("0-7")));
        add_member("c", "virtual/md0");
        assert_eq!(near("virtual/md0"), None, "a loop of members ends");
    }
}
