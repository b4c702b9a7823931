//! The first reading of a trace: what each event means, by the habits of the program that wrote it.

mod kernels;
mod slice;
mod xla;

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use noderun_actors::profiling::spool::{STATUS_EVENT, Status};
use serde::Deserialize;
use serde_json::value::RawValue;

use self::kernels::{Kind, Kinds, synchronizes};
use self::slice::{Open, Slice};
use super::activity::{Activity, Call, Named, Total};
use super::intervals::{Span, Union};
use crate::profile::trace::{Event, Tracks, parse_micros, text};
use crate::profile::{CLIENT_SPAN, Memory};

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
    open: Open,
    kernel_kinds: Kinds,
    xla_steps: xla::Steps,
    /// XLA names its tracks ahead of their events.
    xla_roles: BTreeMap<usize, Option<xla::Role>>,
    /// Events that meant nothing, by track, since the track's name may come later.
    unexplained: BTreeMap<usize, Union>,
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
            "X" => {
                let (name, category) = (&*event.name(), &*text(event.cat));
                if category == "Comm" && text(event.tid) == "total" {
                    self.byteps = true;
                    return self.transfer(name, true, span);
                }
                self.slice(&Slice { name, category, ts: event.ts, args: event.args, track, span });
            }
            "B" | "b" => self.open.begin(event, track, span.0),
            "E" | "e" => {
                if let Some(begun) = self.open.end(event, track) {
                    self.pair(&begun.until(event, span.0));
                }
            }
            "i" | "I" if event.name() == "[memory]" => self.allocation(event),
            _ => {}
        }
    }

    /// Settles what had to wait for the end of the file.
    pub fn finish(&mut self) {
        let activity = &mut self.activity;
        for (track, spans) in std::mem::take(&mut self.unexplained) {
            let (process, title) = (self.tracks.process_name(track), self.tracks.title(track));
            if process == "Ascend Hardware" {
                activity.accelerator.absorb(spans, |ns| ns);
            } else if process.contains("/device:") || title.starts_with("GPU ") {
                for span in spans.finish().within((i64::MIN, i64::MAX)) {
                    activity.accelerator.add(span);
                    activity.unknown.add(span);
                    activity.totals.unknown.add(&title, Total::of(span));
                }
            }
        }
        if activity.steps.is_empty() {
            activity.steps = std::mem::take(&mut self.xla_steps).finish();
        }
        if let Some(extent) = self.extent {
            activity.recorded.add(extent);
        }
        activity.calls.shrink_to_fit();
    }

    fn slice(&mut self, slice: &Slice) {
        let (Slice { name, category, track, span, .. }, activity) = (*slice, &mut self.activity);
        let step = name.strip_prefix("ProfilerStep#").and_then(|number| number.parse().ok());
        match (category, step) {
            ("gpu_user_annotation" | "cuda_sync", _) => {}
            (_, Some(number)) => activity.steps.push(slice.step(number)),
            ("kernel" | "Kernel", _) => self.kernel(slice),
            ("gpu_memcpy" | "gpu_memset" | "Memcpy" | "Memset", _) => activity.device.add(span),
            ("user_annotation" | "cpu_op", _) if name.starts_with("gloo:") => {
                self.transfer(name, synchronizes(name), span);
            }
            // This only launches the kernel that communicates.
            ("user_annotation", _) if name.starts_with("nccl:") => {}
            ("user_annotation", _) => self.phase(name.trim_matches(['#', ' ']), span, None),
            ("cpu_op", _) => {
                activity.host_work.add(span);
                activity.totals.operators.add(name, Total::of(span));
                if name.starts_with("autograd::engine::evaluate_function") {
                    self.phase("backward", span, None);
                }
            }
            ("phase", _) => self.phase(name, span, slice.args()),
            ("span", _) => self.span(slice),
            ("call", _) => self.call(slice, true),
            ("background_call", _) => self.call(slice, false),
            ("blocked", _) => activity.blocked.add(span),
            ("cuda_runtime" | "cuda_driver" | "python_function", _) => {}
            ("", _) if name.starts_with("hcom_") => self.transfer("hcom", false, span),
            _ => {
                let tracks = &self.tracks;
                let role = *self.xla_roles.entry(track).or_insert_with(|| {
                    xla::Role::of(tracks.process_name(track), tracks.thread_name(track))
                });
                if !(category.is_empty() && self.xla(slice, role)) {
                    self.unexplained.entry(track).or_default().add(span);
                }
            }
        }
    }

    /// One of the program's `tracing` spans.
    fn span(&mut self, slice: &Slice) {
        #[derive(Deserialize)]
        struct Args<'a> {
            #[serde(borrow)]
            client: &'a RawValue,
        }
        self.activity.totals.operators.add(slice.name, Total::of(slice.span));
        if slice.name == CLIENT_SPAN
            && let Some(Args { client }) = slice.args()
        {
            self.activity.clients.push((slice.span, text(Some(client)).into()));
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
    fn call(&mut self, slice: &Slice, blocking: bool) {
        #[derive(Deserialize)]
        struct Args<'a> {
            label: String,
            group: &'a str,
            call: u64,
            bytes: u64,
            wait_us: &'a RawValue,
        }
        let Some(Args { label, group, call, bytes, wait_us }) = slice.args() else { return };
        let (Slice { name: kind, span, .. }, activity) = (*slice, &mut self.activity);
        activity.totals.calls.add(&format!("{kind} ({label})"), Total { bytes, ..Total::of(span) });
        if blocking {
            activity.blocked.add(span);
        }
        let waited_ns = parse_micros(wait_us.get()).unwrap_or(0).clamp(0, span.1 - span.0);
        activity.calls.push(Call {
            key: digest((group, call)),
            numbered: true,
            group: digest(group),
            synchronizes: synchronizes(kind),
            waited_ns: blocking.then_some(waited_ns),
            span,
        });
    }

    fn kernel(&mut self, slice: &Slice) {
        let Slice { name, span, .. } = *slice;
        match self.kernel_kinds.of(name) {
            Kind::Communication if name.starts_with("nccl") => self.nccl(slice),
            // Nothing says which ranks share such a kernel, so it is not matched with theirs.
            Kind::Communication => {
                self.communicating_kernel(name.split('<').next().unwrap_or(name), span);
            }
            Kind::Compute => self.computing_kernel(name, span),
            Kind::Unknown => {
                self.computing_kernel(name, span);
                self.activity.unknown.add(span);
                self.activity.totals.unknown.add(name, Total::of(span));
            }
        }
    }

    fn computing_kernel(&mut self, name: &str, span: Span) {
        self.activity.device.add(span);
        self.activity.kernels.add(span);
        self.activity.totals.kernels.add(name, Total::of(span));
    }

    fn communicating_kernel(&mut self, name: &str, span: Span) {
        self.activity.device.add(span);
        self.activity.device_transfers.add(span);
        self.activity.totals.calls.add(name, Total::of(span));
    }

    fn nccl(&mut self, slice: &Slice) {
        #[derive(Default, Deserialize)]
        struct Args<'a> {
            #[serde(rename = "Collective name")]
            collective: Option<&'a str>,
            #[serde(rename = "Process Group Name")]
            group: Option<&'a RawValue>,
        }
        let Args { collective, group } = slice.args().unwrap_or_default();
        let kind = collective.unwrap_or(slice.name.split('(').next().unwrap_or(slice.name));
        self.communicating_kernel(kind, slice.span);
        // Older traces do not say so, but an all-to-all runs as a SendRecv kernel.
        if synchronizes(kind) || kind.contains("SendRecv") {
            self.collective((kind, text(group)), slice.span);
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
        let key = digest(series);
        let call =
            Call { key, numbered: false, group: key, synchronizes: true, waited_ns: None, span };
        self.activity.calls.push(call);
    }

    /// A begin event and its end. The names in capitals are Horovod's.
    fn pair(&mut self, slice: &Slice) {
        let Slice { name, span, .. } = *slice;
        self.activity.totals.pairs.add(name, Total::of(span));
        if name.starts_with("NEGOTIATE_") {
            self.activity.transfers.add(span);
            self.activity.waiting.add(span);
        } else if matches!(name, "ALLREDUCE" | "ALLGATHER" | "ALLTOALL" | "BROADCAST") {
            self.transfer(name, false, span);
        } else {
            self.slice(slice);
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

pub fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
