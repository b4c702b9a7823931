//! The coordinator dies, is cut off, or finishes first.

use nix::sys::signal::Signal::SIGKILL;

use crate::job::{
    Job, all_fail, all_succeed, assert_has, say, shared_error, train, wait_for_release, working,
};
use crate::support::Hosts;

#[test]
fn coordination_passes_from_rank_to_rank() {
    let job = Job::of(train).patient().elastic(2);
    let mut ranks = job.start_ranks(4);
    for members in ["[1, 2, 3]", "[2, 3]"] {
        drop(ranks.remove(0));
        for rank in ranks.iter() {
            rank.await_stdout(&format!("works in {members}"));
        }
    }
    job.release();
    all_succeed(ranks);
}

#[test]
fn a_majority_goes_on_without_the_first_launcher() {
    let job = Job::of(train).patient().elastic(2);
    let mut launchers = working((0..3).map(|host| job.one_of(3, host, "-n 6")));
    drop(launchers.remove(0));
    launchers[1].await_stdout("works in [2, 3, 4, 5]");
    job.release();
    assert_eq!(all_succeed(launchers).matches("finished").count(), 4);
}

#[test]
fn a_minority_stops_and_says_why() {
    let job = Job::of(train).watchful().elastic(1);
    let mut ranks = job.start_ranks(3);
    for rank in &ranks[..2] {
        rank.signal(SIGKILL);
    }
    let stdout = all_fail(ranks.pop());
    assert_has(&shared_error(&stdout, &[2]), &["Lost", "without a majority"]);
    assert!(!stdout.contains("works in [2]"), "{stdout}");
}

#[test]
fn rank_0_may_finish_while_the_others_work_on() {
    let job = Job::of(|node| {
        let rest = node.world().split(node.rank().min(1))?;
        if node.rank() > 0 {
            wait_for_release();
            say(format!("sums to {}", rest.sum(&[node.rank() as f64])?));
        }
        node.finish()
    });
    let mut ranks: Vec<_> = (0..3).map(|rank| job.rank(rank, 3).spawn()).collect();
    let launchers: Vec<_> = {
        let rendezvous = format!("--rendezvous 127.0.0.1:{}", crate::support::free_port());
        let launcher = |host| job.launcher(&format!("--nnodes 3 --node-rank {host} {rendezvous}"));
        (0..3).map(|host| launcher(host).spawn()).collect()
    };
    ranks.remove(0).wait().succeeds();
    launchers[0].await_stdout("rank 0 finished");
    // Long enough for a closed lifeline to be noticed.
    std::thread::sleep(std::time::Duration::from_secs(1));
    job.release();
    assert_eq!(all_succeed(ranks.into_iter().chain(launchers)).matches("sums to 3").count(), 4);
}

#[test]
fn a_mismatch_is_still_diagnosed_after_rank_0_has_finished() {
    let job = Job::of(|node| {
        let rest = node.world().split(node.rank().min(1))?;
        if node.rank() > 0 {
            wait_for_release();
            rest.all_reduce(&mut vec![0u8; node.rank()], noderun::Op::Max)?;
        }
        node.finish()
    });
    let mut ranks: Vec<_> = (0..3).map(|rank| job.rank(rank, 3).spawn()).collect();
    ranks.remove(0).wait().succeeds();
    job.release();
    assert_has(&shared_error(&all_fail(ranks), &[1, 2]), &["rank 1 passed 1", "rank 2 passed 2"]);
}

#[test]
#[ignore = "needs root, for test hosts"]
fn a_coordinator_that_is_cut_off_stops_and_the_rest_go_on() {
    let job = Job::of(train).watchful().elastic(1);
    let hosts = Hosts::up(3);
    let mut launchers = job.start_on(&hosts, "-n 3");
    hosts.cut(0);
    launchers[2].await_stdout("works in [1, 2]");
    let alone = launchers.remove(0).wait().fails().stderr_has("without a majority");
    assert!(!alone.leaves_nothing().stdout.contains("works in [0]"));
    job.release();
    all_succeed(launchers);
}

#[test]
#[ignore = "needs root, for test hosts"]
fn of_two_halves_the_one_with_the_lowest_host_goes_on() {
    let job = Job::of(train).watchful().elastic(1);
    let hosts = Hosts::up(2);
    let mut launchers = job.start_on(&hosts, "-n 4");
    hosts.cut(0);
    launchers[0].await_stdout("works in [0, 1]");
    launchers.remove(1).wait().fails().stderr_has("without a majority");
    job.release();
    all_succeed(launchers);
}
