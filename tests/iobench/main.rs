//! Storage sweeps, through the real binary and through the library.

mod faults;
mod hosts;
mod library;
mod mechanics;
mod nvme_tune;
mod summary;
#[path = "../support/mod.rs"]
mod support;
mod sweep;

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use support::{Cmd, Running, noderun};

/// A working folder that holds `space.json`, and a folder `drive` with one file of the user's.
struct Site(TempDir);

impl Site {
    const USERS_FILE: &str = "drive/_aio_bench_read_io/random_1MB.pt";

    fn new(space: &str) -> Self {
        // Unlike /tmp, the build folder is seldom held in memory.
        let site = Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        site.write("space.json", space);
        site.write(Self::USERS_FILE, "precious");
        site
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.0.path().join(relative)
    }

    fn write(&self, relative: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(relative).parent().unwrap()).unwrap();
        fs::write(self.path(relative), bytes).unwrap();
    }

    #[track_caller]
    fn read(&self, relative: &str) -> String {
        fs::read_to_string(self.path(relative)).expect(relative)
    }

    fn noderun(&self, args: &str) -> Cmd {
        noderun(args).dir(self.0.path())
    }

    /// A sweep of `drive` over `space.json`, with its report in `run`.
    fn sweep(&self, args: &str) -> Cmd {
        self.noderun("iobench --nvme_dir drive --sweep_config space.json --run-dir run")
            .args(args.split_whitespace())
    }

    #[track_caller]
    fn assert_drive_untouched(&self) {
        assert_eq!(names(&self.path("drive")), ["_aio_bench_read_io"]);
        assert_eq!(names(&self.path("drive/_aio_bench_read_io")), ["random_1MB.pt"]);
        assert_eq!(self.read(Self::USERS_FILE), "precious");
    }
}

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// The number on a log's line `label = number unit`.
#[track_caller]
fn logged(log: &str, label: &str) -> f64 {
    let rest = log.lines().find_map(|line| line.strip_prefix(label)?.strip_prefix(" = "));
    rest.expect(label).split(' ').next().unwrap().parse().unwrap()
}

/// Waits until rank 0 has I/O threads, and returns its process id.
#[track_caller]
fn await_io(running: &Running) -> u32 {
    let pid = running.rank_pid(0);
    running.until("an I/O thread", || has_io_thread(pid).then_some(pid))
}

fn has_io_thread(pid: u32) -> bool {
    let mut threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads.any(|thread| {
        fs::read(thread.path().join("comm")).is_ok_and(|name| name == b"iobench-lane\n")
    })
}
