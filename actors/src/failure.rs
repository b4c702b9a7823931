//! Why a job ends, or loses a member.

use std::fmt;
use std::time::Duration;

use nix::sys::signal::Signal;
use noderun_transport::NodeId;
use serde::{Deserialize, Serialize};

use crate::units::show_duration;

/// A cause, as a value that travels: every member reports the same first one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Failure {
    /// The options, the secret or the ports are wrong. No rank has started.
    #[error("{0}")]
    Setup(String),
    /// The members did not come together.
    #[error("{0}")]
    Join(String),
    /// A rank's process failed.
    #[error("rank {rank} on {host} {exit}")]
    Exited {
        /// The rank.
        rank: usize,
        /// Its host.
        host: String,
        /// How it ended.
        exit: Exit,
    },
    /// A member is gone, and nobody saw it exit with an error.
    #[error("{who} {how}")]
    Lost {
        /// Who is gone, as far as that is known.
        members: Vec<NodeId>,
        /// The same in words, as "rank 2 on gpu07".
        who: String,
        /// The ranks that went with it.
        ranks: Vec<usize>,
        /// What was seen.
        how: Loss,
    },
    /// Ranks disagree on a call.
    #[error("{message}")]
    Mismatch {
        /// The call's number in its group.
        call: u64,
        /// What they disagree on.
        field: String,
        /// Those that differ from the most.
        ranks: Vec<usize>,
        /// Who passed what, and where.
        message: String,
    },
    /// A call passed its deadline.
    #[error("{message}")]
    Timeout {
        /// Those that were waited for.
        ranks: Vec<usize>,
        /// The call, and what they were doing.
        message: String,
    },
    /// Too few ranks are left to go on.
    #[error("{message}")]
    Shortage {
        /// How many, and what became of the others.
        message: String,
        /// The exit status of the first rank that failed for good, or 1.
        status: i32,
    },
    /// A launcher was told to stop.
    #[error("the launcher on {host} got {}", signal_name(*signal))]
    Interrupted {
        /// Its host.
        host: String,
        /// The signal's number.
        signal: i32,
    },
    /// A job with a range of hosts makes way for the same job with another host.
    #[error("a launcher on {host} has come to join")]
    Newcomer {
        /// That host.
        host: String,
    },
    /// A member met an error of its own in a call, and ended the job so that no peer waits for it.
    #[error("{who} failed: {error}")]
    Raised {
        /// The member, as "rank 2 on gpu07".
        who: String,
        /// What its call returned.
        error: String,
    },
    /// Anything else that stops the job.
    #[error("{0}")]
    Aborted(String),
}

/// How a member was lost.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Loss {
    /// No heartbeat came for this long.
    Silent(Duration),
    /// Its process has ended, as its host's kernel tells.
    Vanished,
    /// The rest of the sentence.
    Other(String),
}

/// How a rank's process ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// The process.
    pub pid: u32,
    /// Its status.
    pub status: ExitStatus,
    /// The end of its standard error, so that every host can show it.
    pub last_lines: Vec<String>,
}

/// A process's status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExitStatus {
    /// It exited with this code.
    Code(i32),
    /// This signal killed it.
    Signal(i32),
    /// The kernel killed it for lack of memory.
    OutOfMemory,
}

impl Failure {
    /// The same without a rank's output, which its message leaves out. A roster may list thousands.
    pub(crate) fn without_output(mut self) -> Self {
        if let Self::Exited { exit, .. } = &mut self {
            exit.last_lines.clear();
        }
        self
    }

    /// The exit status of a job that this ends.
    pub fn exit_status(&self) -> i32 {
        match self {
            Self::Setup(_) => 2,
            Self::Exited { exit, .. } => exit.status.as_shell_reports(),
            Self::Shortage { status, .. } => *status,
            Self::Interrupted { signal, .. } => signal.saturating_add(128),
            _ => 1,
        }
    }
}

impl ExitStatus {
    /// The code, or 128 plus the signal.
    pub fn as_shell_reports(self) -> i32 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => signal.saturating_add(128),
            Self::OutOfMemory => 128 + Signal::SIGKILL as i32,
        }
    }
}

impl Exit {
    /// Whether the process exited with code 0.
    pub fn is_success(&self) -> bool {
        self.status == ExitStatus::Code(0)
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "(pid {}) {}", self.pid, self.status)
    }
}

impl fmt::Display for ExitStatus {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Code(code) => write!(formatter, "exited with code {code}"),
            Self::Signal(signal) => write!(formatter, "was killed by {}", signal_name(signal)),
            Self::OutOfMemory => formatter.write_str("was killed by the kernel: out of memory"),
        }
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Silent(time) => write!(
                formatter,
                "sent no heartbeat for {}: it is frozen, cut off, or its host is down. If such \
                 pauses are normal here, raise --heartbeat-timeout",
                show_duration(*time)
            ),
            Self::Vanished => formatter.write_str("was killed or crashed; see its host's log"),
            Self::Other(text) => formatter.write_str(text),
        }
    }
}

fn signal_name(number: i32) -> String {
    Signal::try_from(number)
        .map_or_else(|_| format!("signal {number}"), |signal| signal.to_string())
}
