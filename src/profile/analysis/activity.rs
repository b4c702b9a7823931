//! What happened on a rank, boiled down from its events.

use std::collections::BTreeMap;

use super::intervals::{Span, Union};

/// Names beyond this many in one table share [`OTHER`].
const MAX_NAMES: usize = 2048;
const MAX_NAME_BYTES: usize = 512;
const OTHER: &str = "(other)";

#[derive(Default)]
pub struct Activity {
    /// From the first event of each file to its last.
    pub recorded: Union,
    pub steps: Vec<Step>,
    pub phases: Named<Phase>,
    /// Kernels, copies and fills.
    pub device: Union,
    /// Kernels that compute.
    pub kernels: Union,
    /// Kernels that communicate.
    pub device_transfers: Union,
    /// Work on a device that is taken for compute because its kind is not known.
    pub unknown: Union,
    /// Work on an accelerator whose events have no category.
    pub accelerator: Union,
    /// PyTorch's operators on the CPU.
    pub host_work: Union,
    /// Communication on the host, which runs beside the program.
    pub transfers: Union,
    /// When the program stood still in one of noderun's calls.
    pub blocked: Union,
    /// When communication is known to have been waiting for a peer.
    pub waiting: Union,
    /// The calls that can be found on other ranks too.
    pub calls: Vec<Call>,
    /// The training of each federated client, with its id.
    pub clients: Vec<(Span, String)>,
    pub totals: Tables,
    pub peak_bytes: Option<u64>,
}

#[derive(Default)]
pub struct Tables {
    pub kernels: Named<Total>,
    pub operators: Named<Total>,
    pub calls: Named<Total>,
    pub unknown: Named<Total>,
    /// Pairs of `B` and `E` events.
    pub pairs: Named<Total>,
}

pub struct Step {
    pub number: u64,
    pub span: Span,
    /// `ts` and `dur` as the file has them.
    pub written: (String, i64),
}

#[derive(Default)]
pub struct Phase {
    pub spans: Union,
    /// At the start and the peak of the run with the highest peak.
    pub memory: Option<(u64, u64)>,
}

#[derive(Clone, Copy)]
pub struct Call {
    /// A digest that the same call has on every rank, once it is `numbered`.
    pub key: u64,
    pub numbered: bool,
    /// A digest that the calls of one group of ranks share.
    pub group: u64,
    /// Whether it ends on no rank before it has begun on all.
    pub synchronizes: bool,
    /// How long it waited for a peer, if its trace says so or that has been worked out.
    pub waited_ns: Option<i64>,
    pub span: Span,
}

#[derive(Clone, Copy, Default)]
pub struct Total {
    pub count: u64,
    pub ns: i64,
    pub bytes: u64,
}

impl Total {
    pub fn of((start, end): Span) -> Self {
        Self { count: 1, ns: end.saturating_sub(start), bytes: 0 }
    }
}

/// A table by name, of bounded size.
#[derive(Default)]
pub struct Named<T>(pub BTreeMap<String, T>);

impl<T: Default> Named<T> {
    pub fn update(&mut self, name: &str, change: impl FnOnce(&mut T)) {
        let name = &name[..name.floor_char_boundary(MAX_NAME_BYTES)];
        if let Some(entry) = self.0.get_mut(name) {
            return change(entry);
        }
        let name = if self.0.len() < MAX_NAMES { name } else { OTHER };
        change(self.0.entry(name.to_owned()).or_default());
    }
}

impl Named<Total> {
    pub fn add(&mut self, name: &str, total: Total) {
        self.update(name, |sum| {
            sum.count += total.count;
            sum.ns = sum.ns.saturating_add(total.ns);
            sum.bytes = sum.bytes.saturating_add(total.bytes);
        });
    }

    pub fn add_all(&mut self, other: &Self) {
        for (name, total) in &other.0 {
            self.add(name, *total);
        }
    }
}

impl Phase {
    pub fn note_memory(&mut self, memory: Option<(u64, u64)>) {
        self.memory = self.memory.into_iter().chain(memory).max_by_key(|&(_, peak)| peak);
    }
}

impl Activity {
    /// Moves in `other`, with its times converted.
    pub fn absorb(&mut self, other: Self, place: impl Fn(i64) -> i64) {
        let place_span = |(start, end)| (place(start), place(end).max(place(start)));
        for (ours, theirs) in [
            (&mut self.recorded, other.recorded),
            (&mut self.device, other.device),
            (&mut self.kernels, other.kernels),
            (&mut self.device_transfers, other.device_transfers),
            (&mut self.unknown, other.unknown),
            (&mut self.accelerator, other.accelerator),
            (&mut self.host_work, other.host_work),
            (&mut self.transfers, other.transfers),
            (&mut self.blocked, other.blocked),
            (&mut self.waiting, other.waiting),
        ] {
            ours.absorb(theirs, &place);
        }
        self.totals.kernels.add_all(&other.totals.kernels);
        self.totals.operators.add_all(&other.totals.operators);
        self.totals.calls.add_all(&other.totals.calls);
        self.totals.unknown.add_all(&other.totals.unknown);
        self.totals.pairs.add_all(&other.totals.pairs);
        for (name, theirs) in other.phases.0 {
            self.phases.update(&name, |ours| {
                ours.spans.absorb(theirs.spans, &place);
                ours.note_memory(theirs.memory);
            });
        }
        self.steps.extend(other.steps.into_iter().map(|s| Step { span: place_span(s.span), ..s }));
        self.steps.sort_by_key(|step| step.span);
        self.calls.extend(other.calls.into_iter().map(|c| Call { span: place_span(c.span), ..c }));
        self.clients.extend(other.clients.into_iter().map(|(span, id)| (place_span(span), id)));
        self.peak_bytes = self.peak_bytes.max(other.peak_bytes);
    }
}
