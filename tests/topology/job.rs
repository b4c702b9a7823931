//! What `noderun topology` prints.

use serde_json::json;

use crate::fakes::{Driver, snapshot};
use crate::support::{Hosts, noderun};
use crate::{column, cpus_of, two_cpus};

#[test]
fn a_snapshot_is_drawn_with_its_plan() {
    let root = snapshot();
    let drawn =
        noderun("--nproc-per-node gpu topology --sysroot").arg(root.path()).run().succeeds();
    let expected = format!(
        "{}: 8 CPUs, 4 cores, 2 NUMA nodes, 2 GPUs
├─ NUMA node 0: CPUs 0-1,4-5, 2 cores
│  ├─ GPU 1: 0000:b1:00.0
│  └─ rank 1: CPUs 0-1,4-5, memory on node 0, GPU 1, 2 threads
└─ NUMA node 1: CPUs 2-3,6-7, 2 cores
   ├─ GPU 0: 0000:31:00.0
   └─ rank 0: CPUs 2-3,6-7, memory on node 1, GPU 0, 2 threads
",
        root.path().display()
    );
    assert_eq!(drawn.stdout, expected);
}

#[test]
fn a_snapshots_plan_follows_bind_and_the_variables() {
    let root = snapshot();
    let ranks = |options: &str, name: &str, value: &str| {
        let job = noderun(&format!("-n 2 topology --json {options} --sysroot")).arg(root.path());
        let row = job.env(name, value).run().succeeds().json().remove(0);
        json!([column(&row["ranks"], "cpus"), column(&row["ranks"], "gpu")])
    };
    let list = "CUDA_VISIBLE_DEVICES";
    assert_eq!(ranks("", list, "1,1"), json!([[[0, 4], [1, 5]], [1, 1]]));
    assert_eq!(ranks("--bind core", list, "0"), json!([[[2, 6], [0, 4]], [0, null]]));
    assert_eq!(ranks("--bind 7:5-6", list, ""), json!([[[7], [5, 6]], [null, null]]));
    assert_eq!(ranks("", "BYTEPS_CPU_BLACKLIST", "0,7"), json!([[[1, 5], [2, 3, 6]], [0, 1]]));
}

#[test]
fn this_machine_is_described_with_what_its_ranks_really_got() {
    let Some([first, second]) = two_cpus() else { return };
    let job = noderun(&format!("-n 2 --bind {second}:{first} topology --json"));
    let driver = Driver::build();
    let rows =
        driver.load(job, [second, first]).env("OMP_NUM_THREADS", "5").run().succeeds().json();
    let [row] = &rows[..] else { panic!("{rows:?}") };
    assert_eq!(row["version"], 1);
    assert_eq!(cpus_of(&row["allowed_cpus"]), noderun_actors::topology::own_cpus().unwrap());
    assert_eq!(column(&row["ranks"], "cpus"), json!([[second], [first]]));
    assert_eq!(column(&row["ranks"], "threads"), json!([5, 5]));
    assert_eq!(column(&row["gpus"], "cpus"), json!([[second], [first]]));
    assert_eq!(column(&row["gpus"], "name"), json!(["Model 0", "Model 1"]));
    assert_eq!(column(&row["gpus"], "pci"), json!(["fff0:a0:00.0", "fff0:a1:00.0"]));
}

#[test]
#[ignore = "needs root"]
fn gpus_that_the_driver_hides_or_forbids_get_no_rank_though_the_bus_has_them() {
    let (driver, root) = (Driver::build(), snapshot());
    let on_bus = || {
        let mount = r#"mount --bind "$0" /sys/bus && exec "$@""#;
        let job = noderun("--nproc-per-node gpu --bind none printenv LOCAL_RANK");
        job.under([root.path().join("sys/bus")]).under(["unshare", "--mount", "sh", "-c", mount])
    };
    let run = |name, value| driver.load(on_bus(), [0, 0]).env(name, value).run();
    assert_eq!(run("FORBIDDEN", "0").succeeds().sorted_lines(), ["0", "1"]);
    assert_eq!(run("FORBIDDEN", "1").succeeds().sorted_lines(), ["0"]);
    run("FORBIDDEN", "2").exits(2).stderr_has("none is visible");
    run("GPU_COUNT", "0").exits(2).stderr_has("none is visible");
}

#[test]
fn bad_files_are_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("notes.txt"), "nvidia-smi: command not found").unwrap();
    for (options, cause) in [
        ("--sysroot absent", "absent: no CPUs found"),
        ("--smi absent", "absent: No such file"),
        ("--smi notes.txt", "notes.txt: no devices found"),
    ] {
        noderun(&format!("topology {options}")).dir(folder.path()).run().exits(2).stderr_has(cause);
    }
}

#[test]
#[ignore = "needs root"]
fn the_first_host_prints_every_host() {
    let hosts = Hosts::up(2);
    let second = hosts.launcher(1, "-n 3 --bind none topology --json").spawn();
    let rows = hosts.launcher(0, "-n 3 --bind none topology --json").run().succeeds().json();
    assert_eq!(second.wait().succeeds().stdout, "");
    let rows = json!(rows);
    assert_eq!(column(&rows, "host"), json!(["host0", "host1"]));
    let ranks = [0, 1].map(|host| column(&rows[host]["ranks"], "rank"));
    assert_eq!(ranks, [json!([0, 1]), json!([2])]);
    assert!(rows[1]["interfaces"].to_string().contains("10.77.0.2"), "{rows}");
}
