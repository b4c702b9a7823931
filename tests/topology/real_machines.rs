//! Other people's machines, against what hwloc and the vendors' tools say of them.

use std::path::{Path, PathBuf};

use noderun_actors::topology::CpuSet;
use serde_json::{Value, json};

use crate::support::{Cmd, noderun, outside_file};
use crate::{column, cpus_of};

/// Each sample in `folder`, without its extension, and what is expected of it.
fn samples(folder: &str) -> Vec<(PathBuf, Value)> {
    let sample = |path: PathBuf| {
        let stem = path.to_str()?.strip_suffix(".expected.json")?.into();
        Some((stem, serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap()))
    };
    let files = std::fs::read_dir(outside_file(folder)).unwrap().map(|file| file.unwrap().path());
    let samples: Vec<_> = files.filter_map(sample).collect();
    assert!(!samples.is_empty(), "no samples in {folder}");
    samples
}

fn describe(options: &str, path: &Path) -> Value {
    noderun(&format!("topology --json {options}")).arg(path).run().succeeds().json().remove(0)
}

#[test]
#[ignore = "needs the snapshots in NODERUN_TEST_FILES"]
fn every_snapshot_is_read_as_hwloc_reads_it_and_gets_a_sound_plan() {
    for (stem, expected) in samples("machines") {
        let (folder, name) = (tempfile::tempdir().unwrap(), stem.display());
        let unpack =
            Cmd::new("tar").args(["--strip-components=1", "-xzf", &format!("{name}.tar.gz")]);
        unpack.dir(folder.path()).run().succeeds();
        let row = describe("-n 6 --sysroot", folder.path());
        for field in ["cpus", "numa_nodes", "cores"] {
            assert_eq!(row[field], expected[field], "{field} of {name}");
        }
        let allowed = expected.get("allowed_cpus").unwrap_or(&expected["cpus"]);
        assert_eq!(&row["allowed_cpus"], allowed, "{name}");
        for field in ["pci", "numa_node"] {
            assert_eq!(column(&row["gpus"], field), column(&expected["gpus"], field), "{name}");
        }

        let (nodes, allowed) = (expected["numa_nodes"].as_array().unwrap(), cpus_of(allowed));
        let mut taken = CpuSet::default();
        for (local_rank, rank) in row["ranks"].as_array().unwrap().iter().enumerate() {
            let cpus = cpus_of(&rank["cpus"]);
            if nodes.is_empty() {
                assert_eq!(cpus, allowed, "{name}");
                continue;
            }
            assert!(
                !cpus.is_empty() && cpus.is_subset(&allowed) && !cpus.overlaps(&taken),
                "{name}"
            );
            let node = nodes.iter().find(|node| cpus.is_subset(&cpus_of(&node["cpus"]))).unwrap();
            let beside_gpu = &expected["gpus"][local_rank]["numa_node"];
            assert!(beside_gpu.is_null() || *beside_gpu == node["id"], "{name}");
            taken = [&taken, &cpus].into_iter().collect();
        }
    }
}

#[test]
#[ignore = "needs the tool outputs in NODERUN_TEST_FILES"]
fn every_tool_output_gives_its_devices() {
    for (stem, expected) in samples("machines/smi") {
        let gpus = &describe("--smi", &stem.with_extension("txt"))["gpus"];
        let (devices, name) = (&expected["devices"], stem.display());
        for field in ["index", "numa_node"] {
            assert_eq!(column(gpus, field), column(devices, field), "{field} of {name}");
        }
        let as_array =
            |device: &Value| device["cpus"].as_str().map(|list| list.parse::<CpuSet>().unwrap());
        let cpus: Vec<_> = devices.as_array().unwrap().iter().map(as_array).collect();
        assert_eq!(column(gpus, "cpus"), json!(cpus), "{name}");
    }
}
