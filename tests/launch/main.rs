//! The command line and the launcher, through the real binary.

#[path = "../support/mod.rs"]
mod support;

mod clusters;
mod drop_in;
mod host_range;
mod hosts;
mod output;
mod ssh;
mod supervision;
mod torchrun;
mod usage;

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use support::{Cmd, Hosts, SECRET, noderun};

/// Leaves behind a child that ignores every polite signal and has left the rank's session.
const STUBBORN_TREE: &str =
    r#"setsid sh -c 'trap "" TERM INT HUP; echo up $RANK; exec sleep 600' &"#;
/// Needs longer to write its checkpoint than the grace period after a failure.
const SLOW_SAVE: &str =
    "trap 'sleep 4; echo saved; exit' TERM; echo up; while :; do sleep 0.2 & wait $!; done";
/// A built-in job that is quick, and whose ranks all have to talk to each other.
const SHORT_FEDAVG: &str = "fedavg --rounds 2 --clients 40 --fraction 0.1 --batch full --json";

/// A shell script, once per rank.
fn shell(options: &str, script: &str) -> Cmd {
    noderun(options).args(["sh", "-c", script])
}

/// The command with these variables, as `A=1 B=2`.
fn with(command: Cmd, variables: &str) -> Cmd {
    let pairs = variables.split_whitespace().filter_map(|pair| pair.split_once('='));
    pairs.fold(command, |command, (name, value)| command.env(name, value))
}

/// The launcher of host `index`, in a job whose `count` hosts are all this one.
fn on_loopback(port: u16, index: usize, count: usize, options: &str, script: &str) -> Cmd {
    let seat = format!("--nnodes {count} --node-rank {index} --rendezvous 127.0.0.1:{port}");
    shell(&format!("{seat} {options}"), script).env("NODERUN_SECRET", SECRET)
}

/// Writes an executable shell script.
fn script(folder: &Path, name: &str, body: &str) -> PathBuf {
    let path = folder.join(name);
    // A descriptor of this process could leak into another test's fork, and make the file busy.
    let write = Cmd::new("sh").args(["-c", r#"cat >"$0""#]).arg(&path);
    write.stdin(format!("#!/bin/sh\n{body}\n")).run().succeeds();
    std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o755)).unwrap();
    path
}

/// A stand-in for ssh between test hosts, for programs that do not need the real one.
fn remote_shell(folder: &Path, hosts: &Hosts) -> PathBuf {
    let case = |host: &support::Host| {
        let entry = host.entry().map(|word| format!("'{word}'")).join(" ");
        format!("{}|{}) exec {entry} sh -c \"$*\";;\n", host.name, host.address)
    };
    let cases: String = hosts.iter().map(case).collect();
    let skip_options = r#"while [ "${1#-}" != "$1" ]; do shift; done"#;
    script(folder, "hop", &format!("{skip_options}\nhost=$1; shift\ncase $host in\n{cases}esac"))
}

/// Checks the output of [`SHORT_FEDAVG`]: each row once, from a job of `world_size` ranks.
#[track_caller]
fn assert_trained(outcome: support::Outcome, world_size: usize) {
    let outcome = outcome.succeeds().leaves_nothing();
    let rows = outcome.json();
    assert!(rows.len() == 3 && rows[2]["model_sha256"].is_string(), "{outcome}");
    assert_eq!(rows[1]["world_size"], world_size, "{outcome}");
}
