//! Bad input, forbidden engines, caches, full disks and interruptions.

use std::fs::File;
use std::io::{self, Read};

use nix::errno::Errno;
use nix::sys::signal::Signal;

use crate::support::{Cmd, forbidding};
use crate::{Site, await_io};

#[test]
fn bad_input_is_refused_before_anything_runs() {
    for (space, args, expected) in [
        (r#"{"blocksize": ["4K"]}"#, "", r#"space.json: "blocksize" is not a key"#),
        (r#"{"threads": [1,]}"#, "", "line 1 column"),
        (r#"{"block_size": ["4K", 1000]}"#, "", "block_size 1000 is not aligned"),
        (r#"{"io_parallel": [2, 3]}"#, "--io_size 1M", "with io_parallel 3"),
        (r#"{"queue_depth": [4097]}"#, "", "from 1 to 4096"),
        (r#"{"threads": [64], "io_parallel": [32]}"#, "", "from 1 to 1024"),
        (r#"{"threads": [1024]}"#, "--io_size 16000G", "of free space"),
        (
            r#"{"threads": [512], "block_size": ["64M"], "queue_depth": [16]}"#,
            "--io_size 1G --no_write --engine pread",
            "lower queue_depth",
        ),
        (r#"{"single_submit": [true]}"#, "--engine tokio-uring", "cannot submit requests singly"),
        ("{}", "--io_size 17179869183G", "io_size is"),
        ("{}", "--io_size 0", "above 0"),
        ("{}", "--loops 0", "loops is 0"),
        ("{}", "--no_read --no_write", "leave one of them on"),
        ("{}", "--log_dir space.json/logs", "cannot write logs"),
    ] {
        let site = Site::new(space);
        site.sweep(args).run().exits(2).stderr_has(expected);
        assert!(!site.path("_aio_bench_logs").exists());
        site.assert_drive_untouched();
    }
    let site = Site::new("{}");
    site.noderun("iobench").run().exits(2).stderr_has("--nvme-dir");
    site.noderun("iobench --nvme_dir typo").run().exits(2).stderr_has("cannot sweep typo");
    site.noderun("iobench --nvme_dir space.json").run().exits(2).stderr_has("Not a directory");
    site.sweep("")
        .under(["sh", "-c", r#"ulimit -f 4096 && exec "$@""#, "sh"])
        .run()
        .exits(2)
        .stderr_has("ulimit -f");
}

#[test]
fn a_forbidden_io_uring_is_replaced_unless_it_was_asked_for() {
    use nix::libc::{SYS_io_uring_enter, SYS_io_uring_setup};
    let filters = [
        (SYS_io_uring_setup, Errno::EPERM),
        (SYS_io_uring_setup, Errno::ENOSYS),
        (SYS_io_uring_enter, Errno::EPERM),
    ];
    for (call, answer) in filters {
        forbidding(call, answer, || {
            let site = Site::new(r#"{"queue_depth": [4], "block_size": ["64K"]}"#);
            let rows = site.sweep("--io_size 1M --verify --json").run().succeeds().json();
            assert_eq!([&rows[0]["engine"], &rows[1]["engine"]], ["pread", "pread"]);
            let reason = rows[2]["fallback"].as_str().unwrap();
            assert!(call == SYS_io_uring_enter || reason.contains(answer.desc()), "{reason}");
            let log =
                "_aio_bench_logs/_aio_bench_read_logs/read_block_sequential_t1_p1_d4_bs64K.txt";
            assert!(
                site.read(log).contains(reason) && site.read("run/report.html").contains(reason)
            );
            for engine in ["--engine io_uring", "--engine tokio_uring"] {
                site.sweep(engine).run().exits(2).stderr_has(reason);
            }
        });
    }
}

#[track_caller]
fn assert_labelled_cached(site: &Site, sweep: Cmd, reason: &str) {
    let rows = sweep.clone().arg("--json").run().succeeds().stderr_has(reason).json();
    assert_eq!([&rows[0]["direct"], &rows[1]["direct"]], [false, false]);
    assert!(rows[2]["cached"].as_str().unwrap().contains(reason));
    sweep.run().succeeds().stdout_has("cached, and not a drive's speed");
    assert!(site.read("run/report.html").contains("cached reads"));
}

#[test]
fn figures_from_the_page_cache_say_so() {
    let site = Site::new("{}");
    assert_labelled_cached(
        &site,
        site.sweep("--io_size 1M --no-direct"),
        "direct I/O was turned off",
    );
}

/// `sweep`, with `drive` covered by a file system that only it can see.
fn mounted(sweep: Cmd, mount: &str) -> Cmd {
    sweep.under([
        "unshare",
        "--mount",
        "sh",
        "-c",
        &format!(r#"mount {mount} drive && exec "$@""#),
        "sh",
    ])
}

#[test]
#[ignore = "needs root, to mount"]
fn file_systems_that_ignore_or_refuse_direct_io_are_labelled_cached() {
    let site = Site::new("{}");
    let on = |mount| mounted(site.sweep("--io_size 1M --verify"), mount);
    // Before Linux 6.6, tmpfs refuses the flag too.
    assert_labelled_cached(&site, on("-t tmpfs none"), "the file system");
    assert_labelled_cached(&site, on("-t ramfs none"), "refuses direct I/O");
}

#[test]
#[ignore = "needs root, loop devices and mkfs.ext4"]
fn the_probe_finds_a_drives_alignment_and_a_cache_that_hides_behind_direct_io() {
    let site = Site::new("{}");
    File::create(site.path("image")).unwrap().set_len(64 << 20).unwrap();
    let on = |device_options: &str, mount_options: &str| {
        // A device that is detached while mounted goes when its mount namespace does.
        let script = format!(
            r#"device=$(losetup --find --show {device_options} image); mkfs.ext4 -qF "$device" >&2
               mount -o {mount_options} "$device" drive; losetup --detach "$device"; exec "$@""#
        );
        site.sweep("--io_size 1M").under(["unshare", "--mount", "sh", "-ec", &script, "sh"])
    };
    let drive = "--direct-io=on --sector-size 4096";
    assert_eq!(on(drive, "defaults").arg("--json").run().succeeds().json()[0]["direct"], true);
    assert_labelled_cached(&site, on(drive, "data=journal"), "accepts direct I/O but uses");
    assert_labelled_cached(&site, on("--direct-io=off", "defaults"), "the loop device");
    site.write("space.json", r#"{"block_size": [512]}"#);
    on(drive, "defaults").run().exits(2).stderr_has("a multiple of 4096 bytes");
}

#[test]
#[ignore = "needs root, to mount"]
fn space_is_checked_first_and_a_disk_that_fills_later_stops_the_sweep() {
    let site = Site::new(r#"{"threads": [2], "block_size": ["64K"], "queue_depth": [1, 2, 3, 4]}"#);
    let small = |args| mounted(site.sweep(args), "-t tmpfs -o size=16M none");
    small("--io_size 9M").run().exits(2).stderr_has("needs 18 MiB in drive, which has only 16 MiB");

    let running = small("--io_size 6M --loops 200 --repeats 100").spawn();
    let rank = await_io(&running);
    let mut filler = File::create(format!("/proc/{rank}/cwd/drive/filler")).unwrap();
    crate::support::eventually("the disk to fill", crate::support::DEADLINE, || {
        let _ = io::copy(&mut io::repeat(7).take(16 << 20), &mut filler);
        (filler.metadata().unwrap().len() > 4 << 20).then_some(())
    });
    running
        .wait()
        .exits(1)
        .stderr_has("No space left")
        .stderr_has("write_block_sequential_t2")
        .leaves_nothing();
    assert!(
        site.path("_aio_bench_logs/_aio_bench_read_logs/read_block_sequential_t2_p1_d4_bs64K.txt")
            .exists()
    );
}

#[test]
fn neither_an_interrupt_nor_a_kill_leaves_a_file() {
    for (signal, status) in [(Signal::SIGINT, 130), (Signal::SIGKILL, 137)] {
        let site = Site::new(r#"{"block_size": ["4K"], "threads": [2]}"#);
        let running = site.sweep("--io_size 16M --loops 1000 --no_read").spawn();
        await_io(&running);
        running.signal(signal);
        running.wait().exits(status).leaves_nothing();
        site.assert_drive_untouched();
    }
}
