//! Jobs under Slurm, both `mpirun`s and torchrun: with noderun as a launcher, and without.

use std::path::{Path, PathBuf};

use crate::support::{Cmd, Hosts, NODERUN, Running, SECRET, peer, test_program};
use crate::{SHORT_FEDAVG, assert_trained, remote_shell};

/// The test that acts as a user's program.
const EMBEDDER: &str = "clusters::a_program_finds_its_job";

/// Run by the test runner, it is a world of one. The tests below run it under their launchers.
#[test]
fn a_program_finds_its_job() -> noderun::Result<()> {
    let node = noderun::Node::from_env()?;
    let world = node.world();
    let ranks = world.all_gather_value(&world.rank())?;
    assert!(ranks.into_iter().eq(0..world.size()));
    println!("\njoined {} of {}", world.rank(), world.size());
    node.finish()
}

/// Under `launcher`, which starts `count` processes: `noderun fedavg`, then a program of its own.
#[track_caller]
fn assert_both_run(launcher: Cmd, count: usize) {
    assert_trained(launcher.clone().arg(NODERUN).args(SHORT_FEDAVG.split(' ')).run(), count);
    let outcome = launcher.args(test_program(EMBEDDER)).run().succeeds();
    (0..count)
        .fold(outcome, |outcome, rank| outcome.stdout_has(&format!("joined {rank} of {count}")));
}

fn open_mpi(options: &str) -> Cmd {
    let mpirun = Cmd::new(peer("openmpi/bin/mpirun")).arg("--prefix").arg(peer("openmpi"));
    mpirun.args(["--allow-run-as-root", "--oversubscribe"]).args(options.split(' '))
}

fn mpich(options: &str) -> Cmd {
    Cmd::new(peer("mpich/bin/mpirun")).args(options.split(' '))
}

#[test]
#[ignore = "needs root, Open MPI and MPICH"]
fn under_mpirun_one_host_needs_no_options() {
    let hosts = Hosts::up(1);
    assert_both_run(open_mpi("-n 3").on(&hosts[0]), 3);
    assert_both_run(mpich("-n 3").on(&hosts[0]), 3);
}

#[test]
#[ignore = "needs root, Open MPI and MPICH"]
fn under_mpirun_two_hosts_need_a_rendezvous_and_say_so() {
    let (hosts, folder) = (Hosts::up(2), tempfile::tempdir().unwrap());
    let hop = remote_shell(folder.path(), &hosts);
    let open_mpi =
        open_mpi("-n 3 --host host0:2,host1 --map-by node --mca plm_rsh_agent").arg(&hop);
    let mpich = mpich("-n 3 -hosts host0:2,host1 -launcher rsh -launcher-exec").arg(&hop);
    let rendezvous = Hosts::RENDEZVOUS;
    for (mpirun, advice, told) in [
        (open_mpi, "-x NODERUN_RENDEZVOUS=", format!("-x NODERUN_RENDEZVOUS={rendezvous}")),
        (mpich, "-genv NODERUN_RENDEZVOUS", format!("-genv NODERUN_RENDEZVOUS {rendezvous}")),
    ] {
        let mpirun = mpirun.on(&hosts[0]);
        mpirun.clone().args(test_program(EMBEDDER)).run().fails().stderr_has(advice);
        assert_both_run(mpirun.args(told.split(' ')), 3);
    }
}

#[test]
#[ignore = "needs root and PyTorch"]
fn under_torchrun() {
    let hosts = Hosts::up(1);
    let torchrun = Cmd::new(peer("torch/bin/torchrun")).args([
        "--standalone",
        "--nproc-per-node=2",
        "--no-python",
    ]);
    assert_both_run(torchrun.on(&hosts[0]), 2);
}

/// Starts a Slurm cluster of the two hosts, and gives its daemons and its configuration file.
fn start_slurm(hosts: &Hosts, folder: &Path) -> (Vec<Running>, PathBuf) {
    let (settings, at) = (folder.join("slurm.conf"), folder.display());
    let text = format!(
        "ClusterName=test\nSlurmctldHost=host0\nSlurmUser=root\nAuthType=auth/none\nCredType=cred/none\n\
         ProctrackType=proctrack/linuxproc\nSlurmdParameters=config_overrides\nMpiDefault=none\n\
         StateSaveLocation={at}/state\nSlurmdSpoolDir={at}/spool-%n\n\
         SlurmctldPidFile={at}/controller.pid\nSlurmdPidFile={at}/%n.pid\n\
         SelectType=select/cons_tres\nGresTypes=gpu\n\
         NodeName=host[0-1] CPUs=2 Sockets=1 CoresPerSocket=2 Gres=gpu:2\n\
         PartitionName=all Nodes=ALL Default=YES\n"
    );
    std::fs::write(&settings, text).unwrap();
    std::fs::write(folder.join("cgroup.conf"), "CgroupPlugin=cgroup/v1\n").unwrap();
    // Any character device will pass for a GPU.
    let gpus = "Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n";
    std::fs::write(folder.join("gres.conf"), gpus).unwrap();
    let daemon =
        |name, host| Cmd::new(name).arg("-D").env("SLURM_CONF", &settings).on(host).spawn();
    let controller = daemon("/usr/sbin/slurmctld", &hosts[0]);
    controller.await_stderr("Running as primary controller");
    let mut daemons: Vec<_> = hosts.iter().map(|host| daemon("/usr/sbin/slurmd", host)).collect();
    let idle = Cmd::new("sinfo")
        .args(["-h", "-t", "idle", "-o", "%D"])
        .env("SLURM_CONF", &settings)
        .on(&hosts[0]);
    controller.until("two idle nodes", || (idle.clone().run().stdout.trim() == "2").then_some(()));
    daemons.push(controller);
    (daemons, settings)
}

#[test]
#[ignore = "needs root and slurm-wlm"]
fn under_srun_no_options_are_needed() {
    let (hosts, folder) = (Hosts::up(2), tempfile::tempdir().unwrap());
    let (_daemons, settings) = start_slurm(&hosts, folder.path());
    let srun = |options: &str| {
        Cmd::new("srun").args(options.split(' ')).env("SLURM_CONF", &settings).on(&hosts[0])
    };
    assert_both_run(srun("-N 2 -n 4"), 4);

    let print = ["sh", "-c", "echo $RANK $LOCAL_RANK/$LOCAL_WORLD_SIZE $MASTER_ADDR $GROUP_RANK"];
    let expected = ["0 0/2 host0 0", "1 1/2 host0 0", "2 0/2 host0 1", "3 1/2 host0 1"];
    for (tasks, options) in [("-N 2 -n 4", &[][..]), ("-N 2", &["--nproc-per-node", "2"])] {
        let launch =
            srun(tasks).env("NODERUN_SECRET", SECRET).arg(NODERUN).args(options).args(print);
        assert_eq!(launch.run().succeeds().sorted_lines(), expected);
    }

    let per_task = srun("-N 2 -n 4 --gpus-per-task=1").env("MASTER_ADDR", "10.77.0.1");
    let print = ["sh", "-c", "echo $RANK $CUDA_VISIBLE_DEVICES $LOCAL_RANK $MASTER_ADDR"];
    let outcome = per_task.env("NODERUN_SECRET", SECRET).arg(NODERUN).args(print).run().succeeds();
    let expected = [0, 1, 2, 3].map(|rank| format!("{rank} {} 0 10.77.0.1", rank % 2));
    assert_eq!(outcome.sorted_lines(), expected);
}
