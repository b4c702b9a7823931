//! A rank's profiling, from joining to finishing, as its variables ask.

use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use noderun_actors::System;
use noderun_actors::environment::new_run_dir;
use noderun_actors::profiling::carry::{Holding, RECORDS_FOLDER};
use noderun_actors::profiling::spool::Spool;
use noderun_actors::profiling::{Recorder, Settings, Station};
use parking_lot::Mutex;

use super::{Profile, Profiler, layer};
use crate::{Error, Result};

/// The most of its timeline that a killed rank loses.
const FLUSH_PERIOD: Duration = Duration::from_millis(200);

pub(crate) struct Session {
    pub(super) profiler: Profiler,
    running: Mutex<Option<Running>>,
}

struct Running {
    stop: mpsc::Sender<()>,
    writer: JoinHandle<()>,
    /// Where this rank's files go, unless only BytePS's timeline is wanted.
    folder: Option<PathBuf>,
    /// Present if no launcher will carry that folder.
    holding: Option<Holding>,
}

impl Session {
    /// Call it on the rank's own thread, once `system` has joined.
    pub(crate) fn start(system: &System) -> Result<Self> {
        let mut settings = Settings::from_env().map_err(Error::invalid)?;
        let station = system.profiling().clone();
        let running =
            (settings.on || settings.byteps.is_some()).then(|| Running::start(&station, &settings));
        // A recording that the program starts has no file to put a timeline in.
        settings.max_events = 0;
        let profiler = Profiler { station, settings: Arc::new(settings) };
        Ok(Self { profiler, running: Mutex::new(running.transpose()?) })
    }

    /// Completes and hands over this rank's profile. Trouble is logged, and ends no training.
    pub(crate) fn finish(&self) {
        let station = &self.profiler.station;
        station.recorder().stop();
        let Some(Running { stop, writer, folder, holding }) = self.running.lock().take() else {
            return;
        };
        drop(stop);
        let _ = writer.join();
        let Some(folder) = folder else { return };
        if let Some(gathered) = station.finish()
            && let Err(error) = Profile::new(station, gathered).save(folder.join(RECORDS_FOLDER))
        {
            tracing::warn!("cannot save the profile's node records: {error}");
        }
        if let Some(holding) = holding
            && let Err(why) = holding.finish(&|| false)
        {
            tracing::warn!("this rank's trace stays in {}: {why}", holding.folder().display());
        }
    }
}

impl Running {
    fn start(station: &Arc<Station>, settings: &Settings) -> Result<Self> {
        let recorder = station.recorder().clone();
        recorder.start_byteps(settings, station.local_rank());
        let (mut folder, mut holding) = (None, None);
        if settings.on {
            station.start(settings);
            holding = settings.dir.is_none().then(|| hold(station, settings)).flatten();
            let held = holding.as_ref().map(|holding| holding.rank_folder(station.subject().rank));
            folder = settings.dir.clone().or(held);
        }
        layer::attach(&recorder);
        let spool =
            folder.as_ref().map(|folder| Spool::open(folder, &station.subject(), recorder.clone()));
        let (stop, stopped) = mpsc::channel();
        let writer = thread::Builder::new()
            .name("noderun-profile".into())
            .spawn(move || write_until(&stopped, &recorder, spool))
            .map_err(|cause| {
                Error::invalid(format!("cannot start the profile's thread: {cause}"))
            })?;
        Ok(Self { stop, writer, folder, holding })
    }
}

fn hold(station: &Arc<Station>, settings: &Settings) -> Option<Holding> {
    let (roster, rank) = (station.node().roster()?, station.subject().rank);
    let default = || new_run_dir("profile", roster.founded_unix_s, roster.job);
    let run_dir = settings.run_dir.clone().unwrap_or_else(default);
    let holding = Holding::open(station.clone(), &run_dir, rank..rank + 1);
    holding
        .inspect_err(|cause| tracing::warn!("no profile is kept: {}: {cause}", run_dir.display()))
        .ok()
}

fn write_until(stopped: &mpsc::Receiver<()>, recorder: &Recorder, mut spool: Option<Spool>) {
    while stopped.recv_timeout(FLUSH_PERIOD) == Err(mpsc::RecvTimeoutError::Timeout) {
        spool.iter_mut().for_each(Spool::flush);
        recorder.save_byteps(false);
    }
    recorder.save_byteps(true);
    spool.into_iter().for_each(Spool::close);
}
