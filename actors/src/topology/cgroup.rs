//! The CPUs of this process's cpuset, under cgroup v1 or v2.

use std::path::Path;

use super::{CpuSet, sysfs};

/// The cpuset of the process whose `proc/self` lies under `root`.
pub fn cpus(root: &Path) -> Option<CpuSet> {
    let mounts = sysfs::text(root.join("proc/mounts"))?;
    let (mount_point, files) = hierarchy(&mounts)?;
    let group = sysfs::text(root.join("proc/self/cpuset"))
        .or_else(|| group_of(&sysfs::text(root.join("proc/self/cgroup"))?))?;
    let top = root.join(mount_point.trim_start_matches('/'));
    // A group without the controller has its parent's CPUs. A container may see its own group
    // mounted as the top, and so none of the path.
    Path::new(group.trim_start_matches('/'))
        .ancestors()
        .find_map(|group| files.iter().find_map(|file| sysfs::list(top.join(group).join(file))))
}

/// Where the cpuset controller is mounted, and what its file is called there. A host with both
/// versions has it in v1.
fn hierarchy(mounts: &str) -> Option<(&str, &'static [&'static str])> {
    let mut unified = None;
    for line in mounts.lines() {
        match line.split(' ').collect::<Vec<_>>()[..] {
            [_, point, "cgroup" | "cpuset", options, ..] if names_cpuset(options) => {
                return Some((point, &["cpuset.effective_cpus", "cpuset.cpus", "cpus"]));
            }
            [_, point, "cgroup2", ..] => unified = unified.or(Some(point)),
            _ => {}
        }
    }
    Some((unified?, &["cpuset.cpus.effective"]))
}

/// The group's path, from the lines `id:controllers:path` of `/proc/self/cgroup`.
fn group_of(memberships: &str) -> Option<String> {
    let groups = memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let v1 = groups.clone().find(|(controllers, _)| names_cpuset(controllers));
    let group = v1.or_else(|| groups.clone().find(|(controllers, _)| controllers.is_empty()));
    Some(group?.1.to_owned())
}

fn names_cpuset(list: &str) -> bool {
    list.split(',').any(|name| name == "cpuset")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::testing::{self, mutations, tree};

    const BOTH_VERSIONS: &str = "none /cg/unified cgroup2 rw 0 0\n\
        cgroup /cg/cpu cgroup rw,cpu 0 0\n\
        cgroup /cg/set cgroup rw,cpuset 0 0\n";

    #[test]
    fn version_1_wins_where_both_are_mounted() {
        let root = tree(&[
            ("proc/mounts", BOTH_VERSIONS),
            ("proc/self/cgroup", "0::/other\n4:cpu:/other\n3:cpuset:/job\n"),
            ("cg/unified/cpuset.cpus.effective", "0-63"),
            ("cg/set/cpuset.cpus", "0-63"),
            ("cg/set/job/cpuset.cpus", "2-5,9\n\0"),
        ]);
        assert_eq!(cpus(root.path()), Some(testing::cpus("2-5,9")));
    }

    #[test]
    fn a_version_2_group_without_the_controller_has_its_parents_cpus() {
        let root = tree(&[
            ("proc/mounts", "none /cg cgroup2 rw 0 0"),
            ("proc/self/cgroup", "0::/job/step/task"),
            ("cg/cpuset.cpus.effective", "0-63"),
            ("cg/job/cpuset.cpus.effective", "8-11"),
        ]);
        assert_eq!(cpus(root.path()), Some(testing::cpus("8-11")));
    }

    #[test]
    fn damaged_tables_never_panic() {
        for text in mutations(&format!("{BOTH_VERSIONS}3:cpuset:/job\n")) {
            assert!(hierarchy(&text).is_none_or(|(point, _)| text.contains(point)));
            assert!(group_of(&text).is_none_or(|group| text.contains(&group)));
        }
    }
}
