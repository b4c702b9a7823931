//! Command lines and variables that were written for torchrun, Kubeflow, Slurm and BytePS.

use crate::support::{Cmd, Hosts, SECRET, free_port, noderun, outside_file, peer};
use crate::{script, shell, with};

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

/// What two launchers print, each with its own options and variables.
fn pair(launcher: impl Fn(usize) -> (String, String), script: &str) -> [String; 2] {
    let launchers = [0, 1].map(launcher).map(|(options, variables)| {
        with(shell(&options, script), &variables).env("NODERUN_SECRET", SECRET).spawn()
    });
    launchers.map(|launcher| launcher.wait().succeeds().sorted_lines().join(" "))
}

#[test]
fn with_c10d_node_ranks_are_honoured_unless_they_clash() {
    let c10d = |node_ranks: [usize; 2]| {
        let meeting = format!("--rdzv_backend c10d --rdzv_endpoint 127.0.0.1:{}", free_port());
        let options =
            |host: usize| format!("--nnodes 2 --node_rank {} {meeting}", node_ranks[host]);
        pair(|host| (options(host), String::new()), "echo $RANK")
    };
    assert_eq!(c10d([1, 0]), ["1", "0"]);
    assert!(matches!(&c10d([0, 0]).concat()[..], "01" | "10"));
}

#[test]
fn kubeflows_variables_describe_the_whole_job() {
    // Trainer, PyTorchJob, and an older PyTorchJob. `WORLD_SIZE` is pods times processes.
    for meeting in [
        "PET_MASTER_ADDR=127.0.0.1 PET_MASTER_PORT={port}",
        "PET_MASTER_ADDR=127.0.0.1 PET_MASTER_PORT={port} RANK={pod} WORLD_SIZE=4",
        "MASTER_ADDR=127.0.0.1 MASTER_PORT={port} RANK={pod} WORLD_SIZE=4",
    ] {
        let all = format!("PET_NNODES=2 PET_NPROC_PER_NODE=2 PET_NODE_RANK={{pod}} {meeting}");
        let all = all.replace("{port}", &free_port().to_string());
        let pod = |pod: usize| (String::new(), all.replace("{pod}", &pod.to_string()));
        assert_eq!(pair(pod, "echo $RANK/$WORLD_SIZE"), ["0/4 1/4", "2/4 3/4"], "{meeting}");
    }
}

#[test]
fn a_pet_variable_yields_to_options_and_is_not_for_workers() {
    let run = |options, variables| with(shell(options, "echo $WORLD_SIZE"), variables).run();
    for (options, variables, expected) in [
        ("", "PET_NPROC_PER_NODE=2", "2\n2\n"),
        ("--nproc 1", "PET_NPROC_PER_NODE=2", "1\n"),
        ("-n 1", "PET_NPROC_PER_NODE=2", "1\n"),
        ("--standalone", "PET_NNODES=4 PET_NODE_RANK=3", "1\n"),
        ("", "PET_NPROC_PER_NODE=2 TORCHELASTIC_RESTART_COUNT=0", "1\n"),
    ] {
        assert_eq!(run(options, variables).succeeds().stdout, expected, "{options} {variables}");
    }
    run("", "PET_NNODES=many").exits(2).stderr_has("PET_NNODES: invalid value 'many'");
    run("", "PET_STANDALONE=maybe").exits(2).stderr_has("PET_STANDALONE");
    let built_in = with(noderun("topology --json"), "PET_NPROC_PER_NODE=2").run().succeeds();
    assert_eq!(built_in.json()[0]["ranks"].as_array().unwrap().len(), 2);
}

#[test]
fn an_option_that_means_nothing_here_gets_a_remark() {
    let options = "--monitor-interval 5 --start-method fork --rdzv-conf read_timeout=9,timeout=9";
    let outcome = shell(options, "true").run().succeeds();
    assert_eq!(outcome.stderr.matches("has no effect here").count(), 3, "{outcome}");
    outcome
        .stderr_has("--monitor-interval")
        .stderr_has("--start-method")
        .stderr_has("read_timeout");
}

#[test]
fn logs_have_torchruns_names_and_prefixes() {
    let options =
        "-n 3 --rdzv-id job --role w --log-dir logs -r 2 --tee 1 --local-ranks-filter 0,1";
    let script = "printf 'out %s' $RANK; echo error >&2; echo {} >$TORCHELASTIC_ERROR_FILE";
    let outcome = shell(options, script).run().succeeds();
    assert_eq!(outcome.sorted_lines(), ["[w0]:out 0", "[w1]:out 1"]);
    assert!(!outcome.stderr.contains("error"), "{outcome}");
    let run = outcome.dir().join("logs").read_dir().unwrap().next().unwrap().unwrap();
    assert!(run.file_name().to_string_lossy().starts_with("job_"));
    let read = |name| std::fs::read_to_string(run.path().join("attempt_0/2").join(name)).unwrap();
    assert_eq!(["stdout.log", "stderr.log", "error.json"].map(read), ["out 2", "error\n", "{}\n"]);
}

#[test]
fn a_failure_shows_through_a_redirect_and_reaches_the_launchers_error_file() {
    let script = "echo cause >&2; echo recorded >$TORCHELASTIC_ERROR_FILE; exit 3";
    for options in ["", "-r 3 --log-dir logs"] {
        let outcome = shell(options, script).env("TORCHELASTIC_ERROR_FILE", "own.json").run();
        let outcome = outcome.exits(3).stderr_has("    cause");
        assert_eq!(std::fs::read_to_string(outcome.dir().join("own.json")).unwrap(), "recorded\n");
    }
}

#[test]
fn the_shell_of_sbatch_or_salloc_starts_a_job_of_its_own() {
    for step in [-5, -6] {
        let batch = format!("SLURM_JOB_ID=7 SLURM_STEP_ID={step} SLURM_NTASKS=4 SLURM_PROCID=0");
        assert_eq!(with(shell("", "echo $WORLD_SIZE"), &batch).run().succeeds().stdout, "1\n");
    }
}

#[test]
fn a_slurm_task_keeps_its_master_address_and_can_open_the_device_at_its_local_rank() {
    let print = "echo $LOCAL_RANK/$LOCAL_WORLD_SIZE $MASTER_ADDR";
    for (devices, expected) in [
        (["0", "1"], ["0/1 127.0.0.9", "0/1 127.0.0.9"]),
        (["0,1", "0,1"], ["0/2 127.0.0.9", "1/2 127.0.0.9"]),
    ] {
        let step = format!(
            "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_NTASKS=2 SLURM_STEP_NODELIST=here \
             MASTER_ADDR=127.0.0.9 MASTER_PORT={}",
            free_port()
        );
        let task = |task: usize| {
            let own = format!("SLURM_PROCID={task} SLURM_LOCALID={task}");
            (String::new(), format!("{step} {own} CUDA_VISIBLE_DEVICES={}", devices[task]))
        };
        assert_eq!(pair(task, print), expected);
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

#[test]
#[ignore = "needs PyTorch and util-linux's script"]
fn a_distributed_breakpoint_gives_a_prompt_in_rank_1() {
    let folder = tempfile::tempdir().unwrap();
    let program = "import torch.distributed as dist\n\
                   dist.init_process_group('gloo')\n\
                   dist.breakpoint(rank=1)\n";
    std::fs::write(folder.path().join("debug.py"), program).unwrap();
    let line = format!("'{}' --nproc-per-node 2 debug.py", crate::support::NODERUN);
    let terminal = Cmd::new("script").args(["-qec", &line, "/dev/null"]).dir(folder.path());
    let terminal = terminal.env("PYTHON_EXEC", peer("torch/bin/python"));
    let typed = "p 'in rank %s' % __import__('os').environ['RANK']\ncontinue\n";
    let outcome = terminal.env("GLOO_SOCKET_IFNAME", "lo").stdin(typed).run();
    outcome.succeeds().stdout_has("(Pdb)").stdout_has("in rank 1");
}
