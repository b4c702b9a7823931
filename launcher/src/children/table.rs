//! The children as other threads see them, for `noderun status`.

use std::collections::BTreeMap;
use std::sync::Arc;

use nix::unistd::{Pid, SysconfVar, sysconf};
use noderun_actors::ExitStatus;
use noderun_actors::worker::status::{Process, State};
use parking_lot::Mutex;

use super::procfs::Stat;

/// The latest process of each of a launcher's ranks.
#[derive(Clone, Debug, Default)]
pub struct ProcessTable(Arc<Mutex<BTreeMap<usize, Process>>>);

impl ProcessTable {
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

    pub(super) fn running_ranks(&self) -> Vec<usize> {
        let table = self.0.lock();
        table.values().filter(|it| it.state == State::Running).map(|it| it.rank).collect()
    }

    pub(super) fn started(&self, rank: usize, pid: u32) {
        let mut table = self.0.lock();
        let restarts = table.get(&rank).map_or(0, |before| before.restarts + 1);
        table
            .insert(rank, Process { rank, pid, state: State::Running, cpu_seconds: 0.0, restarts });
    }

    pub(super) fn ended(&self, rank: usize, status: ExitStatus) {
        if let Some(process) = self.0.lock().get_mut(&rank) {
            process.state = State::Exited(status.as_shell_reports());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_shows_its_latest_process() {
        let table = ProcessTable::default();
        table.started(3, 1);
        table.ended(3, ExitStatus::Signal(9));
        assert_eq!(table.snapshot()[0].state, State::Exited(137));
        table.started(3, std::process::id());
        let [process] = &table.snapshot()[..] else { panic!("one rank, one row") };
        assert_eq!((process.pid, process.restarts), (std::process::id(), 1));
        assert!(!matches!(process.state, State::Exited(_) | State::Stopped));
    }
}
