//! `--bind`, read back from running ranks.

use nix::errno::Errno::EPERM;
use nix::libc;
use noderun_actors::topology::{CpuSet, own_cpus};

use crate::fakes::{Driver, TwoSockets};
use crate::support::{Cmd, Outcome, forbidding, noderun};
use crate::two_cpus;

/// What the kernel and the environment tell a rank: its CPUs, memory policy and thread counts.
const REPORT: &str = "cpus=$(sed -n 's/^Cpus_allowed_list:.//p' /proc/self/status); \
    memory=$(head -n 1 /proc/self/numa_maps | cut -d ' ' -f 2); \
    echo $RANK $cpus ${memory:-default} $OMP_NUM_THREADS $RAYON_NUM_THREADS";

fn reporting(options: &str) -> Cmd {
    noderun(options).args(["--", "sh", "-c", REPORT])
}

/// Word `column` of each rank's report, in rank order.
fn reported(outcome: &Outcome, column: usize) -> Vec<String> {
    let word = |line: &&str| line.split(' ').nth(column).unwrap().to_owned();
    outcome.sorted_lines().iter().map(word).collect()
}

fn masks(outcome: &Outcome) -> Vec<CpuSet> {
    reported(outcome, 1).iter().map(|list| list.parse().unwrap()).collect()
}

fn only(cpu: usize) -> CpuSet {
    CpuSet::from_iter([cpu])
}

/// The warnings, but for the one about a host's small socket buffers.
fn warnings(outcome: &Outcome) -> Vec<&str> {
    let lines = outcome.stderr.lines();
    lines.filter(|line| line.contains("warning") && !line.contains("rmem_max")).collect()
}

#[test]
fn ranks_run_on_their_lists_and_the_placement_is_printed() {
    let Some([first, second]) = two_cpus() else { return };
    let lists = format!("{second}:{first}");
    for job in [
        reporting(&format!("-n 2 --bind {lists}")),
        reporting("-n 2").env("BYTEPS_VISIBLE_CPU_CORES", &lists),
    ] {
        let outcome = job.run().succeeds().stderr_has(&format!("rank 0 to CPU {second}"));
        assert_eq!(masks(&outcome), [only(second), only(first)]);
        assert_eq!([reported(&outcome, 3), reported(&outcome, 4)], [["1", "1"], ["1", "1"]]);
    }
}

#[test]
fn none_leaves_the_mask_and_the_users_thread_count_alone() {
    let outcome = reporting("-n 2 --bind none").env("OMP_NUM_THREADS", "77").run().succeeds();
    assert_eq!(masks(&outcome), [own_cpus().unwrap(), own_cpus().unwrap()]);
    assert_eq!(reported(&outcome, 3), ["77", "77"]);
    assert!(warnings(&outcome).is_empty());
}

#[test]
fn more_ranks_than_cpus_stay_in_the_mask_with_one_warning() {
    let Some([_, second]) = two_cpus() else { return };
    let outcome = reporting("-n 3").under(["taskset", "-c", &second.to_string()]).run().succeeds();
    assert_eq!(masks(&outcome), vec![only(second); 3]);
    assert!(matches!(warnings(&outcome)[..], [one] if one.contains("3 ranks share CPU")));
}

#[test]
fn cpu_means_one_rank_per_allowed_cpu() {
    let Some([_, second]) = two_cpus() else { return };
    let job = reporting("--nproc-per-node cpu").under(["taskset", "-c", &second.to_string()]);
    assert_eq!(masks(&job.run().succeeds()), [only(second)]);
}

#[test]
fn an_impossible_request_starts_no_rank() {
    let Some([first, second]) = two_cpus() else { return };
    for (bind, cause) in [
        (
            format!("{second}:{first}"),
            format!("local rank 1 CPU {first}, which this job may not use"),
        ),
        (format!("{second}"), "lists for 1 of this host's 2 ranks".to_owned()),
        ("core".to_owned(), "needs 2 cores".to_owned()),
        ("3-1:0".to_owned(), "descends".to_owned()),
        ("socket".to_owned(), "auto, none, core, numa".to_owned()),
    ] {
        let job = reporting(&format!("-n 2 --bind {bind}"));
        let outcome = job.under(["taskset", "-c", &second.to_string()]).run();
        assert_eq!(outcome.exits(2).stderr_has(&cause).stdout, "");
    }
}

#[test]
fn where_affinity_is_forbidden_auto_warns_and_lists_fail() {
    let Some([first, second]) = two_cpus() else { return };
    forbidding(libc::SYS_sched_setaffinity, EPERM, || {
        let lists = format!("{first}:{second}");
        let auto = reporting("-n 2").env("BYTEPS_VISIBLE_CPU_CORES", &lists).run().succeeds();
        assert_eq!(masks(&auto), [own_cpus().unwrap(), own_cpus().unwrap()]);
        assert!(
            matches!(warnings(&auto)[..], [one] if one.contains("forbids setting CPU affinity"))
        );
        reporting(&format!("-n 2 --bind {lists}")).run().exits(2).stderr_has("forbids");
    });
}

#[test]
#[ignore = "needs root"]
fn on_two_sockets_each_rank_gets_one_and_prefers_its_memory() {
    let Some(cpus) = two_cpus() else { return };
    let machine = TwoSockets::new(cpus);
    for bind in ["auto", "core", "numa"] {
        let outcome = machine.host(reporting(&format!("-n 2 --bind {bind}"))).run().succeeds();
        assert_eq!(masks(&outcome), cpus.map(only));
        // The kernel may have no node 1.
        assert_eq!(reported(&outcome, 2)[0], "prefer:0");
        assert!(warnings(&outcome).is_empty(), "{}", outcome.stderr);
    }
    let confined =
        forbidding(libc::SYS_set_mempolicy, EPERM, || machine.host(reporting("-n 2")).run());
    let confined = confined.succeeds();
    assert_eq!(masks(&confined), cpus.map(only));
    assert_eq!(reported(&confined, 2), ["default", "default"]);
    assert!(matches!(warnings(&confined)[..], [one] if one.contains("forbids binding memory")));
}

#[test]
#[ignore = "needs root"]
fn small_jobs_keep_off_each_others_cores_until_they_end() {
    let Some(cpus) = two_cpus() else { return };
    let machine = TwoSockets::new(cpus);
    let start = |cpu: usize| {
        let script = format!("{REPORT}; exec sleep 600");
        let job = machine.host(noderun("-n 1 -- sh -c").arg(script)).spawn();
        job.await_stdout("\n");
        assert!(job.stdout().starts_with(&format!("0 {cpu} ")), "{}", job.stdout());
        job
    };
    let [first, _second] = cpus.map(start);
    let third = machine.host(reporting("-n 1")).run().succeeds().stderr_has("another noderun job");
    assert_eq!(masks(&third), [CpuSet::from_iter(cpus)]);
    first.signal(nix::sys::signal::Signal::SIGTERM);
    first.wait().leaves_nothing();
    start(cpus[0]);
}

#[test]
#[ignore = "needs root"]
fn ranks_start_beside_their_gpus() {
    let Some([first, second]) = two_cpus() else { return };
    let machine = TwoSockets::new([first, second]);
    let job = || machine.host(reporting("--nproc-per-node gpu"));
    let driver = Driver::build();
    assert_eq!(
        masks(&driver.load(job(), [second, first]).run().succeeds()),
        [second, first].map(only)
    );

    let matrix =
        r"\tGPU0\tGPU1\tCPU Affinity\tNUMA Affinity\nGPU0\tX\tSYS\t\t0\nGPU1\tSYS\tX\t\t1\n";
    machine.install("nvidia-smi", &format!("printf '{matrix}'"));
    assert_eq!(masks(&job().env("CUDA_VISIBLE_DEVICES", "1").run().succeeds()), [only(second)]);

    machine.install("nvidia-smi", "sleep 600");
    let hung = machine.host(reporting("-n 2")).run().succeeds().leaves_nothing();
    assert_eq!(masks(&hung), [first, second].map(only));
    assert!(
        matches!(warnings(&hung)[..], [one] if one.contains("nvidia-smi did not answer in 3 s"))
    );
}
