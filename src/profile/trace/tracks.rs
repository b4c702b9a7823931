//! Numbers the (`pid`, `tid`) pairs of one file, and finds their names.

use std::collections::HashMap;

use serde::Deserialize;

use super::{Event, text};

/// Further tracks of one file share the last.
const MAX_TRACKS: usize = 1 << 16;

type Key = (String, String);

#[derive(Default)]
pub struct Tracks {
    keys: Vec<Key>,
    numbers: HashMap<Key, usize>,
    /// Events come in runs on one track.
    latest: usize,
    process_names: HashMap<String, String>,
    process_labels: HashMap<String, String>,
    thread_names: HashMap<Key, String>,
}

impl Tracks {
    /// The number of the event's track, in order of first appearance.
    pub fn number(&mut self, event: &Event) -> usize {
        let (pid, tid) = (text(event.pid), text(event.tid));
        if self.keys.get(self.latest).is_none_or(|key| key.0 != pid || key.1 != tid) {
            let key = (pid.into_owned(), tid.into_owned());
            self.latest = self.numbers.get(&key).copied().unwrap_or_else(|| {
                if self.keys.len() < MAX_TRACKS {
                    self.numbers.insert(key.clone(), self.keys.len());
                    self.keys.push(key);
                }
                self.keys.len() - 1
            });
        }
        self.latest
    }

    /// Takes note of a metadata event.
    pub fn describe(&mut self, event: &Event) {
        #[derive(Deserialize)]
        struct Args {
            #[serde(alias = "labels")]
            name: String,
        }
        let Some(Args { name }) = event.args() else { return };
        let pid = text(event.pid).into_owned();
        match &*event.name() {
            "process_name" => self.process_names.insert(pid, name),
            "process_labels" => self.process_labels.insert(pid, name),
            "thread_name" => self.thread_names.insert((pid, text(event.tid).into_owned()), name),
            _ => None,
        };
    }

    pub fn len(&self) -> usize {
        self.keys.len()
    }

    /// The name that the file gives to a track's process, or else its `pid`.
    pub fn process_name(&self, number: usize) -> &str {
        let pid = self.keys.get(number).map_or("", |key| &key.0);
        self.process_names.get(pid).map_or(pid, String::as_str)
    }

    /// The name that the file gives to a track, or else its `tid`.
    pub fn thread_name(&self, number: usize) -> &str {
        self.keys.get(number).map_or("", |key| self.thread_names.get(key).unwrap_or(&key.1).trim())
    }

    /// Process and thread in one, such as `GPU 0: stream 7`.
    pub fn title(&self, number: usize) -> String {
        let Some((pid, _)) = self.keys.get(number) else { return String::new() };
        let process =
            self.process_labels.get(pid).map_or(self.process_name(number), String::as_str);
        match (process, self.thread_name(number)) {
            ("", "") => "other".into(),
            ("", only) | (only, "") => only.into(),
            (process, thread) => format!("{process}: {thread}"),
        }
    }
}
