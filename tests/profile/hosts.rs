//! Jobs on hosts with private folders and clocks that disagree.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};

use crate::jobs::summary;
use crate::support::{Cmd, Hosts, Outcome, Running, noderun, peer};
use crate::{events, read_json, span, track_groups, trainer};

const OPTIONS: &str = "--profile --run-dir run";
const APART_S: usize = 5;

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

/// Checks that no rank leaves a barrier before all have entered it. Returns how many there were.
fn check_barriers(first: &Outcome) -> usize {
    let merged = read_json(first.dir().join("run/profile/trace.json"));
    let notes = merged["otherData"]["ranks"].as_array().unwrap();
    let error_us =
        notes.iter().map(|rank| rank["clock"]["error_us"].as_f64().unwrap()).fold(0.0, f64::max);
    let mut barriers: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for event in events(&merged, "name", "barrier") {
        let key = (event["args"]["group"].as_str(), event["args"]["call"].as_u64());
        barriers.entry(key).or_default().push(span(event));
    }
    for spans in barriers.values() {
        let last_entry = spans.iter().map(|span| span.0).fold(f64::MIN, f64::max);
        let first_exit = spans.iter().map(|span| span.1).fold(f64::MAX, f64::min);
        assert!(last_entry - first_exit <= (2.0 * error_us).min(1000.0), "{spans:?} ± {error_us}");
    }
    barriers.values().filter(|spans| spans.len() == notes.len()).count()
}

#[test]
#[ignore = "needs root for namespaces, and faketime"]
fn three_clocks_line_up_and_only_a_slowed_rank_is_named() {
    for (slow, verdict) in [("2", json!([2, "backward"])), ("99", json!([null, null]))] {
        let hosts = Hosts::up(3);
        let first = finish(start(&hosts, |_, cmd| trainer::launch(cmd).env("SLOW_RANK", slow)), 0);
        assert_eq!(check_barriers(&first) as u64, trainer::STEPS);
        let summary = summary(&first);
        assert_eq!(
            json!([summary["job"]["straggler"], summary["job"]["phase"]]),
            verdict,
            "{}",
            first.stderr
        );
        assert_eq!(summary["job"]["warnings"], json!([]));
        for (index, rank) in summary["ranks"].as_array().unwrap().iter().enumerate() {
            let [ahead_us, error_us] =
                ["ahead_us", "error_us"].map(|k| rank["clock"][k].as_f64().unwrap());
            let wrong_us = (ahead_us - (index * APART_S) as f64 * 1e6).abs();
            // Reading the two clocks of one host takes some microseconds under faketime.
            assert!(wrong_us <= (error_us + 50.0).min(1000.0), "{}", rank["clock"]);
        }
    }
}

#[test]
#[ignore = "needs root for namespaces, and faketime"]
fn a_stepped_clock_and_a_killed_rank_still_give_one_trace() {
    let (hosts, offset) = (Hosts::up(2), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&offset, "+5").unwrap();
    let launcher = |index| trainer::launch(hosts.launcher(index, &format!("-n 4 {OPTIONS}")));
    // Without the variable FAKETIME, the library reads the offset from the file at every call.
    let second = (launcher(1).under(["faketime", "-m", "-f", "+0", "env", "-u", "FAKETIME"]))
        .env("FAKETIME_TIMESTAMP_FILE", offset.path())
        .env("FAKETIME_NO_CACHE", "1")
        .env("DONT_FAKE_MONOTONIC", "1")
        .env("KILLED_RANK", "3");
    let launchers = vec![launcher(0).spawn(), second.spawn()];
    launchers[1].await_stderr("step 3 done");
    std::os::unix::fs::FileExt::write_all_at(offset.as_file(), b"-9", 0).unwrap();

    let first = finish(launchers, 137).stderr_has("the wall clock of host1 was set by -14 s");
    assert!(check_barriers(&first) >= 4);
    let merged = read_json(first.dir().join("run/profile/trace.json"));
    assert_eq!(
        track_groups(&merged),
        ["rank 0 (host0)", "rank 1 (host0)", "rank 2 (host1)", "rank 3 (host1)"]
    );
    assert!(merged["otherData"]["missing_ranks"].as_array().unwrap().contains(&json!(3)));
}

#[test]
#[ignore = "needs root for namespaces"]
fn a_host_that_falls_silent_is_named_and_keeps_its_own_traces() {
    let hosts = Hosts::up(3);
    let launcher = |index| {
        let options = format!("{OPTIONS} --heartbeat-timeout 2s");
        trainer::launch(hosts.launcher(index, &options)).env("STEPS", "1000").spawn()
    };
    let [first, second, third] = [0, 1, 2].map(launcher);
    third.await_stderr("step 8 done");
    hosts.cut(2);
    let [first, _, third] = [first, second, third].map(|launcher| launcher.wait().fails());
    let steps = |rank: &Value| rank["steps"].as_array().unwrap().len() >= 4;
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
    first.stderr_has("rank 2 on host2: incomplete");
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
            "4",
        ]))
        .env("GLOO_SOCKET_IFNAME", "eth0")
        .deadline(Duration::from_secs(180))
    });
    let first = finish(launchers, 0).stderr_has("Straggler: rank 1 (host1), in load.");
    let merged = read_json(first.dir().join("run/profile/trace.json"));
    assert_eq!(track_groups(&merged), ["rank 0 (host0)", "rank 1 (host1)"]);
    let calls = events(&merged, "name", "gloo:all_reduce");
    let of_rank = |pid| calls.iter().filter(move |call| call["pid"] == pid).map(|call| span(call));
    assert_eq!((of_rank(1).count(), of_rank(2).count()), (20, 20));
    assert!(of_rank(1).zip(of_rank(2)).all(|(a, b)| a.0.max(b.0) < a.1.min(b.1) + 1000.0));
    noderun("profile")
        .arg(first.dir().join("run/profile"))
        .run()
        .succeeds()
        .stdout_has("rank 1 (host1), in load");
}
