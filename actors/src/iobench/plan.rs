//! What a sweep is asked to do, and the limits that hold on any host.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::lane::Shape;
use super::{Direction, Engine, Setting, SweepError, refuse};

pub(super) const MAX_SETTINGS: usize = 4096;
const MAX_QUEUE_DEPTH: u32 = 4096;
const MAX_LANES: u64 = 1024;
const MAX_REQUEST_BYTES: u64 = 1 << 30;
const MAX_IO_SIZE: u64 = 1 << 44;
const MAX_LOOPS: u32 = 1000;
const MAX_REPEATS: u32 = 100;
/// How many of the best settings are measured again.
pub(super) const LEADERS: usize = 4;

/// A sweep: every setting is timed reading, then every setting writing.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Plan {
    /// A folder on the drive to measure, as the sweeping host sees it. The data files have no
    /// names, so nothing ever appears in it.
    pub dir: PathBuf,
    /// Folders on further drives, to be measured together with `dir`. The workers of a run take
    /// the folders in turn, so each setting's `threads` must be a multiple of their number.
    #[serde(default)]
    pub more_dirs: Vec<PathBuf>,
    /// What to try, in order. By default, DeepSpeed's 24 settings.
    pub settings: Vec<Setting>,
    /// Bytes that each worker moves in one loop. By default 400 MiB.
    pub io_size: u64,
    /// Transfers in a run. By default 1.
    pub loops: u32,
    /// Whether to time reads. On by default.
    pub read: bool,
    /// Whether to time writes. On by default.
    pub write: bool,
    /// The engine to insist on. By default, io_uring where it is allowed and `pread` elsewhere.
    pub engine: Option<Engine>,
    /// Whether to ask for direct I/O, which bypasses the page cache. On by default.
    pub direct: bool,
    /// Whether to drop the data file from the page cache before each read. On by default.
    pub evict: bool,
    /// Whether to check every byte of the data after each run, outside its timing.
    pub verify: bool,
    /// How many more times the four best settings are measured. By default 3.
    pub repeats: u32,
    /// How long the drive may stay silent before the sweep fails. By default 5 minutes.
    pub stall_timeout: Duration,
}

impl Plan {
    /// The default sweep of `dir`.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self {
            dir: dir.into(),
            more_dirs: Vec::new(),
            settings: Setting::default_space(),
            io_size: 400 << 20,
            loops: 1,
            read: true,
            write: true,
            engine: None,
            direct: true,
            evict: true,
            verify: false,
            repeats: 3,
            stall_timeout: Duration::from_secs(300),
        }
    }

    /// The number of runs, repeats included.
    pub fn total_runs(&self) -> usize {
        (self.settings.len() + self.leaders() * self.repeats as usize) * self.directions().count()
    }

    pub(super) fn dirs(&self) -> impl Iterator<Item = &Path> + Clone {
        std::iter::once(&self.dir).chain(&self.more_dirs).map(PathBuf::as_path)
    }

    /// A lone setting has no rival, and is not measured again.
    pub(super) fn leaders(&self) -> usize {
        if self.settings.len() > 1 { self.settings.len().min(LEADERS) } else { 0 }
    }

    pub(super) fn directions(&self) -> impl Iterator<Item = Direction> + use<> {
        let read = self.read.then_some(Direction::Read);
        read.into_iter().chain(self.write.then_some(Direction::Write))
    }

    /// Once this has passed, arithmetic on the plan's numbers cannot overflow or divide by zero.
    pub(super) fn check_limits(&self) -> Result<(), SweepError> {
        if !self.read && !self.write {
            refuse!("both reads and writes are turned off; leave one of them on");
        }
        if let Some(dir) = self.dirs().find(|dir| dir.to_str().is_none()) {
            refuse!("the name {dir:?} is not UTF-8; sweep it through a symbolic link");
        }
        within("the number of settings", self.settings.len() as u64, 1, MAX_SETTINGS as u64)?;
        within("io_size", self.io_size, 1, MAX_IO_SIZE)?;
        within("loops", self.loops.into(), 1, MAX_LOOPS.into())?;
        within("repeats", self.repeats.into(), 0, MAX_REPEATS.into())?;
        let mut seen = BTreeSet::new();
        for setting in &self.settings {
            within("queue_depth", setting.queue_depth.into(), 1, MAX_QUEUE_DEPTH.into())?;
            within("threads × io_parallel", setting.lanes(), 1, MAX_LANES)?;
            let folders = self.dirs().count();
            if !(setting.threads as usize).is_multiple_of(folders) {
                refuse!("{setting} cannot share its threads evenly among {folders} folders");
            }
            let request = Shape::request_bytes(setting, self.io_size);
            within("block_size", request, 1, MAX_REQUEST_BYTES)?;
            if !seen.insert(setting.key()) {
                refuse!("the setting {setting} is listed twice; list each once");
            }
        }
        Ok(())
    }

    /// Every request must start and end on a multiple of `alignment`.
    pub(super) fn check_alignment(&self, dir: &Path, alignment: u64) -> Result<(), SweepError> {
        let (dir, io_size) = (dir.display(), self.io_size);
        for Setting { block_size, io_parallel, .. } in &self.settings {
            if !block_size.bytes().is_multiple_of(alignment) {
                refuse!(
                    "block_size {block_size} is not aligned: requests in {dir} must be a multiple \
                     of {alignment} bytes"
                );
            }
            let step = alignment * u64::from(*io_parallel);
            if !io_size.is_multiple_of(step) {
                refuse!(
                    "an io_size of {io_size} bytes is not aligned: with io_parallel {io_parallel}, \
                     each equal slice must be a multiple of {alignment} bytes; try {}",
                    io_size.next_multiple_of(step)
                );
            }
        }
        Ok(())
    }
}

fn within(name: &str, value: u64, least: u64, most: u64) -> Result<(), SweepError> {
    if !(least..=most).contains(&value) {
        refuse!("{name} is {value}; it must be from {least} to {most}");
    }
    Ok(())
}
