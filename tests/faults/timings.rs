//! How soon faults are noticed. It prints the times, and asserts only that each is noticed.

use nix::sys::signal::Signal::{SIGKILL, SIGSTOP};
use noderun::Op;

use crate::job::{Job, now, say, train, working};
use crate::support::{Hosts, Running, signal};

/// Seconds from `start` until `count` ranks have said `text`.
fn seconds_until(members: &[Running], start: f64, text: &str, count: usize) -> f64 {
    let times = || {
        let stdout: String = members.iter().map(Running::stdout).collect();
        let said = stdout.lines().filter(|line| line.contains(text));
        let times: Vec<f64> =
            said.filter_map(|line| line.split(' ').next()?.parse().ok()).collect();
        (times.len() >= count).then(|| times.into_iter().fold(0.0, f64::max))
    };
    crate::support::eventually(text, crate::support::DEADLINE, times) - start
}

#[test]
fn a_mismatch() {
    let job = Job::of(|node| {
        // Before the barrier, in which a slow rank may already get the others' error.
        say("calls");
        node.world().barrier()?;
        match std::env::var("ROOTS").is_ok() {
            // Each waits for another, so no rank ever sees a wrong header.
            true => node.world().broadcast(&mut [0u8], (node.rank() + 1) % 4),
            false => node.world().all_reduce(&mut vec![0u8; 1 + node.rank() / 3], Op::Sum),
        }
    });
    let launcher = job.launcher("-n 4");
    for (case, launcher) in [("lengths", launcher.clone()), ("roots", launcher.env("ROOTS", "1"))] {
        let members = [launcher.spawn()];
        let start = seconds_until(&members, 0.0, " calls", 4);
        println!(
            "{case} differ: reported in {:.3} s",
            seconds_until(&members, start, "Mismatch", 4)
        );
    }
}

#[test]
#[ignore = "needs root, for test hosts"]
fn a_loss() {
    let job = Job::of(train).elastic(2).watchful();
    type Fault = fn(&Hosts, &[Running]);
    let faults: [(&str, bool, Fault); 5] = [
        ("rank 0 killed", true, |_, all| signal(all[0].rank_pid(0), SIGKILL)),
        ("host 0 killed", true, |hosts, _| hosts[0].kill_all()),
        ("rank 2 killed, no launchers", false, |_, all| all[2].signal(SIGKILL)),
        ("rank 2 frozen", true, |_, all| signal(all[2].rank_pid(2), SIGSTOP)),
        ("host 0 cut off", true, |hosts, _| hosts.cut(0)),
    ];
    for (case, has_launchers, fault) in faults {
        let hosts = Hosts::up(4);
        let members = if has_launchers {
            job.start_on(&hosts, "")
        } else {
            working((0..4).map(|rank| job.rank_on(&hosts[rank], rank, 4)))
        };
        std::thread::sleep(std::time::Duration::from_millis(500));
        let start = now();
        fault(&hosts, &members);
        let released = seconds_until(&members, start, "got Regroup", 3);
        let survivors = if case.contains('0') { "in [1, 2, 3]" } else { "in [0, 1, 3]" };
        let working = seconds_until(&members, start, survivors, 3);
        println!("{case}: released in {released:.3} s, working in {working:.3} s");
    }
}
