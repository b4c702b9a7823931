//! A whole sweep, on the calling thread: reads, then writes, then the leaders again.

use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::lane::{Control, Pass};
use super::run::Trial;
use super::scratch::Scratch;
use super::{Direction, Plan, Ranking, Run, Setting, Speed, Storage, SweepError, rank};

/// One step of a sweep's results.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Finding {
    /// A setting's first run in one direction.
    Run(Run),
    /// A later measurement.
    Repeat {
        /// The index of the first run.
        run: usize,
        /// The new speed.
        gib_per_s: f64,
    },
}

/// What one host's sweep has found.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The engine, and whether the figures are a drive's.
    pub storage: Storage,
    /// Every setting's run in each direction, in the order they were made.
    pub runs: Vec<Run>,
}

impl Report {
    /// The settings from best to worst.
    pub fn ranking(&self) -> Ranking {
        rank(self.runs.iter().map(|run| Speed {
            direction: run.direction,
            setting: &run.setting,
            gib_per_s: run.gib_per_s(),
            repeats: &run.repeats,
        }))
    }

    /// The number of runs made so far, repeats included.
    pub fn runs_done(&self) -> usize {
        self.runs.iter().map(|run| 1 + run.repeats.len()).sum()
    }
}

impl Finding {
    /// Adds this to the report of its sweep.
    pub fn add_to(self, report: &mut Report) {
        match self {
            Self::Run(run) => report.runs.push(run),
            Self::Repeat { run, gib_per_s } => {
                if let Some(run) = report.runs.get_mut(run) {
                    run.repeats.push(gib_per_s);
                }
            }
        }
    }
}

pub struct Sweep<'a> {
    pub plan: &'a Plan,
    pub storage: &'a Storage,
    pub control: &'a Control,
}

impl Sweep<'_> {
    /// Makes every run, and hands each result to `found` at once.
    pub fn run(&self, mut found: impl FnMut(Finding)) -> Result<(), SweepError> {
        let mut report = Report { storage: self.storage.clone(), runs: Vec::new() };
        for direction in self.plan.directions() {
            self.series(direction, self.plan.settings.iter(), |run| {
                found(Finding::Run(run.clone()));
                report.runs.push(run);
            })?;
        }
        let places = report.ranking().places;
        let leaders = places.iter().take(self.plan.leaders()).map(|place| &place.setting);
        for direction in self.plan.directions() {
            // They take turns, so that a drive that slows as it warms or fills favours none.
            let turns = (0..self.plan.repeats).flat_map(|_| leaders.clone());
            self.series(direction, turns, |repeat| {
                let same = |run: &Run| run.direction == direction && run.setting == repeat.setting;
                if let Some(run) = report.runs.iter().position(same) {
                    found(Finding::Repeat { run, gib_per_s: repeat.gib_per_s() });
                }
            })?;
        }
        Ok(())
    }

    fn series<'s>(
        &self,
        direction: Direction,
        settings: impl Iterator<Item = &'s Setting>,
        mut measured: impl FnMut(Run),
    ) -> Result<(), SweepError> {
        let mut sources = Vec::new();
        for setting in settings {
            let run = match direction {
                Direction::Read => self.read(setting, &mut sources),
                Direction::Write => self.write(setting),
            };
            measured(run.map_err(|cause| self.explain(direction, setting, &cause))?);
        }
        Ok(())
    }

    /// The readers of a series share one file in each folder, which the first run makes.
    fn read(&self, setting: &Setting, sources: &mut Vec<Scratch>) -> io::Result<Run> {
        for dir in self.plan.dirs().skip(sources.len()) {
            sources.push(self.filled_file(dir)?);
        }
        if self.plan.evict {
            sources.iter().try_for_each(Scratch::evict)?;
        }
        let trial = self.trial(setting, Direction::Read, sources);
        let run = trial.measure()?;
        self.verify(trial)?;
        Ok(run)
    }

    /// Each worker gets a new file: overwriting can be faster than writing.
    fn write(&self, setting: &Setting) -> io::Result<Run> {
        let dirs = self.plan.dirs().cycle().take(setting.threads as usize);
        let files = dirs.map(|dir| self.empty_file(dir)).collect::<io::Result<Vec<_>>>()?;
        let trial = self.trial(setting, Direction::Write, &files);
        let run = trial.measure()?;
        for scratch in &files {
            scratch.file.sync_all()?;
            scratch.evict()?;
        }
        self.verify(trial)?;
        Ok(run)
    }

    fn verify(&self, trial: Trial) -> io::Result<()> {
        if self.plan.verify {
            Trial { pass: Pass::Verify, loops: 1, ..trial }.measure()?;
        }
        Ok(())
    }

    fn empty_file(&self, dir: &Path) -> io::Result<Scratch> {
        let scratch = Scratch::create(dir, self.plan.io_size)?;
        if self.storage.o_direct {
            scratch.bypass_cache()?;
        }
        Ok(scratch)
    }

    /// Really written, since blocks that are only reserved read as zeros without any I/O.
    fn filled_file(&self, dir: &Path) -> io::Result<Scratch> {
        let scratch = self.empty_file(dir)?;
        let setting = Setting { queue_depth: 4, overlap_events: true, ..Setting::default() };
        let trial = self.trial(&setting, Direction::Write, std::slice::from_ref(&scratch));
        Trial { loops: 1, ..trial }.measure()?;
        scratch.file.sync_all()?;
        Ok(scratch)
    }

    fn trial<'t>(
        &'t self,
        setting: &'t Setting,
        direction: Direction,
        files: &'t [Scratch],
    ) -> Trial<'t> {
        let Plan { io_size, loops, .. } = *self.plan;
        let (engine, control) = (self.storage.engine, self.control);
        Trial { engine, setting, pass: Pass::Move(direction), files, io_size, loops, control }
    }

    fn explain(&self, direction: Direction, setting: &Setting, cause: &io::Error) -> SweepError {
        let advice = match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                "; free some space, or lower io_size"
            }
            io::ErrorKind::InvalidData => {
                "; check the drive and the host's memory before trusting them with data"
            }
            _ => "",
        };
        SweepError::Failed(format!("the run {direction}_{setting} failed: {cause}{advice}"))
    }
}
