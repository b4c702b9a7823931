//! The errors with which a built-in job's ranks end. Most are shared by all ranks, so each leaves
//! its own with the launcher, which says it once.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use nix::sys::memfd::{MFdFlags, memfd_create};
use noderun_actors::Exit;

/// Names the launcher's file, to which each rank may add a line: its number and its error, as JSON.
const VARIABLE: &str = "NODERUN_LAST_WORDS";
/// How much of an error travels to the other hosts.
const MAX_CARRIED_BYTES: usize = 4096;

/// For a rank: hands its error to the launcher, and says whether that worked.
pub fn leave(error: &str) -> bool {
    let append = || {
        let rank: usize = std::env::var("RANK").ok()?.parse().ok()?;
        let line = serde_json::to_string(&(rank, error)).ok()? + "\n";
        let mut file = File::options().append(true).open(std::env::var_os(VARIABLE)?).ok()?;
        file.write_all(line.as_bytes()).ok()
    };
    append().is_some()
}

/// The launcher's end.
pub struct LastWords {
    file: File,
    path: PathBuf,
    /// Read from the file, up to a line that is still being written.
    unfinished: Vec<u8>,
    /// By rank, the errors of processes whose exit has not been seen yet.
    pending: HashMap<usize, String>,
    /// Every distinct error, in the order they came.
    errors: Vec<String>,
    /// How many of those [`LastWords::news`] has given.
    told: usize,
}

impl LastWords {
    pub fn new() -> io::Result<Self> {
        let file = File::from(memfd_create(c"last words", MFdFlags::MFD_CLOEXEC)?);
        let path = Path::new("/proc/self").canonicalize()?.join(format!("fd/{}", file.as_raw_fd()));
        let (unfinished, pending, errors) = Default::default();
        Ok(Self { file, path, unfinished, pending, errors, told: 0 })
    }

    /// What tells a rank where to leave its error.
    pub fn variable(&self) -> (&'static str, &Path) {
        (VARIABLE, &self.path)
    }

    /// Takes in the errors that have come since the last call, and adds each to its rank's log.
    pub fn receive(&mut self, log_of: impl Fn(usize) -> Option<PathBuf>) {
        let _ = self.file.read_to_end(&mut self.unfinished);
        let whole = self.unfinished.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        let lines: Vec<u8> = self.unfinished.drain(..whole).collect();
        let lines = lines.split(|&byte| byte == b'\n');
        for (rank, error) in lines.flat_map(serde_json::from_slice::<(usize, String)>) {
            if let Some(Ok(mut log)) =
                log_of(rank).map(|log| File::options().append(true).open(log))
            {
                let _ = log.write_all(format!("noderun: error: {error}\n").as_bytes());
            }
            if !self.errors.contains(&error) {
                self.errors.push(error.clone());
            }
            self.pending.insert(rank, error);
        }
    }

    /// Puts the error of a rank that has ended, if it left one, in place of the end of its output.
    pub fn add_to(&mut self, exit: &mut Exit, rank: usize) {
        if let Some(mut error) = self.pending.remove(&rank) {
            error.truncate(error.floor_char_boundary(MAX_CARRIED_BYTES));
            exit.last_lines = error.lines().map(String::from).collect();
        }
    }

    /// The distinct errors that this has not given before.
    pub fn news(&mut self) -> &[String] {
        &self.errors[std::mem::replace(&mut self.told, self.errors.len())..]
    }
}
