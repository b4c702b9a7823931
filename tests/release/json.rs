//! Every released field of every `--json` row is still there, with its type.

use std::collections::BTreeSet;
use std::fs;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::{Cmd, DEADLINE, Hosts, eventually, noderun, signal};
use crate::{entries, fakes};

const FIELDS: &str = include_str!("../fixtures/interface-v1/json-fields.txt");
const SWEEP: &str = r#"{"block_size": ["128K"], "queue_depth": [4], "overlap_events": [true],
    "io_parallel": [1], "single_submit": [false]}"#;

/// The fields of the rows that `command` prints, as `/calls/*/seconds number`.
fn fields(command: Cmd) -> BTreeSet<String> {
    fn collect(path: &str, value: &Value, fields: &mut BTreeSet<String>) {
        let kind = match value {
            Value::Null => "null",
            Value::Bool(_) => "boolean",
            Value::Number(_) => "number",
            Value::String(_) => "string",
            Value::Array(items) => {
                for item in items {
                    collect(&format!("{path}/*"), item, fields);
                }
                "array"
            }
            Value::Object(members) => {
                for (name, member) in members {
                    collect(&format!("{path}/{name}"), member, fields);
                }
                "object"
            }
        };
        fields.insert(format!("{path} {kind}"));
    }
    let mut fields = BTreeSet::new();
    for row in command.run().succeeds().json() {
        collect("", &row, &mut fields);
    }
    fields
}

/// The released fields of `name` that are not among `fields`. Whether a field is null depends on
/// the machine, so null matches every type.
fn lacking(name: &str, fields: &BTreeSet<String>) -> Vec<&'static str> {
    let released = entries(FIELDS).filter_map(|entry| entry.strip_prefix(name)?.strip_prefix(' '));
    let released = Vec::from_iter(released);
    assert!(!released.is_empty(), "the fixture has no fields of {name}");
    let matches = |field: &str, now: &String| {
        let [(path, kind), now] = [field, now].map(|text| text.rsplit_once(' ').unwrap());
        path == now.0 && (kind == now.1 || kind == "null" || now.1 == "null")
    };
    released.into_iter().filter(|field| !fields.iter().any(|now| matches(field, now))).collect()
}

#[track_caller]
fn assert_keeps_fields(name: &str, command: Cmd) {
    assert_eq!(lacking(name, &fields(command)), [""; 0], "{name}");
}

#[test]
fn fedavg_compare_and_profile_keep_their_fields() {
    let folder = tempfile::tempdir().unwrap();
    let run = |arguments: &str| noderun(arguments).dir(&folder);
    let fedavg = "fedavg --json --hidden 4,4 --rounds 2 --speeds uniform:1,2";
    assert_keeps_fields("fedavg", run(&format!("-n 2 --run-dir a {fedavg}")));
    run(&format!("--run-dir b {fedavg} --seed 1")).run().succeeds();
    assert_keeps_fields("compare", run("compare --json a b --target-accuracy 0.01"));
    let traces = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/profile-v1/ranks");
    assert_keeps_fields("profile", run("profile --json --out merged").arg(traces));
}

#[test]
fn bench_keeps_its_fields() {
    assert_keeps_fields("bench", noderun("-n 2 bench --json --sizes 8"));
}

#[test]
#[ignore = "needs root"]
fn bench_keeps_the_fields_of_its_pairs() {
    let hosts = Hosts::up(2);
    let second = hosts.launcher(1, "bench --json --pairs").spawn();
    assert_keeps_fields("pairs", hosts.launcher(0, "bench --json --pairs"));
    second.wait().succeeds();
}

#[test]
fn iobench_keeps_its_fields() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("sweep.json"), SWEEP).unwrap();
    let run = |arguments: &str| noderun(arguments).dir(&folder);
    let sweep = "iobench --json --nvme-dir . --sweep-config sweep.json --io-size 1M";
    assert_keeps_fields("iobench", run(sweep));
    assert_keeps_fields("summary", run("iobench --json --summary"));
}

#[test]
fn topology_keeps_its_fields() {
    let machine = fakes::snapshot();
    assert_keeps_fields("topology", noderun("-n 2 topology --json --sysroot").arg(machine.path()));
}

#[test]
fn status_keeps_its_fields() {
    let launch = "-n 2 --transport quic --heartbeat-timeout 1m";
    let job = noderun(&format!("{launch} fedavg --json --hidden 4,4 --rounds 1000000")).spawn();
    job.await_stdout("round");
    // A call's fields only show while a rank waits in one.
    signal(job.rank_pid(1), Signal::SIGSTOP);
    eventually("every released field", DEADLINE, || {
        let lacking = lacking("status", &fields(noderun(&format!("status --json {}", job.pid()))));
        eprintln!("still lacking: {lacking:?}");
        lacking.is_empty().then_some(())
    });
}
