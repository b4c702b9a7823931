//! Appends a rank's timeline to a Chrome trace as it runs, so that a crash loses little of it.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Recorder;
use super::clock::{self, Reading};
use super::format::{Kind, Stamp};
use super::timeline::Event;
use crate::files;

/// The name of the metadata event whose `args` are a [`Status`]. The last one counts.
pub const STATUS_EVENT: &str = "noderun_status";

/// What may change about a rank while it runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// Its pipeline stage, if it has one.
    pub stage: Option<u64>,
    /// Events that found no room.
    pub dropped_events: u64,
}

/// An open trace file. After a failed write it warns once, and the job goes on without it.
pub struct Spool {
    recorder: Arc<Recorder>,
    path: PathBuf,
    file: Option<BufWriter<File>>,
    default_stage: Option<u64>,
    written: Status,
}

/// The rank that a trace describes.
pub struct Subject {
    /// The rank in the job.
    pub rank: usize,
    /// Its position among the ranks of its node.
    pub local_rank: usize,
    /// The number of ranks.
    pub world_size: usize,
    /// The rank's host.
    pub host: String,
    /// Its stage, unless the program states one.
    pub default_stage: Option<u64>,
}

impl Spool {
    /// Begins a trace in `folder`, beside any from the rank's earlier lives.
    pub fn open(folder: &Path, subject: &Subject, recorder: Arc<Recorder>) -> Self {
        let path = folder.join(format!("noderun-{}-{}.json", subject.rank, std::process::id()));
        let begun = std::fs::create_dir_all(folder).and_then(|()| begin(&path, subject));
        let (default_stage, written) = (subject.default_stage, Status::default());
        let mut spool = Self { recorder, path, file: None, default_stage, written };
        match begun {
            Ok(file) => spool.file = Some(file),
            Err(error) => spool.give_up(&error, 0),
        }
        spool
    }

    /// Writes what has happened since the last time.
    pub fn flush(&mut self) {
        let events = self.recorder.take_events();
        if let Err(error) = self.append(&events) {
            self.give_up(&error, events.len());
        }
    }

    /// Completes the file, which tells a reader that the rank ended in good order.
    pub fn close(mut self) {
        self.flush();
        let Some(file) = &mut self.file else { return };
        if let Err(error) = file.write_all(b"\n]}\n").and_then(|()| file.flush()) {
            self.give_up(&error, 0);
        }
    }

    fn append(&mut self, events: &[Event]) -> io::Result<()> {
        let Some(file) = &mut self.file else { return Ok(()) };
        events.iter().try_for_each(|event| event.write(file))?;
        let (stage, dropped_events) = self.recorder.stage_and_dropped();
        let status = Status { stage: stage.or(self.default_stage), dropped_events };
        // The count changes at every flush once the timeline is full; a doubling is news enough.
        let is_news =
            status.stage != self.written.stage || dropped_events / 2 >= self.written.dropped_events;
        if status != self.written && (is_news || !self.recorder.is_started()) {
            let args = serde_json::to_string(&status)?;
            write!(
                file,
                ",\n{{\"pid\":1,\"ph\":\"M\",\"name\":\"{STATUS_EVENT}\",\"args\":{args}}}"
            )?;
            self.written = status;
        }
        file.flush()
    }

    fn give_up(&mut self, error: &io::Error, lost_events: usize) {
        tracing::warn!(
            "cannot write {}: {error}; the job goes on, and this rank's timeline ends here",
            self.path.display()
        );
        self.file = None;
        self.recorder.abandon_timeline(lost_events);
    }
}

fn begin(
    path: &Path,
    Subject { rank, world_size, host, .. }: &Subject,
) -> io::Result<BufWriter<File>> {
    let mut options = File::options();
    let file = options.write(true).create(true).truncate(true).mode(files::PRIVATE).open(path)?;
    let mut file = BufWriter::with_capacity(1 << 16, file);
    let stamp = Stamp { host: host.clone(), clock: clock::identity(), ..Stamp::new(Kind::Rank) };
    let stamp = serde_json::to_string(&stamp)?;
    write!(
        file,
        "{{\"noderun\":{stamp},\n\
         \"distributedInfo\":{{\"rank\":{rank},\"world_size\":{world_size}}},\n\
         \"baseTimeNanoseconds\":{},\n\"traceEvents\":[\n\
         {{\"pid\":1,\"ph\":\"M\",\"name\":\"process_name\",\"args\":{{\"name\":\"noderun\"}}}}",
        Reading::now().epoch_ns
    )?;
    file.flush()?;
    Ok(file)
}
