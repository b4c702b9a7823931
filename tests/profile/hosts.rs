//! Jobs on hosts with private folders and clocks that disagree.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};

use crate::jobs::summary;
use crate::support::{Cmd, Hosts, Outcome, Running, noderun, peer};
use crate::{events, read_json, span, track_groups, trainer};

const OPTIONS: &str = "--profile --run-dir run";
const APART_S: usize = 5;
/// For what no stated error covers: reading two clocks in a row, and PyTorch's conversion of its
/// cycle counter. Both take microseconds, unless the thread loses its CPU.
const SLACK_US: f64 = 50_000.0;

/// Starts a launcher on each host, with both clocks of each [`APART_S`] ahead of the one before.
fn start(hosts: &Hosts, complete: impl Fn(usize, Cmd) -> Cmd) -> Vec<Running> {
    let launcher = |index: usize| {
        let ahead = (index * APART_S).to_string();
        complete(index, hosts.launcher(index, OPTIONS))
            .under([
                "unshare",
                "--time",
                "--fork",
                "--monotonic",
                &ahead,
                "faketime",
                "-m",
                "-f",
                &format!("+{ahead}"),
            ])
            .env("DONT_FAKE_MONOTONIC", "1")
            .spawn()
    };
    (0..hosts.len()).map(launcher).collect()
}

/// Waits for all, and returns the first host's outcome.
fn finish(launchers: Vec<Running>, status: i32) -> Outcome {
    let outcomes: Vec<_> =
        launchers.into_iter().map(|launcher| launcher.wait().exits(status)).collect();
    outcomes.into_iter().next().unwrap()
}

/// The most by which a merged trace says that two ranks' clocks may disagree.
fn stated_error_us(merged: &Value) -> f64 {
    let ranks = merged["otherData"]["ranks"].as_array().unwrap();
    let errors = ranks.iter().map(|rank| rank["clock"]["error_us"].as_f64().unwrap());
    let error_us = 2.0 * errors.fold(0.0, f64::max);
    assert!(error_us < APART_S as f64 * 1e6 / 2.0, "{error_us} µs would excuse unaligned clocks");
    error_us
}

/// Checks that no rank leaves a call before all have entered it, within `tolerance_us`.
#[track_caller]
fn assert_meet(spans: &[(f64, f64)], tolerance_us: f64) {
    let last_entry = spans.iter().map(|span| span.0).fold(f64::MIN, f64::max);
    let first_exit = spans.iter().map(|span| span.1).fold(f64::MAX, f64::min);
    assert!(last_entry - first_exit <= tolerance_us, "{spans:?} ± {tolerance_us}");
}

/// Checks every barrier. For each that all ranks recorded, returns how far apart they left it.
fn check_barriers(merged: &Value) -> Vec<f64> {
    let mut barriers: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for event in events(merged, "name", "barrier") {
        let key = (event["args"]["group"].as_str(), event["args"]["call"].as_u64());
        barriers.entry(key).or_default().push(span(event));
    }
    for spans in barriers.values() {
        assert_meet(spans, stated_error_us(merged));
    }
    let spread = |spans: Vec<(f64, f64)>| {
        let exits = || spans.iter().map(|span| span.1);
        exits().fold(f64::MIN, f64::max) - exits().fold(f64::MAX, f64::min)
    };
    let ranks = track_groups(merged).len();
    barriers.into_values().filter(|spans| spans.len() == ranks).map(spread).collect()
}

fn merged(first: &Outcome) -> Value {
    read_json(first.dir().join("run/profile/trace.json"))
}

/// With `--nocapture` it prints how well the clocks were measured, which depends on the machine.
#[test]
#[ignore = "needs root for namespaces, and faketime"]
fn three_clocks_line_up_and_a_slowed_rank_is_named() {
    let (hosts, slowdown) = (Hosts::up(3), trainer::slowdown());
    let slowed =
        |_, cmd| trainer::launch(cmd).env("SLOW_RANK", "2").env("SLOWDOWN", slowdown.to_string());
    let first = finish(start(&hosts, slowed), 0);
    let summary = summary(&first);
    for (index, rank) in summary["ranks"].as_array().unwrap().iter().enumerate() {
        let [ahead_us, error_us] =
            ["ahead_us", "error_us"].map(|key| rank["clock"][key].as_f64().unwrap());
        let wrong_us = (ahead_us - (index * APART_S) as f64 * 1e6).abs();
        println!("host{index}: offset wrong by {wrong_us:.0} µs, stated error {error_us:.0} µs");
        assert!(wrong_us <= error_us + SLACK_US);
    }

    let mut spreads = check_barriers(&merged(&first));
    assert_eq!(spreads.len() as u64, trainer::STEPS);
    spreads.sort_by(f64::total_cmp);
    let (median, worst) = (spreads[spreads.len() / 2], spreads[spreads.len() - 1]);
    println!("ranks leave a barrier within {median:.0} µs in the median, {worst:.0} µs at worst");

    let job = &summary["job"];
    println!("{}", job["verdict"]);
    let expected = if slowdown > 1.0 { json!([2, "backward"]) } else { json!([null, null]) };
    assert_eq!(json!([job["straggler"], job["phase"]]), expected, "{}", first.stderr);
    assert_eq!(job["warnings"], json!([]));
}

#[test]
#[ignore = "needs root for namespaces, and faketime"]
fn a_stepped_clock_and_a_killed_rank_still_give_one_trace() {
    let (hosts, offset) = (Hosts::up(2), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&offset, "+5").unwrap();
    let launcher = |index| {
        trainer::launch(hosts.launcher(index, &format!("-n 4 {OPTIONS}"))).env("AWAIT_TRACES", "1")
    };
    // In place, since an empty file would be read as another step.
    let set_clock = format!("printf -- -9 1<>'{}'", offset.path().display());
    // Without the variable FAKETIME, the library reads the offset from the file at every call.
    let second = (launcher(1).under(["faketime", "-m", "-f", "+0", "env", "-u", "FAKETIME"]))
        .env("FAKETIME_TIMESTAMP_FILE", offset.path())
        .env("FAKETIME_NO_CACHE", "1")
        .env("DONT_FAKE_MONOTONIC", "1")
        .env("KILLED_RANK", "3");
    let launchers = vec![launcher(0).env("INTERLUDE", set_clock).spawn(), second.spawn()];

    let first = finish(launchers, 137).stderr_has("the wall clock of host1 was set by -14 s");
    let merged = merged(&first);
    assert!(check_barriers(&merged).len() as u64 >= trainer::HALFWAY - 1);
    assert_eq!(
        track_groups(&merged),
        ["rank 0 (host0)", "rank 1 (host0)", "rank 2 (host1)", "rank 3 (host1)"]
    );
    assert!(merged["otherData"]["missing_ranks"].as_array().unwrap().contains(&json!(3)));
}

#[test]
#[ignore = "needs root for namespaces"]
fn a_throttled_link_is_communication_and_no_rank_is_blamed() {
    let hosts = Hosts::up(3);
    hosts[1].sh("tc qdisc replace dev eth0 root tbf rate 4mbit burst 8k latency 1s");
    let launcher = |index| {
        trainer::launch(hosts.launcher(index, OPTIONS))
            .env("VALUES", "60000")
            .env("STEPS", "8")
            .spawn()
    };
    let summary = summary(&finish((0..3).map(launcher).collect(), 0));
    let job = &summary["job"];
    println!("{}", job["verdict"]);
    assert!(job["straggler"].is_null() && job["network"].is_object(), "{job}");
    for rank in summary["ranks"].as_array().unwrap() {
        println!(
            "{} µs of communication, {} µs of waiting",
            rank["communication_us"], rank["waiting_us"]
        );
        assert!(rank["communication_us"].as_f64() > rank["waiting_us"].as_f64(), "{rank}");
    }
}

#[test]
#[ignore = "needs root for namespaces"]
fn a_host_that_falls_silent_is_named_and_keeps_its_own_traces() {
    let hosts = Hosts::up(3);
    let launcher = |index| {
        let options = format!("{OPTIONS} --heartbeat-timeout 5s");
        trainer::launch(hosts.launcher(index, &options))
            .env("STEPS", "10000")
            .env("AWAIT_TRACES", "1")
            .spawn()
    };
    let [first, second, third] = [0, 1, 2].map(launcher);
    third.await_stderr(&format!("step {} done", trainer::HALFWAY));
    hosts.cut(2);
    let [first, _, third] = [first, second, third].map(|launcher| launcher.wait().fails());
    let steps =
        |rank: &Value| rank["steps"].as_array().unwrap().len() as u64 >= trainer::HALFWAY - 1;
    for (outcome, traced) in [(&first, [true, true, false]), (&third, [false, false, true])] {
        let ranks = summary(outcome)["ranks"].take();
        assert_eq!(
            ranks.as_array().unwrap().iter().map(steps).collect::<Vec<_>>(),
            traced,
            "{}",
            outcome.stderr
        );
    }
    assert!(summary(&first)["job"]["missing_ranks"].as_array().unwrap().contains(&json!(2)));
    first.stderr_has("there is no trace of rank 2 on host2");
}

#[test]
#[ignore = "needs root for namespaces, faketime, and PyTorch under PEERS"]
fn a_slowed_pytorch_rank_is_named_in_one_merged_trace() {
    // faketime breaks the system call behind Python's `sleep`.
    const RUN_SCRIPT: &str = "import runpy, select, sys, time
time.sleep = lambda seconds: select.select([], [], [], seconds)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name='__main__')";
    let hosts = Hosts::up(2);
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/profiled_torch.py");
    let launchers = start(&hosts, |_, launcher| {
        (launcher.arg(peer("torch/bin/python")).args([
            "-c",
            RUN_SCRIPT,
            script,
            "--slow-rank",
            "1",
            // Far past the noise of other tests on the same cores.
            "--slowdown",
            "6",
        ]))
        .env("GLOO_SOCKET_IFNAME", "eth0")
        .deadline(Duration::from_secs(600))
    });
    let first = finish(launchers, 0).stderr_has("Straggler: rank 1 (host1), in load.");
    let merged = merged(&first);
    assert_eq!(track_groups(&merged), ["rank 0 (host0)", "rank 1 (host1)"]);
    let calls = events(&merged, "name", "gloo:all_reduce");
    let [ours, theirs] = [1, 2].map(|pid| {
        let calls = calls.iter().filter(|call| call["pid"] == pid);
        let mut spans: Vec<_> = calls.map(|call| span(call)).collect();
        // The trace lists them by thread, and Gloo's two threads race for each call.
        spans.sort_by(|a, b| a.0.total_cmp(&b.0));
        spans
    });
    assert_eq!((ours.len(), theirs.len()), (20, 20));
    for (ours, theirs) in ours.into_iter().zip(theirs) {
        assert_meet(&[ours, theirs], stated_error_us(&merged) + SLACK_US);
    }
    noderun("profile")
        .arg(first.dir().join("run/profile"))
        .run()
        .succeeds()
        .stdout_has("rank 1 (host1), in load");
}
