//! Jobs that only BytePS's variables describe.

use crate::support::{Cmd, SECRET, free_port, noderun};

fn member(port: u16, role: &str, args: &str) -> Cmd {
    noderun(args)
        .env("DMLC_ROLE", role)
        .env("DMLC_NUM_WORKER", "2")
        .env("DMLC_NUM_SERVER", "1")
        .env("DMLC_PS_ROOT_URI", "127.0.0.1")
        .env("DMLC_PS_ROOT_PORT", port.to_string())
        .env("NODERUN_SECRET", SECRET)
}

#[test]
fn two_workers_a_server_and_a_scheduler_train_and_all_exit_0() {
    let (port, fedavg) = (free_port(), "fedavg --rounds 2 --json");
    let workers =
        ["0", "1"].map(|id| member(port, "worker", fedavg).env("DMLC_WORKER_ID", id).spawn());
    let server = member(port, "server", "no-such-program --flag").spawn();
    let scheduler = member(port, "Scheduler", "serve").spawn();

    let [first, _] = workers.map(|worker| worker.wait().succeeds());
    assert_eq!(first.json()[1]["world_size"], 2);
    server.wait().succeeds().stderr_has("BytePS launching server");
    scheduler.wait().succeeds().stderr_has("2 ranks and 1 server");
}

#[test]
fn every_missing_variable_is_named_at_once() {
    for (role, args) in [("worker", "true"), ("server", ""), ("scheduler", "serve")] {
        let names = "DMLC_NUM_SERVER, DMLC_PS_ROOT_URI, DMLC_PS_ROOT_PORT";
        let member = noderun(args).env("DMLC_ROLE", role).env("DMLC_NUM_WORKER", "2");
        member.run().exits(2).stderr_has(names);
    }
}

#[test]
fn a_sole_worker_needs_neither_role() {
    for (role, args) in [("server", ""), ("scheduler", "serve")] {
        let idle = member(free_port(), role, args).env("DMLC_NUM_WORKER", "1");
        idle.run().succeeds().stderr_has(&format!("needs no {role}"));
    }
}

#[test]
#[ignore = "needs gdb"]
fn both_roles_run_under_gdb_and_keep_the_status() {
    let port = free_port();
    let server = member(port, "server", "").env("BYTEPS_ENABLE_GDB", "1").spawn();
    let scheduler = member(port, "scheduler", "--gdb").spawn();
    let workers = ["0", "1"]
        .map(|id| member(port, "worker", "sh -c").arg("exit 3").env("DMLC_WORKER_ID", id).spawn());
    for worker in workers {
        worker.wait().exits(3);
    }
    for debugged in [server, scheduler] {
        debugged.wait().exits(3).stderr_has("[Inferior 1");
    }
}
