//! Finds and signals the processes that a test started.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{DEADLINE, poll};

/// Every command gets its own value of this variable, and its descendants inherit it.
pub(super) const MARK: &str = "STARTED_BY_TEST";

/// The live processes that descend from the command with this mark, orphans included.
pub(super) fn marked(mark: &str) -> Vec<u32> {
    let wanted = format!("{MARK}={mark}");
    let carries_mark = |pid: &u32| {
        let variables = std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        variables.split(|&byte| byte == 0).any(|variable| variable == wanted.as_bytes())
    };
    let entries = std::fs::read_dir("/proc").unwrap().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(carries_mark).collect()
}

/// Kills those processes, and waits until their ports and files are free.
pub(super) fn kill_marked(mark: &str) {
    // A zombie keeps its files for as long as it has another thread.
    let threads = |pid| std::fs::read_dir(format!("/proc/{pid}/task")).map_or(0, Iterator::count);
    let mut dying = Vec::new();
    poll(DEADLINE, || {
        let found = marked(mark);
        // All are stopped first, so that none sees another die and begins to say goodbye.
        for step in [Signal::SIGSTOP, Signal::SIGKILL] {
            for &pid in found.iter().rev() {
                signal(pid, step);
            }
        }
        dying.retain(|&pid| is_alive(pid) || threads(pid) > 1);
        dying.extend(found);
        dying.is_empty().then_some(())
    });
}

/// Whether the process exists and is no zombie.
pub fn is_alive(pid: u32) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit_once(") ").is_some_and(|(_, rest)| !rest.starts_with(['Z', 'X']))
}

/// Signals a process that the test started. One that has already gone is no error.
pub fn signal(pid: u32, signal: Signal) {
    let _ = kill(Pid::from_raw(pid as i32), signal);
}
