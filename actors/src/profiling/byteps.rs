//! The `comm.json` timeline that BytePS's `BYTEPS_TRACE_*` variables ask for.

use std::collections::HashMap;
use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::path::PathBuf;

use serde_json::json;

use super::timeline::Micros;
use crate::files;

const MAX_TENSORS: usize = 65_536;

pub(super) struct CommTimeline {
    folder: PathBuf,
    pub(super) steps: RangeInclusive<u64>,
    max_transfers: u64,
    /// Stands in for the step in a program that marks none, as in BytePS.
    calls_by_tensor: HashMap<String, u64>,
    transfers: Vec<Transfer>,
    /// Whether a step beyond the window has begun.
    pub(super) is_complete: bool,
}

pub(super) struct Transfer {
    pub(super) tensor: String,
    pub(super) start_unix_ns: i64,
    pub(super) length_ns: i64,
    pub(super) wait_ns: i64,
}

impl CommTimeline {
    pub(super) fn new(folder: PathBuf, steps: RangeInclusive<u64>, max_transfers: u64) -> Self {
        let (calls_by_tensor, transfers) = (HashMap::new(), Vec::new());
        Self { folder, steps, max_transfers, calls_by_tensor, transfers, is_complete: false }
    }

    pub(super) fn add(&mut self, step: Option<u64>, transfer: Transfer) {
        let step = step.or_else(|| self.count_call(&transfer.tensor));
        let has_room = (self.transfers.len() as u64) < self.max_transfers;
        if has_room && step.is_some_and(|step| self.steps.contains(&step)) {
            self.transfers.push(transfer);
        }
    }

    fn count_call(&mut self, tensor: &str) -> Option<u64> {
        if self.calls_by_tensor.len() < MAX_TENSORS && !self.calls_by_tensor.contains_key(tensor) {
            self.calls_by_tensor.insert(tensor.to_owned(), 0);
        }
        let calls = self.calls_by_tensor.get_mut(tensor)?;
        *calls += 1;
        Some(*calls)
    }

    /// Writes `comm.json`, and warns if it cannot: a profile never ends training.
    pub(super) fn save(&self) {
        let path = self.folder.join("comm.json");
        let saved = std::fs::create_dir_all(&self.folder)
            .and_then(|()| files::write_with(&path, files::ORDINARY, |file| self.write(file)));
        if let Err(error) = saved {
            tracing::warn!("cannot write {}: {error}; check BYTEPS_TRACE_DIR", path.display());
        }
    }

    fn write(&self, out: &mut impl Write) -> io::Result<()> {
        write!(out, r#"{{"traceEvents":["#)?;
        let mut separator = "";
        for Transfer { tensor, start_unix_ns: start, length_ns, wait_ns } in &self.transfers {
            let process = format!("Comm.{tensor}");
            for (stage, tid, ts, dur) in [
                ("", "total", *start, *length_ns),
                (".WAIT", "0", *start, *wait_ns),
                (".TRANSFER", "0", start + wait_ns, length_ns - wait_ns),
            ] {
                let name = format!("{process}{stage}");
                let (name, pid, ts, dur) = (json!(name), json!(process), Micros(ts), Micros(dur));
                write!(
                    out,
                    "{separator}\n{{\"ph\":\"X\",\"cat\":\"Comm\",\"name\":{name},\"pid\":{pid},\
                     \"tid\":\"{tid}\",\"ts\":{ts},\"dur\":{dur},\"args\":{{\"name\":{pid}}}}}"
                )?;
                separator = ",";
            }
        }
        writeln!(out, "\n],\"displayTimeUnit\":\"ms\"}}")
    }
}
