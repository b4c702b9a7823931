//! A rank dies, or its link is cut, in the middle of a call.

use nix::sys::signal::Signal::SIGKILL;
use noderun::{Error, Node};

use crate::job::{Job, all_fail, all_succeed, assert_has, shared_error, train, working};
use crate::support::{Hosts, signal};

#[path = "../../examples/elastic.rs"]
mod example;

#[test]
fn survivors_of_a_kill_get_one_error_and_the_job_its_status() {
    let job = Job::of(train).patient();
    for transport in ["auto", "quic"] {
        let launcher = job.launcher(&format!("-n 4 --transport {transport}")).spawn();
        launcher.await_stdout("works in");
        signal(launcher.rank_pid(2), SIGKILL);
        let outcome = launcher.wait().exits(137).leaves_nothing().stderr_has("failed: rank 2 on");
        assert_has(&shared_error(&outcome.stdout, &[0, 1, 3]), &["Lost: rank 2 on", "SIGKILL"]);
    }
}

#[test]
fn a_kill_is_noticed_with_no_launcher_and_no_timeout() {
    let job = Job::of(train).patient();
    for (victim, survivors) in [(2, [0, 1, 3]), (0, [1, 2, 3])] {
        let mut ranks = job.start_ranks(4);
        ranks.remove(victim).signal(SIGKILL);
        let error = shared_error(&all_fail(ranks), &survivors);
        assert_has(&error, &[&format!("Lost: rank {victim} on"), "was killed or crashed"]);
    }
}

#[test]
fn an_elastic_job_loses_rank_after_rank_down_to_its_minimum() {
    let job = Job::of(train).patient().elastic(2);
    let launcher = job.launcher("-n 4").spawn();
    for (members, victim) in [("[0, 1, 2, 3]", 0), ("[1, 2, 3]", 2), ("[1, 3]", 1)] {
        launcher.await_stdout(&format!("rank 3 works in {members}"));
        signal(launcher.rank_pid(victim), SIGKILL);
    }
    let outcome = launcher.wait().exits(137).leaves_nothing().stderr_has("only 1 of the 2 ranks");
    assert!(!outcome.stdout.contains("works in [3]"), "{outcome}");
}

#[test]
fn a_killed_rank_is_started_again_and_rejoins() {
    let job = Job::of(train).patient().elastic(2);
    let launcher = job.launcher("-n 3 --max-restarts 1").spawn();
    launcher.await_stdout("rank 1 works in [0, 1, 2]");
    signal(launcher.rank_pid(1), SIGKILL);
    let starts = || launcher.stdout().matches("rank 1 works in [0, 1, 2]").count();
    launcher.until("rank 1 again", || (starts() == 2).then_some(()));
    job.release();
    let outcome = launcher.wait().succeeds().leaves_nothing().stderr_has("starting it again");
    assert_eq!(outcome.stdout.matches("finished").count(), 3, "{outcome}");
}

#[test]
fn a_thread_that_panics_is_lost_and_the_others_regroup() {
    // A rank that asked for its world only after the loss would get that of the survivors.
    let all_have_their_world = std::sync::Barrier::new(4);
    let run = |node: Node| {
        let world = node.world();
        all_have_their_world.wait();
        if node.rank() == 1 {
            let panic = std::panic::AssertUnwindSafe(move || panic!("{node:?} is asked to"));
            return Ok(std::panic::catch_unwind(panic).is_err());
        }
        let error = world.barrier().unwrap_err();
        assert!(matches!(&error, Error::Regroup { lost, .. } if *lost == [1]), "{error}");
        assert_has(&error.to_string(), &["rank 1 on", "panicked"]);
        Ok(node.regroup()?.sum(&[node.rank() as f64])? == 5.0)
    };
    assert_eq!(Node::builder().min_world_size(2).local(4, run).unwrap(), [true; 4]);
}

#[test]
fn the_example_ends_with_the_same_model_whatever_is_lost() {
    let job = Job::of_main(example::main).elastic(2);
    let model = |stdout: &str| stdout.lines().find(|line| line.contains("slope")).map(String::from);
    let undisturbed = job.launcher("-n 2").spawn();
    let disturbed = job.launcher("-n 4 --max-restarts 1").spawn();
    disturbed.await_stdout("step 50:");
    signal(disturbed.rank_pid(0), SIGKILL);
    let disturbed = disturbed.wait().succeeds().stdout_has("slope 3.000").stderr_has("regroup");
    assert_eq!(model(&disturbed.stdout), model(&undisturbed.wait().succeeds().stdout));
}

#[test]
#[ignore = "needs root, for test hosts"]
fn a_cut_link_ends_a_strict_job_on_both_sides() {
    let job = Job::of(train).watchful();
    let hosts = Hosts::up(3);
    let launchers = job.start_on(&hosts, "-n 3");
    hosts.cut(2);
    let stdout = all_fail(launchers);
    assert_has(&shared_error(&stdout, &[0, 1]), &["Lost", "rank 2 on host2", "no heartbeat"]);
    assert_has(&shared_error(&stdout, &[2]), &["Lost", "on host0", "no heartbeat"]);
}

#[test]
#[ignore = "needs root, for test hosts"]
fn a_kill_on_another_host_is_noticed_with_no_launcher_and_no_timeout() {
    let job = Job::of(train).patient().elastic(2);
    let hosts = Hosts::up(3);
    let mut ranks = working((0..3).map(|rank| job.rank_on(&hosts[rank], rank, 3)));
    ranks.remove(1).signal(SIGKILL);
    ranks[1].await_stdout("works in [0, 2]");
    job.release();
    all_succeed(ranks);
}
