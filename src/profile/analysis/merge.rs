//! Writes many traces as one, in which each rank is a process and all share a clock.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::Path;

use noderun_actors::files;
use noderun_actors::profiling::format::{Kind, Stamp};
use noderun_actors::profiling::timeline::Micros;
use noderun_actors::units::show_size;
use parking_lot::Mutex;
use serde_json::json;
use serde_json::value::RawValue;

use super::sources::File;
use super::{Analysis, Rank, in_parallel};
use crate::profile::trace::{Event, Tracks, read, text};

/// Each thread appends to the file in pieces of this size.
const PIECE_BYTES: usize = 1 << 20;

impl Analysis {
    /// Reads the traces again, and replaces `path` with one Chrome trace of them all. Each rank is
    /// a process there, and times are on rank 0's clock. After an error the old file is intact.
    pub fn write_trace(&self, path: impl AsRef<Path>) -> io::Result<()> {
        self.check_space(path.as_ref())?;
        files::write_with(path.as_ref(), files::ORDINARY, |out| {
            let parts = self.write_header(out)?;
            let out = Mutex::new(out);
            let copied = in_parallel(&parts, |part| {
                let mut rewriter =
                    Rewriter { part, tracks: Tracks::default(), ids: HashMap::new() };
                let mut piece = Vec::new();
                read(&part.file.path, |event| {
                    rewriter.rewrite(event, &mut piece)?;
                    if piece.len() >= PIECE_BYTES {
                        out.lock().write_all(&piece)?;
                        piece.clear();
                    }
                    Ok(())
                })?;
                out.lock().write_all(&piece)
            });
            copied.into_iter().collect::<io::Result<()>>()?;
            out.into_inner().write_all(b"\n]}\n")
        })
    }

    fn check_space(&self, path: &Path) -> io::Result<()> {
        let files = self.ranks.iter().flat_map(|rank| &rank.source.files);
        // Dropping the indentation saves at most about half; a write that runs out is caught too.
        let needed = files.map(|file| file.bytes).sum::<u64>() / 2;
        let disk = nix::sys::statvfs::statvfs(std::path::absolute(path)?.parent().unwrap_or(path))?;
        let free = disk.blocks_available().saturating_mul(disk.fragment_size());
        if needed <= free || disk.blocks() == 0 {
            return Ok(());
        }
        let (needed, free) = (show_size(needed), show_size(free));
        let message = format!(
            "it needs over {needed} and the disk has {free} free; run `noderun profile` with --out \
             on another"
        );
        Err(io::Error::new(io::ErrorKind::StorageFull, message))
    }

    /// Writes all that comes before the events, and returns where each file's events belong.
    fn write_header(&self, out: &mut impl Write) -> io::Result<Vec<Part<'_>>> {
        let describe = |Rank { source, .. }: &Rank| {
            let (host, clock) = (source.known_host(), source.clock.to_json());
            json!({ "rank": source.rank, "host": host, "clock": clock, "problem": source.problem })
        };
        let ranks: Vec<_> = self.ranks.iter().map(describe).collect();
        let notes = json!({ "ranks": ranks, "missing_ranks": self.missing_ranks() });
        let (stamp, (base_ns, _)) = (json!(Stamp::new(Kind::Merged)), self.extent());
        write!(
            out,
            "{{\"noderun\":{stamp},\n\"otherData\":{notes},\n\"displayTimeUnit\":\"ms\",\n"
        )?;
        write!(out, "\"baseTimeNanoseconds\":{base_ns},\n\"traceEvents\":[")?;

        // Perfetto takes 0 for the idle task, and a thread numbered as its process for the main one.
        let (mut parts, mut first_tid, mut separator) = (Vec::new(), self.ranks.len() + 1, "");
        let mut add = |event| write!(out, "{}\n{event}", std::mem::replace(&mut separator, ","));
        for (pid, Rank { source, .. }) in (1..).zip(&self.ranks) {
            let (name, order) = (json!({ "name": source.title() }), json!({ "sort_index": pid }));
            add(json!({ "ph": "M", "pid": pid, "name": "process_name", "args": name }))?;
            add(json!({ "ph": "M", "pid": pid, "name": "process_sort_index", "args": order }))?;
            if source.files.iter().all(|file| file.tracks.len() == 0) {
                // Perfetto hides a process without events.
                add(json!({ "ph": "i", "s": "p", "pid": pid, "ts": 0, "name": "no trace" }))?;
            }
            for file in &source.files {
                for track in 0..file.tracks.len() {
                    add(json!({
                        "ph": "M", "pid": pid, "tid": first_tid + track, "name": "thread_name",
                        "args": { "name": file.tracks.title(track) },
                    }))?;
                }
                let first_id = (parts.len() as u64) << 32;
                parts.push(Part { file, pid, first_tid, first_id, base_ns });
                first_tid += file.tracks.len();
            }
        }
        Ok(parts)
    }
}

/// One file's place in the merged trace.
struct Part<'a> {
    file: &'a File,
    pid: usize,
    first_tid: usize,
    first_id: u64,
    base_ns: i64,
}

struct Rewriter<'a> {
    part: &'a Part<'a>,
    /// Numbers the tracks just as the first reading did.
    tracks: Tracks,
    /// Ids of flows and asynchronous events mean something only within their file.
    ids: HashMap<Box<str>, u64>,
}

impl Rewriter<'_> {
    fn rewrite(&mut self, event: &Event, out: &mut Vec<u8>) -> io::Result<()> {
        let Some((start, end)) = event.times().filter(|_| event.ph != "M") else { return Ok(()) };
        let track = self.tracks.number(event);
        let Part { file, pid, first_tid, first_id, base_ns } = self.part;
        let place = |ns| file.time_map.at(ns) - base_ns;
        let (ph, tid, ts) = (event.ph, first_tid + track, place(start));
        write!(out, ",\n{{\"ph\":\"{ph}\",\"pid\":{pid},\"tid\":{tid},\"ts\":{}", Micros(ts))?;
        match ph {
            "X" => write!(out, ",\"dur\":{}", Micros((place(end) - ts).max(0)))?,
            // A mark across the whole trace would look like every rank's.
            "i" | "I" if matches!(&*text(event.s), "g" | "p") => out.extend(b",\"s\":\"p\""),
            _ => {}
        }
        if ph == "C" {
            // Counters belong to a process, and the file's processes have become one.
            let parts = [file.tracks.title(track).into(), event.name(), text(event.id)];
            write!(out, ",\"name\":{}", json!(parts.join(" ").trim()))?;
        } else {
            copy(out, "name", event.name);
            for (key, id) in [("id", event.id.or(event.id2)), ("bind_id", event.bind_id)] {
                if id.is_some() {
                    let next = first_id + self.ids.len() as u64 + 1;
                    write!(out, ",\"{key}\":{}", self.ids.entry(text(id).into()).or_insert(next))?;
                }
            }
        }
        for (key, value) in [
            ("cat", event.cat),
            ("bp", event.bp),
            ("cname", event.cname),
            ("scope", event.scope),
            ("tts", event.tts),
            ("tdur", event.tdur),
            ("flow_in", event.flow_in),
            ("flow_out", event.flow_out),
            ("args", event.args),
        ] {
            copy(out, key, value);
        }
        out.push(b'}');
        Ok(())
    }
}

/// Copies a field onto one line. JSON has no line break within a string, so none is touched.
fn copy(out: &mut Vec<u8>, key: &str, value: Option<&RawValue>) {
    let Some(value) = value else { return };
    let lines = value.get().split('\n').map(str::trim_ascii);
    for text in [",\"", key, "\":"].into_iter().chain(lines) {
        out.extend_from_slice(text.as_bytes());
    }
}
