//! What a child does between fork and exec.

#![allow(unsafe_code)]

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use nix::unistd::Pid;

/// The limit on open files that the launcher was started with, and that its children get.
#[derive(Clone, Copy)]
pub(super) struct FileLimit {
    soft: u64,
    hard: u64,
}

impl FileLimit {
    /// Raises this process's limit: it holds several descriptors for each child.
    pub(super) fn raise() -> io::Result<Self> {
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
        Ok(Self { soft, hard })
    }
}

/// Starts a child in a process group of its own, to be killed if the calling thread ends.
pub(super) fn spawn(mut command: Command, files: FileLimit) -> io::Result<Child> {
    let launcher = Pid::this();
    let prepare = move || {
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        if Pid::parent() != launcher {
            return Err(Errno::ESRCH.into());
        }
        Ok(setrlimit(Resource::RLIMIT_NOFILE, files.soft, files.hard)?)
    };
    // SAFETY: `prepare` makes system calls only: it takes no lock and allocates nothing.
    unsafe { command.process_group(0).pre_exec(prepare) }.spawn()
}
