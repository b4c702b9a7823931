//! The first reading of a trace: what each event means, by the habits of the program that wrote it.

use std::collections::{BTreeMap, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};

use noderun_actors::profiling::spool::{STATUS_EVENT, Status};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::activity::{Activity, Call, Named, Step, Total};
use super::intervals::{Span, Union};
use crate::profile::Memory;
use crate::profile::trace::{Event, Tracks, parse_micros, text};

/// `B` events that nest deeper than this on one track are left out of the totals.
const MAX_DEPTH: usize = 1024;

#[derive(Default)]
pub struct Scan {
    pub activity: Activity,
    pub tracks: Tracks,
    pub events_by_phase: Named<u64>,
    /// Events without a usable `ts` or `dur`.
    pub untimed: u64,
    pub extent: Option<Span>,
    pub status: Status,
    /// Whether it is a BytePS timeline.
    pub byteps: bool,
    /// The open `B` events of each track, and how many more had no room.
    open: HashMap<usize, (Vec<(String, i64)>, u64)>,
    /// Events without a category, by track, since the track's name may come later.
    uncategorised: BTreeMap<usize, Union>,
}

impl Scan {
    pub fn visit(&mut self, event: &Event) {
        self.events_by_phase.update(event.ph, |count| *count += 1);
        if event.ph == "M" {
            match &*event.name() {
                STATUS_EVENT => self.status = event.args().unwrap_or(self.status),
                _ => self.tracks.describe(event),
            }
            return;
        }
        let Some(span) = event.times() else { return self.untimed += 1 };
        self.extent = Some(self.extent.map_or(span, |all| (all.0.min(span.0), all.1.max(span.1))));
        let track = self.tracks.number(event);
        match event.ph {
            "X" => self.complete(event, track, span),
            "B" => match self.open.entry(track).or_default() {
                (open, _) if open.len() < MAX_DEPTH => open.push((event.name().into(), span.0)),
                (_, unlisted) => *unlisted += 1,
            },
            "E" => match self.open.entry(track).or_default() {
                (open, 0) => {
                    if let Some((name, start)) = open.pop() {
                        self.pair(&name, (start, span.0.max(start)));
                    }
                }
                (_, unlisted) => *unlisted -= 1,
            },
            "i" | "I" if event.name() == "[memory]" => self.allocation(event),
            _ => {}
        }
    }

    /// Settles what had to wait for the end of the file.
    pub fn finish(&mut self) {
        for (track, spans) in std::mem::take(&mut self.uncategorised) {
            if self.tracks.process_name(track) == "Ascend Hardware" {
                self.activity.accelerator.absorb(spans, |ns| ns);
            }
        }
        if let Some(extent) = self.extent {
            self.activity.recorded.add(extent);
        }
        self.activity.calls.shrink_to_fit();
    }

    fn complete(&mut self, event: &Event, track: usize, span: Span) {
        let (name, category, activity) = (event.name(), text(event.cat), &mut self.activity);
        let step = name.strip_prefix("ProfilerStep#").and_then(|number| number.parse().ok());
        match (&*category, step) {
            ("gpu_user_annotation", _) => {}
            (_, Some(number)) => {
                let written = (text(event.ts).into(), span.1 - span.0);
                activity.steps.push(Step { number, span, written });
            }
            ("kernel" | "Kernel", _) if name.starts_with("nccl") => self.nccl(event, &name, span),
            ("kernel" | "Kernel", _) => {
                activity.device.add(span);
                activity.kernels.add(span);
                activity.totals.kernels.add(&name, Total::of(span));
            }
            ("gpu_memcpy" | "gpu_memset" | "Memcpy" | "Memset", _) => activity.device.add(span),
            ("user_annotation" | "cpu_op", _) if name.starts_with("gloo:") => {
                self.transfer(&name, synchronizes(&name), span);
            }
            // This only launches the kernel that communicates.
            ("user_annotation", _) if name.starts_with("nccl:") => {}
            ("user_annotation", _) => self.phase(name.trim_matches(['#', ' ']), span, None),
            ("cpu_op", _) => {
                activity.host_work.add(span);
                activity.totals.operators.add(&name, Total::of(span));
                if name.starts_with("autograd::engine::evaluate_function") {
                    self.phase("backward", span, None);
                }
            }
            ("Comm", _) if text(event.tid) == "total" => {
                self.byteps = true;
                self.transfer(&name, true, span);
            }
            ("phase", _) => self.phase(&name, span, event.args()),
            ("span", _) => activity.totals.operators.add(&name, Total::of(span)),
            ("call", _) => self.call(event, &name, span, true),
            ("background_call", _) => self.call(event, &name, span, false),
            ("blocked", _) => activity.blocked.add(span),
            ("", _) if name.starts_with("hcom_") => self.transfer("hcom", false, span),
            ("", _) => self.uncategorised.entry(track).or_default().add(span),
            _ => {}
        }
    }

    fn phase(&mut self, name: &str, span: Span, memory: Option<Memory>) {
        let activity = &mut self.activity;
        activity.peak_bytes = activity.peak_bytes.max(memory.map(|memory| memory.peak_bytes));
        activity.phases.update(name, |phase| {
            phase.spans.add(span);
            phase.note_memory(memory.map(|memory| (memory.start_bytes, memory.peak_bytes)));
        });
    }

    /// One of noderun's own calls.
    fn call(&mut self, event: &Event, kind: &str, span: Span, blocking: bool) {
        #[derive(Deserialize)]
        struct Args<'a> {
            label: String,
            group: &'a str,
            call: u64,
            bytes: u64,
            wait_us: &'a RawValue,
        }
        let Some(Args { label, group, call, bytes, wait_us }) = event.args() else { return };
        let activity = &mut self.activity;
        activity.totals.calls.add(&format!("{kind} ({label})"), Total { bytes, ..Total::of(span) });
        if blocking {
            activity.blocked.add(span);
            let wait = parse_micros(wait_us.get()).unwrap_or(0).clamp(0, span.1 - span.0);
            activity.waiting.add((span.0, span.0 + wait));
        }
        if synchronizes(kind) {
            let key = digest((group, call));
            activity.calls.push(Call { key, numbered: true, wait_known: blocking, span });
        }
    }

    fn nccl(&mut self, event: &Event, name: &str, span: Span) {
        #[derive(Default, Deserialize)]
        struct Args<'a> {
            #[serde(rename = "Collective name")]
            collective: Option<&'a str>,
            #[serde(rename = "Process Group Name")]
            group: Option<&'a RawValue>,
        }
        let Args { collective, group } = event.args().unwrap_or_default();
        let kind = collective.unwrap_or(name.split('(').next().unwrap_or(name));
        self.activity.device.add(span);
        self.activity.nccl.add(span);
        self.activity.totals.calls.add(kind, Total::of(span));
        // Older traces do not say so, but an all-to-all runs as a SendRecv kernel.
        if synchronizes(kind) || kind.contains("SendRecv") {
            self.collective((kind, text(group)), span);
        }
    }

    fn transfer(&mut self, name: &str, synchronizes: bool, span: Span) {
        self.activity.transfers.add(span);
        self.activity.totals.calls.add(name, Total::of(span));
        if synchronizes {
            self.collective(name, span);
        }
    }

    fn collective(&mut self, series: impl Hash, span: Span) {
        let call = Call { key: digest(series), numbered: false, wait_known: false, span };
        self.activity.calls.push(call);
    }

    /// A `B` event and its `E`. The names that mean something are Horovod's.
    fn pair(&mut self, name: &str, span: Span) {
        self.activity.totals.pairs.add(name, Total::of(span));
        if name.starts_with("NEGOTIATE_") {
            self.activity.transfers.add(span);
            self.activity.waiting.add(span);
        } else if matches!(name, "ALLREDUCE" | "ALLGATHER" | "ALLTOALL" | "BROADCAST") {
            self.transfer(name, false, span);
        }
    }

    /// What PyTorch writes under `profile_memory=True`.
    fn allocation(&mut self, event: &Event) {
        #[derive(Deserialize)]
        struct Args {
            #[serde(rename = "Total Allocated")]
            total: u64,
        }
        let total = event.args().map(|Args { total }| total);
        self.activity.peak_bytes = self.activity.peak_bytes.max(total);
    }
}

/// Whether a call of this kind ends on no rank before it has begun on all.
fn synchronizes(kind: &str) -> bool {
    let kind = kind.to_ascii_lowercase().replace('_', "");
    ["allreduce", "allgather", "alltoall", "reducescatter", "barrier"]
        .iter()
        .any(|k| kind.contains(k))
}

pub fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
