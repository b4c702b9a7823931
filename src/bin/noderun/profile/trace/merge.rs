//! Writes many traces as one, in which each rank is a process and all share a clock.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::Path;

use noderun_actors::files;
use noderun_actors::profiling::format::{Kind, Stamp};
use noderun_actors::profiling::timeline::{Micros, Quoted};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::value::RawValue;

use super::{Event, Tracks, read, text};
use crate::profile::in_parallel;

/// Each thread appends to the file in pieces of this size.
const PIECE_BYTES: usize = 1 << 20;

/// The tracks of one rank.
pub struct TrackGroup<'a> {
    pub title: String,
    pub parts: Vec<Part<'a>>,
}

/// One file of a rank.
pub struct Part<'a> {
    pub path: &'a Path,
    pub tracks: &'a Tracks,
    /// From the file's times to nanoseconds after the merged trace's base time.
    pub place: Box<dyn Fn(i64) -> i64 + Sync + 'a>,
}

/// Replaces `path` with the merged trace. `notes` is stored as its `otherData`.
pub fn write(
    path: &Path,
    groups: &[TrackGroup],
    base_ns: i64,
    notes: &impl Serialize,
) -> io::Result<()> {
    files::write_with(path, files::ORDINARY, |file| {
        let stamp = serde_json::to_string(&Stamp::new(Kind::Merged))?;
        let notes = serde_json::to_string(notes)?;
        write!(
            file,
            "{{\"noderun\":{stamp},\n\"otherData\":{notes},\n\"displayTimeUnit\":\"ms\",\n"
        )?;
        write!(file, "\"baseTimeNanoseconds\":{base_ns},\n\"traceEvents\":[")?;

        // Perfetto takes 0 for the idle task, and a thread numbered as its process for the main one.
        let (mut parts, mut first_tid) = (Vec::new(), groups.len() + 1);
        for (pid, group) in (1..).zip(groups) {
            let separator = if pid == 1 { "" } else { "," };
            let (meta, name) = (format!(r#""ph":"M","pid":{pid}"#), Quoted(&group.title));
            write!(
                file,
                "{separator}\n{{{meta},\"name\":\"process_name\",\"args\":{{\"name\":{name}}}}}"
            )?;
            write!(
                file,
                ",\n{{{meta},\"name\":\"process_sort_index\",\"args\":{{\"sort_index\":{pid}}}}}"
            )?;
            if group.parts.iter().all(|part| part.tracks.len() == 0) {
                // Perfetto hides a process without events.
                write!(
                    file,
                    ",\n{{\"ph\":\"i\",\"s\":\"p\",\"pid\":{pid},\"ts\":0,\"name\":\"no trace\"}}"
                )?;
            }
            for part in &group.parts {
                for track in 0..part.tracks.len() {
                    let (tid, title) = (first_tid + track, part.tracks.title(track));
                    write!(file, ",\n{{{meta},\"tid\":{tid},\"name\":\"thread_name\",")?;
                    write!(file, "\"args\":{{\"name\":{}}}}}", Quoted(&title))?;
                }
                parts.push((part, pid, first_tid, parts.len() as u64));
                first_tid += part.tracks.len();
            }
        }

        let file = Mutex::new(file);
        let copied = in_parallel(&parts, |&(part, pid, first_tid, index)| {
            let (tracks, ids) = Default::default();
            let mut writer = Rewriter { part, pid, first_tid, first_id: index << 32, tracks, ids };
            let mut piece = Vec::new();
            read(part.path, |event| {
                writer.rewrite(event, &mut piece)?;
                if piece.len() >= PIECE_BYTES {
                    file.lock().write_all(&piece)?;
                    piece.clear();
                }
                Ok(())
            })?;
            file.lock().write_all(&piece)
        });
        copied.into_iter().collect::<io::Result<()>>()?;
        file.into_inner().write_all(b"\n]}\n")
    })
}

struct Rewriter<'a> {
    part: &'a Part<'a>,
    pid: usize,
    first_tid: usize,
    first_id: u64,
    /// Numbers the tracks just as the first reading did.
    tracks: Tracks,
    /// Ids of flows and asynchronous events mean something only within their file.
    ids: HashMap<Box<str>, u64>,
}

impl Rewriter<'_> {
    fn rewrite(&mut self, event: &Event, out: &mut Vec<u8>) -> io::Result<()> {
        let Some((start, end)) = event.times().filter(|_| event.ph != "M") else { return Ok(()) };
        let track = self.tracks.number(event);
        let (ph, pid, tid) = (event.ph, self.pid, self.first_tid + track);
        let ts = (self.part.place)(start);
        write!(out, ",\n{{\"ph\":\"{ph}\",\"pid\":{pid},\"tid\":{tid},\"ts\":{}", Micros(ts))?;
        match ph {
            "X" => write!(out, ",\"dur\":{}", Micros(((self.part.place)(end) - ts).max(0)))?,
            // A mark across the whole trace would look like every rank's.
            "i" | "I" if matches!(&*text(event.s), "g" | "p") => out.extend(b",\"s\":\"p\""),
            _ => {}
        }
        if ph == "C" {
            // Counters belong to a process, and the file's processes have become one.
            let parts = [self.part.tracks.title(track).into(), event.name(), text(event.id)];
            write!(out, ",\"name\":{}", Quoted(parts.join(" ").trim()))?;
        } else {
            copy(out, "name", event.name);
            for (key, id) in [("id", event.id.or(event.id2)), ("bind_id", event.bind_id)] {
                if id.is_some() {
                    let next = self.first_id + self.ids.len() as u64 + 1;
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
