//! The children as other threads see them, for `noderun status`.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use nix::unistd::{Pid, SysconfVar, sysconf};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::procfs::Stat;
use crate::ExitStatus;

/// The latest process of each of a launcher's ranks.
#[derive(Clone, Debug, Default)]
pub struct Table(Arc<Mutex<BTreeMap<usize, Process>>>);

/// One rank's process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Process {
    /// The rank in the job.
    pub rank: usize,
    /// The process id on its host.
    pub pid: u32,
    /// What its main thread is doing.
    pub state: State,
    /// The CPU time of a live process, over all its threads.
    pub cpu_seconds: f64,
    /// How many processes had this rank before.
    pub restarts: u32,
}

/// What the kernel says of a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    /// On a CPU, or waiting for one.
    Running,
    /// Waiting for an event.
    Sleeping,
    /// Waiting, beyond the reach of signals, for a disk or a driver.
    Blocked,
    /// Stopped by a signal or a debugger.
    Stopped,
    /// Ended with this status, as a shell gives it.
    Exited(i32),
}

impl Table {
    /// Every rank's process as it is now, in rank order.
    pub fn snapshot(&self) -> Vec<Process> {
        let ticks_per_second = sysconf(SysconfVar::CLK_TCK).ok().flatten().unwrap_or(100) as f64;
        let mut processes: Vec<_> = self.0.lock().values().cloned().collect();
        for process in processes.iter_mut().filter(|process| process.state == State::Running) {
            let Some(stat) = Stat::of(Pid::from_raw(process.pid as i32)) else { continue };
            process.cpu_seconds = stat.cpu_ticks as f64 / ticks_per_second;
            process.state = match stat.state {
                'R' => State::Running,
                'D' => State::Blocked,
                'T' | 't' => State::Stopped,
                _ => State::Sleeping,
            };
        }
        processes
    }

    pub(super) fn started(&self, rank: usize, pid: u32) {
        let mut table = self.0.lock();
        let restarts = table.get(&rank).map_or(0, |before| before.restarts + 1);
        table
            .insert(rank, Process { rank, pid, state: State::Running, cpu_seconds: 0.0, restarts });
    }

    pub(super) fn ended(&self, rank: usize, status: ExitStatus) {
        self.0
            .lock()
            .entry(rank)
            .and_modify(|process| process.state = State::Exited(status.as_shell_reports()));
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Running => f.write_str("running"),
            Self::Sleeping => f.write_str("sleeping"),
            Self::Blocked => f.write_str("blocked"),
            Self::Stopped => f.write_str("stopped"),
            Self::Exited(status) => write!(f, "exited ({status})"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_shows_its_latest_process() {
        let table = Table::default();
        table.started(3, 1);
        table.ended(3, ExitStatus::Signal(9));
        assert_eq!(table.snapshot()[0].state, State::Exited(137));
        table.started(3, std::process::id());
        let [process] = &table.snapshot()[..] else { panic!("one rank, one row") };
        assert_eq!((process.pid, process.restarts), (std::process::id(), 1));
        assert!(!matches!(process.state, State::Exited(_) | State::Stopped));
    }
}
