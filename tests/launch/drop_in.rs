//! Command lines and variables that were written for torchrun and BytePS.

use crate::support::{Cmd, Hosts, SECRET, free_port, noderun, outside_file, peer};
use crate::{script, shell};

fn with(command: Cmd, variables: &str) -> Cmd {
    let pairs = variables.split_whitespace().filter_map(|pair| pair.split_once('='));
    pairs.fold(command, |command, (name, value)| command.env(name, value))
}

#[test]
fn python_runs_a_script_or_a_module() {
    let folder = tempfile::tempdir().unwrap();
    let python = script(folder.path(), "python", r#"echo "$@""#);
    script(folder.path(), "train.py", "echo by itself");
    for (words, expected) in [
        ("--standalone --nproc_per_node=1 train.py --lr 1", "-u train.py --lr 1\n"),
        (
            "--nnodes 1:1 --rdzv_backend c10d --rdzv_endpoint localhost:0 -m a.b -m",
            "-u -m a.b -m\n",
        ),
        ("--no_python ./train.py", "by itself\n"),
    ] {
        let launch = noderun(words).dir(folder.path()).env("PYTHON_EXEC", &python);
        assert_eq!(launch.run().succeeds().stdout, expected);
    }
}

#[test]
fn hosts_meet_by_either_of_torchruns_methods() {
    let (first, second) = (free_port(), free_port());
    let fixed = |host| format!("--node_rank={host} --master_addr 127.0.0.1 --master_port {first}");
    let c10d = |_| format!("--rdzv_backend=c10d --rdzv_endpoint=127.0.0.1:{second} --rdzv_id=7");
    for (options, port) in [([0, 1].map(fixed), first), ([0, 1].map(c10d), second)] {
        let launchers = options.map(|options| {
            let options = format!("--nnodes 2 --nproc_per_node 2 --max_restarts 0 {options}");
            shell(&options, "echo $RANK $MASTER_PORT").env("NODERUN_SECRET", SECRET).spawn()
        });
        let output = launchers.map(|launcher| launcher.wait().succeeds().stdout).concat();
        let mut lines: Vec<_> = output.lines().collect();
        lines.sort_unstable();
        assert_eq!(lines, [0, 1, 2, 3].map(|rank| format!("{rank} {port}")));
    }
}

#[test]
fn variables_left_by_another_job_do_not_capture_a_sized_one() {
    let stale = "RANK=3 WORLD_SIZE=8 LOCAL_RANK=3";
    let outcome = with(shell("-n 2", "echo $RANK/$WORLD_SIZE"), stale).run().succeeds();
    assert_eq!(outcome.sorted_lines(), ["0/2", "1/2"]);
    let nested =
        noderun("-n 2").arg(crate::support::NODERUN).args(["sh", "-c", "echo $WORLD_SIZE"]);
    assert_eq!(nested.run().succeeds().sorted_lines(), ["1", "1"]);
}

#[test]
fn a_pod_of_an_indexed_job_knows_its_node_rank() {
    let launch = noderun("--dry-run --nnodes 4 --rendezvous localhost:1 true");
    launch.env("JOB_COMPLETION_INDEX", "2").run().succeeds().stdout_has("node rank 2 of 4");
}

#[test]
fn a_byteps_worker_has_a_rank_per_device() {
    let worker = "DMLC_ROLE=Worker DMLC_NUM_WORKER=1 DMLC_WORKER_ID=0 NVIDIA_VISIBLE_DEVICES=4,5,6";
    let launch = shell("", "echo $BYTEPS_LOCAL_RANK/$BYTEPS_LOCAL_SIZE $PYTHONUNBUFFERED");
    let outcome = with(launch.clone(), worker).run().succeeds();
    assert_eq!(outcome.sorted_lines(), ["0/3 1", "1/3 1", "2/3 1"]);
    let too_few = with(launch, worker).env("BYTEPS_VISIBLE_CPU_CORES", "0:0").run();
    assert_eq!(too_few.exits(2).stderr_has("BYTEPS_VISIBLE_CPU_CORES").stdout, "");
}

#[test]
#[ignore = "needs root, PyTorch and outside files"]
fn a_pytorch_program_runs_unchanged_on_one_host_and_on_two() {
    let hosts = Hosts::up(2);
    let gloo = |launch: Cmd| {
        let launch = launch.arg(outside_file("peers/allreduce_gloo.py")).arg("8");
        launch.env("PYTHON_EXEC", peer("torch/bin/python"))
    };
    let outcome = gloo(noderun("--nproc_per_node 2").on(&hosts[0])).run().succeeds();
    assert_eq!(outcome.json()[0]["bytes"], 8);

    let folder = tempfile::tempdir().unwrap();
    let over_ssh = noderun("--hosts host0,host1 --remote-shell")
        .arg(crate::remote_shell(folder.path(), &hosts));
    assert_eq!(gloo(over_ssh.on(&hosts[0])).run().succeeds().json()[0]["bytes"], 8);
}
