use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::topology::claims::Idle;
use crate::topology::testing::{cpus, machine, regular, variables_of, vectors};
use crate::topology::{Device, Kind};

/// The claims of a host's earlier jobs, and of the one being planned.
#[derive(Default)]
struct Jobs {
    earlier: Vec<CpuSet>,
    current: Vec<CpuSet>,
}

impl CpuClaims for Jobs {
    fn take(&mut self, cpus: &CpuSet) -> bool {
        self.current.push(cpus.clone());
        !self.earlier.contains(cpus)
    }

    fn release(&mut self) {
        self.current.clear();
    }
}

impl Jobs {
    fn start(&mut self, request: &LocalRanks<'_>, bind: &str) -> Allotment {
        let layout = request.layout(&bind.parse().unwrap(), &Variables::default(), self).unwrap();
        self.earlier.append(&mut self.current);
        layout
    }
}

fn request(machine: &Machine, ranks: usize) -> LocalRanks<'_> {
    LocalRanks { machine, ranks, devices: &[], unseen_neighbours: false }
}

fn gpus_near(cpus: impl IntoIterator<Item = CpuSet>) -> Vec<Assigned> {
    let gpu = |(index, cpus): (usize, CpuSet)| Assigned {
        kind: Kind::Gpu,
        id: index.to_string(),
        device: Some(Device { index, cpus: Some(cpus), ..Device::default() }),
    };
    cpus.into_iter().enumerate().map(gpu).collect()
}

fn lay_out(request: &LocalRanks<'_>, bind: &str) -> Result<Allotment, String> {
    request.layout(&bind.parse()?, &Variables::default(), &mut Idle)
}

fn lists(layout: &Allotment) -> String {
    Bind::Lists(layout.cpus.clone()).to_string()
}

fn auto(machine: &Machine, ranks: usize) -> String {
    lists(&lay_out(&request(machine, ranks), "auto").unwrap())
}

#[test]
fn allocation_vectors_give_their_cpus() {
    let vectors = vectors("cpu_allocation");
    for case in vectors["cases"].as_array().unwrap() {
        let nodes = vectors["machines"][case["machine"].as_str().unwrap()]["nodes"].as_array();
        let cores =
            |node: &serde_json::Value| serde_json::from_value(node["cores"].clone()).unwrap();
        let mut machine = machine(&nodes.unwrap().iter().map(cores).collect::<Vec<_>>());
        if machine.nodes.is_empty() {
            machine = Machine { nodes: Vec::new(), ..regular(1, 8, 1) };
        }
        let request = request(&machine, case["local_size"].as_u64().unwrap() as usize);
        let variables = variables_of(case);
        // A case that sets no variable must hold under both rules.
        let by_byteps = byteps::layout(&request, &variables);
        for layout in [by_byteps, request.layout(&Bind::Auto, &variables, &mut Idle)] {
            let layout = layout.unwrap();
            if case["expected"].is_null() {
                assert!(
                    layout.cpus.iter().all(|cpus| *cpus == machine.allowed),
                    "{}",
                    case["name"]
                );
                assert!(layout.warning.is_some(), "{}", case["name"]);
            } else {
                assert_eq!(serde_json::json!(layout.cpus), case["expected"], "{}", case["name"]);
            }
        }
    }
}

#[test]
fn byteps_variables_switch_pinning_off_or_list_it_and_are_checked() {
    let machine = regular(1, 4, 1);
    let with = |name: &str, value: &str, bind: Bind| {
        let variables = Variables::from_iter([(name, value)]);
        request(&machine, 2).layout(&bind, &variables, &mut Idle).map(|layout| lists(&layout))
    };
    assert_eq!(with("BYTEPS_NUMA_ON", "0", Bind::Auto).unwrap(), "0-3:0-3");
    assert_eq!(with("BYTEPS_VISIBLE_CPU_CORES", "3:0-1", Bind::Auto).unwrap(), "3:0-1");
    assert_eq!(with("BYTEPS_VISIBLE_CPU_CORES", "3:0-1", Bind::Core).unwrap(), "0:1");
    assert_eq!(with("BYTEPS_VISIBLE_CPU_CORES", " ", Bind::Auto).unwrap(), "0-1:2-3");
    for (name, value) in [
        ("BYTEPS_VISIBLE_CPU_CORES", "0"),
        ("BYTEPS_VISIBLE_CPU_CORES", "3-1:0"),
        ("BYTEPS_NUMA_DEFAULT_QUOTA", "0"),
        ("BYTEPS_NUMA_ROOT_QUOTA", "many"),
        ("BYTEPS_CPU_BLACKLIST", "0;1"),
    ] {
        assert!(with(name, value, Bind::Auto).unwrap_err().contains(name), "{name}={value}");
    }
}

#[test]
fn shares_are_as_even_as_nodes_allow() {
    assert_eq!(auto(&regular(2, 6, 1), 3), "0-2:3-5:6-11");
    assert_eq!(auto(&regular(4, 4, 1), 5), "0-1:2-3:4-7:8-11:12-15");
    assert_eq!(auto(&regular(1, 2, 2), 4), "0:2:1:3", "threads, once cores run out");
    let sparse = Machine { allowed: cpus("1,3,4,6"), ..regular(2, 4, 1) };
    assert_eq!(auto(&sparse, 3), "1:3:4,6");
}

#[test]
fn every_rank_gets_its_part_of_a_hybrid_processors_fast_cores() {
    let hybrid = machine(&[["0-1", "2-3", "4", "5", "6", "7"].map(cpus).to_vec()]);
    assert_eq!(auto(&hybrid, 2), "0-1,4-5:2-3,6-7");
}

#[test]
fn ranks_go_beside_their_devices_while_there_is_room() {
    let mut machine = regular(2, 4, 1);
    let devices = &gpus_near(["4-7", "0-3", "4-7"].map(cpus));
    let place = |machine: &Machine, ranks, bind| {
        let layout = lay_out(&LocalRanks { devices, ..request(machine, ranks) }, bind).unwrap();
        (lists(&layout), layout.warning.is_some())
    };
    assert_eq!(place(&machine, 3, "auto"), ("4-5:0-3:6-7".to_owned(), false));
    assert_eq!(place(&machine, 4, "auto"), ("4-5:0-1:6-7:2-3".to_owned(), false));
    assert_eq!(place(&machine, 3, "core"), ("4:0:5".to_owned(), false));
    assert_eq!(place(&machine, 3, "numa"), ("4-7:0-3:4-7".to_owned(), false));
    machine.allowed = cpus("0-4");
    assert_eq!(place(&machine, 3, "auto"), ("0-1:2:3".to_owned(), true));
    machine.allowed = cpus("0-3");
    assert_eq!(place(&machine, 2, "auto"), ("0-1:2-3".to_owned(), true));
}

#[test]
fn small_jobs_take_different_nodes_until_none_is_left() {
    let (machine, mut jobs) = (regular(4, 2, 1), Jobs::default());
    assert_eq!(lists(&jobs.start(&request(&machine, 1), "auto")), "0-1");
    assert_eq!(lists(&jobs.start(&request(&machine, 2), "auto")), "2-3:4-5");
    let crowded = jobs.start(&request(&machine, 2), "auto");
    assert_eq!(lists(&crowded), "0-7:0-7");
    assert!(crowded.warning.unwrap().contains("another noderun job"));
    assert_eq!(lists(&jobs.start(&request(&machine, 1), "numa")), "6-7");

    let devices = &gpus_near(["2-3", "2-3"].map(cpus));
    assert_eq!(
        lists(&jobs.start(&LocalRanks { devices, ..request(&machine, 2) }, "auto")),
        "2-3:2-3"
    );
}

#[test]
fn jobs_bound_to_cores_take_different_ones() {
    let (machine, mut jobs) = (regular(1, 3, 2), Jobs::default());
    assert_eq!(lists(&jobs.start(&request(&machine, 2), "core")), "0,3:1,4");
    let second = jobs.start(&request(&machine, 2), "core");
    assert_eq!((lists(&second).as_str(), second.warning.is_some()), ("2,5:0,3", true));
}

#[test]
fn a_small_job_that_cannot_see_its_neighbours_stays_loose() {
    let machine = regular(2, 2, 1);
    let blind = |ranks| LocalRanks { unseen_neighbours: true, ..request(&machine, ranks) };
    assert_eq!(lists(&lay_out(&blind(1), "auto").unwrap()), "0-3");
    assert_eq!(lists(&lay_out(&blind(2), "auto").unwrap()), "0-1:2-3");
}

#[test]
fn impossible_requests_are_errors() {
    let machine = Machine { allowed: cpus("0,2"), nodes: Vec::new(), ..regular(1, 2, 2) };
    let error = |bind| lay_out(&request(&machine, 2), bind).unwrap_err();
    assert!(error("core").contains("needs 2 cores"));
    assert!(error("numa").contains("no NUMA nodes"));
    assert!(error("0").contains("1 of this host's 2 ranks"));
    assert!(error("0:1-2").contains("local rank 1 CPU 1,"));
}

#[test]
fn thread_counts_are_shares_of_cores_and_cpus_within_the_quota() {
    let counts = |machine: &Machine, ranks, bind| {
        let request = request(machine, ranks);
        let place = request.placements(lay_out(&request, bind).unwrap().cpus).remove(0);
        (place.core_share, place.cpu_share, place.memory_node)
    };
    let machine = regular(2, 6, 2);
    assert_eq!(counts(&machine, 4, "auto"), (3, 6, Some(0)));
    assert_eq!(counts(&machine, 4, "numa"), (3, 6, Some(0)));
    assert_eq!(counts(&machine, 6, "none"), (2, 4, None));
    assert_eq!(counts(&machine, 99, "auto"), (1, 1, None));
    assert_eq!(counts(&Machine { quota: Some(4), ..machine }, 2, "auto"), (2, 2, Some(0)));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn shares_are_disjoint_allowed_and_within_one_node(
        (nodes, cores, threads) in (1..5usize, 1..6usize, 1..4usize),
        mask: u64,
        fill in 0.0..1.0f64,
        device_nodes in prop::collection::vec(0..4usize, 0..9),
        bind in prop::sample::select(vec!["auto", "core"]),
    ) {
        let mut machine = regular(nodes, cores, threads);
        machine.allowed = CpuSet::from_words(&[mask | 1]).within(&machine.cpus);
        let room = match bind {
            "core" => machine.cores_in(&machine.allowed).len(),
            _ => machine.allowed.len(),
        };
        let ranks = 1 + (fill * room as f64) as usize;
        let near = device_nodes.iter().map(|node| machine.nodes[node % nodes].cpus.clone());
        let devices = &gpus_near(near);
        let layout = lay_out(&LocalRanks { devices, ..request(&machine, ranks) }, bind).unwrap();

        let all: CpuSet = layout.cpus.iter().collect();
        prop_assert!(all.is_subset(&machine.allowed));
        prop_assert_eq!(all.len(), layout.cpus.iter().map(CpuSet::len).sum::<usize>());
        prop_assert!(layout.cpus.iter().all(|cpus| machine.node_of(cpus).is_some()));
        if layout.warning.is_none() && machine.node_of(&machine.allowed).is_none() {
            for (cpus, node) in layout.cpus.iter().zip(&device_nodes) {
                prop_assert!(cpus.is_subset(&machine.nodes[node % nodes].cpus));
            }
        }
    }
}
