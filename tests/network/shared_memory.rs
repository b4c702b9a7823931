//! Hosts with little or no shared memory, and what a crash leaves of it.

use std::net::Ipv4Addr;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::rank::{self, checked_sum};
use crate::stingy_kernel;
use crate::support::{Cmd, DEADLINE, Host, eventually, noderun, signal};

/// Runs `command` in a mount namespace of its own, after `mount` with these words.
fn with_mount(command: Cmd, mount: &str) -> Cmd {
    command.under(["unshare", "--mount", "sh", "-ec", &format!("mount {mount}; exec \"$@\""), "sh"])
}

fn has_segments(pid: u32) -> bool {
    let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap_or_default();
    maps.contains("memfd:noderun")
}

#[test]
#[ignore = "needs root"]
fn eight_ranks_share_memory_whatever_dev_shm_is() {
    let program = rank::program(|node| {
        let (world, mut values) = (node.world(), vec![1u8; 256 << 20]);
        world.all_reduce(&mut values, noderun::Op::Sum)?;
        assert!(
            values.chunks(4096).all(|chunk| chunk == [8; 4096]) && has_segments(std::process::id())
        );
        Ok(())
    });
    for options in ["size=1m", "ro"] {
        let job = noderun("-n 8").args(&program).deadline(3 * DEADLINE);
        with_mount(job, &format!("-t tmpfs -o {options} none /dev/shm")).run().succeeds();
    }
}

#[test]
fn without_shared_memory_ranks_use_the_network_and_say_so() {
    let job = noderun("-n 2 bench --sizes 64K").env("LD_PRELOAD", &*stingy_kernel::LIBRARY);
    job.run().succeeds().stderr_has("no shared memory").stderr_has("using the network");
}

#[test]
#[ignore = "needs root"]
fn a_hundred_jobs_killed_at_any_moment_leave_nothing() {
    let program = rank::program(|node| {
        loop {
            checked_sum(&node.world(), 1000)?;
            std::thread::sleep(Duration::from_millis(1));
        }
    });
    let (host, files) = (Host::isolated("host", Ipv4Addr::LOCALHOST), tempfile::tempdir().unwrap());
    let start = |job: Cmd| {
        let job = job.env("TMPDIR", files.path()).env("XDG_RUNTIME_DIR", files.path());
        with_mount(job, &format!("--bind {} /dev/shm", files.path().display())).on(&host).spawn()
    };
    let kill_all = || {
        let left = host.processes();
        for &pid in left.iter() {
            signal(pid, Signal::SIGKILL);
        }
        left.is_empty().then_some(())
    };
    for round in 0..100 {
        let job = start(noderun("-n 2").args(&program));
        // Some are sure to die with their segments mapped, however slowly they start.
        if round % 10 == 0 {
            job.until("a segment", || host.processes().into_iter().any(has_segments).then_some(()));
        }
        std::thread::sleep(Duration::from_micros(round * 61_803 % 100_000));
        job.signal(Signal::SIGKILL);
        eventually("the job's end", DEADLINE, kill_all);
    }

    // A segment has no name, so only a file, a socket or a process could keep one.
    assert_eq!(files.path().read_dir().unwrap().count(), 0);
    eventually("no sockets", DEADLINE, || (host.sh("ss -Hax").is_empty()).then_some(()));
    start(noderun("-n 2 bench --sizes 64K")).wait().succeeds();
}
