//! How the error of a built-in job's rank reaches its launcher.
//!
//! Most errors are shared by all ranks. So a rank does not print its error, but writes it to a file
//! in its launcher's memory. The launcher reads the file once the rank has ended, and prints each
//! message once.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::{Deserialize, Serialize};

const VARIABLE: &str = "NODERUN_ERROR_FILE";

/// The error with which a rank of a built-in job ends.
#[derive(Serialize, Deserialize)]
pub struct RankError {
    /// The error and its causes, as they are to be printed.
    pub message: String,
    /// A call gave the rank the job's failure, which the launcher hears of by itself.
    pub is_job_failure: bool,
}

impl RankError {
    /// For a rank: hands the error to its launcher. If that fails, the rank must print it.
    pub fn write(&self) -> io::Result<()> {
        let path = std::env::var_os(VARIABLE).ok_or(io::ErrorKind::NotFound)?;
        std::fs::write(path, serde_json::to_vec(self)?)
    }
}

/// The launcher's end of one process's error file.
pub struct ErrorFile(File);

impl ErrorFile {
    /// Makes an empty file, and tells `command` where it is.
    pub fn create(command: &mut Command) -> io::Result<Self> {
        let (file, path) = memory_file()?;
        command.env(VARIABLE, path);
        Ok(Self(file))
    }

    pub fn read(self) -> Option<RankError> {
        serde_json::from_reader(io::BufReader::new(self.0)).ok()
    }
}

/// An empty file in this process's memory, and the path by which its children can open it.
pub fn memory_file() -> io::Result<(File, PathBuf)> {
    let file = File::from(memfd_create(c"error file", MFdFlags::MFD_CLOEXEC)?);
    let path = Path::new("/proc/self").canonicalize()?.join(format!("fd/{}", file.as_raw_fd()));
    Ok((file, path))
}
