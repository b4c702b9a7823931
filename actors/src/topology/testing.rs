//! Made-up machines and inputs for this module's tests.

use std::fs;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use serde_json::Value;
use tempfile::TempDir;

use super::{CpuSet, Machine, NumaNode};
use crate::environment::Variables;

pub fn cpus(list: &str) -> CpuSet {
    list.parse().unwrap()
}

/// A scratch folder with these files.
pub fn tree(files: &[(&str, &str)]) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = root.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    root
}

/// A machine with these cores on each of its nodes.
pub fn machine(nodes: &[Vec<CpuSet>]) -> Machine {
    let mut cores = nodes.concat();
    cores.sort();
    let cpus: CpuSet = cores.iter().collect();
    let node = |(id, cores): (usize, &Vec<CpuSet>)| NumaNode {
        id,
        cpus: cores.iter().collect(),
        memory_allowed: true,
    };
    let nodes = nodes.iter().enumerate().map(node).collect();
    Machine { allowed: cpus.clone(), cpus, quota: None, nodes, cores }
}

/// A machine of equal nodes, numbered as x86 does: all first threads, then all second ones.
pub fn regular(nodes: usize, cores: usize, threads: usize) -> Machine {
    let core = |core: usize| (0..threads).map(|thread| core + thread * nodes * cores).collect();
    let node = |node: usize| (node * cores..(node + 1) * cores).map(core).collect();
    machine(&(0..nodes).map(node).collect::<Vec<_>>())
}

/// A file of `tests/vectors`.
pub fn vectors(name: &str) -> Value {
    let path = format!("{}/tests/vectors/{name}.json", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// The variables that a case of the vectors sets.
pub fn variables_of(case: &Value) -> Variables {
    let set = case["env"].as_object().unwrap().iter();
    set.map(|(name, value)| (name.as_str(), value.as_str().unwrap())).collect()
}

/// Seeded copies of `sample`, each with a few characters added, dropped or changed.
pub fn mutations(sample: &str) -> impl Iterator<Item = String> {
    let sample: Vec<char> = sample.chars().collect();
    let odd: Vec<char> = "\t\n\r\0\u{1b}é€ -,:|/[099".chars().chain(sample.clone()).collect();
    let mut random = ChaCha8Rng::seed_from_u64(4);
    let mut below = move |bound: usize| random.next_u32() as usize % bound;
    (0..2000).map(move |_| {
        let mut text = sample.clone();
        for _ in 0..=below(5) {
            let start = below(text.len() + 1);
            let end = text.len().min(start + below(4));
            let added: Vec<char> = (0..below(3)).map(|_| odd[below(odd.len())]).collect();
            text.splice(start..end, added);
        }
        text.into_iter().collect()
    })
}
