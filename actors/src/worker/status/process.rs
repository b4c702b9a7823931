//! What a launcher tells of its ranks' processes.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Gives the latest process of each of a launcher's ranks, as it is now.
pub type ProcessList = Box<dyn Fn() -> Vec<Process> + Send + Sync>;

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
