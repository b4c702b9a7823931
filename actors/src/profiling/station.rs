//! What a node's profiling actor works on. It lives outside the actor, and so survives a rebuild.

use std::collections::BTreeMap;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::actor::{Profiling, ReadClock};
use super::carry::Depot;
use super::clock::{self, History, Reading, Sample};
use super::gather::GRACE;
use super::layout::Layout;
use super::record::{ClockOffset, RankRecord};
use super::spool::Subject;
use super::{Recorder, Settings};
use crate::mailbox::Mailbox;
use crate::{Event, Member, NodeHandle, NodeId, View};

/// A measurement is the quickest of this many round trips, or of more on a busy host.
const ROUND_TRIPS: std::ops::RangeInclusive<usize> = 8..=64;
/// With an error below this, the fewest round trips do.
const GOOD_ERROR_NS: i64 = 150_000;
/// Once there is a sample, the search for a better one ends this long after the first question.
const REFINING_TIME: Duration = Duration::from_secs(1);
/// A record lists this many offsets: the first, and the latest.
const MAX_OFFSETS: usize = 64;

/// One node's part in profiling.
pub struct Station {
    pub(super) node: NodeHandle,
    pub(crate) mailbox: Mailbox<Profiling>,
    recorder: Arc<Recorder>,
    layout: Arc<Mutex<Layout>>,
    follow_rosters: Once,
    stages: Mutex<Option<u64>>,
    clock: Mutex<Clock>,
    /// The reports of ranks that have finished.
    pub(super) deposits: Mutex<BTreeMap<usize, Report>>,
    /// Where traces from other hosts go, while they are taken.
    pub(super) depot: Mutex<Option<Depot>>,
}

#[derive(Default)]
struct Clock {
    /// Never changes, so that all samples can be compared.
    reference: Option<NodeId>,
    history: History,
    offsets: Vec<ClockOffset>,
}

/// What one rank contributes to a gather.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Report {
    pub(super) record: RankRecord,
    pub(super) clock: Vec<ClockOffset>,
}

impl Station {
    pub(crate) fn new(node: NodeHandle) -> Self {
        let (mailbox, recorder, layout, stages, clock, deposits, depot) = Default::default();
        Self {
            node,
            mailbox,
            recorder,
            layout,
            follow_rosters: Once::new(),
            stages,
            clock,
            deposits,
            depot,
        }
    }

    /// This rank's recorder.
    pub fn recorder(&self) -> &Arc<Recorder> {
        &self.recorder
    }

    /// The node.
    pub fn node(&self) -> &NodeHandle {
        &self.node
    }

    /// Measures the clock of a rank that has joined, and starts to record.
    pub fn start(self: &Arc<Self>, settings: &Settings) {
        *self.stages.lock() = settings.stages;
        let job = self.node.settings();
        let program = std::env::args_os().next().unwrap_or_default();
        let steps =
            settings.steps.as_ref().map(|steps| format!("{}-{}", steps.start(), steps.end()));
        for (name, value) in [
            ("noderun", Some(env!("CARGO_PKG_VERSION").to_owned())),
            ("program", Some(program.display().to_string())),
            ("world_size", Some(self.subject().world_size.to_string())),
            ("transport", Some(job.transport.to_string())),
            ("min_world_size", job.min_world_size.map(|size| size.to_string())),
            ("profile_steps", steps),
            ("profile_stages", settings.stages.map(|stages| stages.to_string())),
        ] {
            value.inspect(|value| _ = self.recorder.set_setting(name, value));
        }
        self.node.rpc().run(self.clone().note_clock());
        self.recorder.start(settings);
    }

    /// This rank, as its trace describes it.
    pub fn subject(&self) -> Subject {
        let roster = self.node.roster();
        let me = roster.as_ref().and_then(|roster| roster.member(self.node.id()));
        let (rank, stages) = (me.and_then(Member::rank).unwrap_or(0), *self.stages.lock());
        Subject {
            rank,
            world_size: roster.as_ref().map_or(1, |roster| roster.world_size),
            host: me.map(|me| me.host.clone()).unwrap_or_default(),
            default_stage: stages.map(|stages| self.layout().stage_of(rank, stages)),
        }
    }

    /// This rank's position among the ranks of its node.
    pub fn local_rank(&self) -> usize {
        let rank = self.subject().rank;
        self.layout().neighbours(rank).partition_point(|&other| other < rank)
    }

    /// Rosters are followed from the first use on, so a job without a profile pays nothing.
    pub(super) fn layout(&self) -> Layout {
        self.follow_rosters.call_once(|| {
            let layout = self.layout.clone();
            self.node.subscribe(move |event| {
                if let Event::Roster(roster) = event {
                    layout.lock().update(roster);
                }
            });
        });
        self.layout.lock().clone()
    }

    pub(super) fn report(&self) -> Report {
        let Subject { rank, default_stage, .. } = self.subject();
        let record = self.recorder.totals(rank, default_stage.unwrap_or(0));
        Report { record, clock: self.clock.lock().offsets.clone() }
    }

    /// The members of this node's kind, ranks or launchers, that have not left, in order.
    pub(super) fn peers(&self) -> Vec<Member> {
        let View { roster: Some(roster), absent, .. } = self.node.view() else { return Vec::new() };
        let is_launcher = roster.launchers().any(|launcher| launcher.id == self.node.id());
        let kind: Vec<_> =
            if is_launcher { roster.launchers().collect() } else { roster.ranks().collect() };
        let is_present =
            |member: &&Member| member.id == self.node.id() || !absent.contains(&member.id);
        kind.into_iter().filter(is_present).cloned().collect()
    }

    pub(super) fn clock_history(&self) -> History {
        self.clock.lock().history.clone()
    }

    /// Measures the clock, and lists the offset in this rank's reports.
    pub(super) async fn note_clock(self: Arc<Self>) {
        let Some(sample) = self.measure_clock().await else { return };
        let offsets = &mut self.clock.lock().offsets;
        if offsets.len() == MAX_OFFSETS {
            offsets.remove(1);
        }
        offsets.push(sample.wall_offset());
    }

    /// Compares this node's clock with that of the first of its kind, unless that is gone or silent.
    pub(super) async fn measure_clock(&self) -> Option<Sample> {
        let peers = self.peers();
        let reference = *self.clock.lock().reference.get_or_insert(peers.first()?.id);
        peers.iter().find(|peer| peer.id == reference)?;
        let (identity, began) = (clock::identity(), Instant::now());
        let mut best: Option<(Sample, String)> = None;
        for trip in 1..=*ROUND_TRIPS.end() {
            // A poor sample, with its honest error, is worth far more than none.
            let limit = if best.is_some() { REFINING_TIME } else { GRACE };
            let timeout = limit.saturating_sub(began.elapsed());
            let sent_ns = clock::monotonic_ns();
            let Ok((reading, theirs)) = self.node.rpc().ask(reference, ReadClock, timeout).await
            else {
                break;
            };
            let sample = Sample::new(sent_ns, reading, Reading::now());
            let sample = if theirs == identity { sample.on_one_clock() } else { sample };
            let error_ns =
                best.as_ref().map_or(i64::MAX, |best| best.0.error_ns).min(sample.error_ns);
            if sample.error_ns == error_ns {
                best = Some((sample, theirs));
            }
            if error_ns == 0 || trip >= *ROUND_TRIPS.start() && error_ns <= GOOD_ERROR_NS {
                break;
            }
        }
        let (sample, theirs) = best?;
        let history = &mut self.clock.lock().history;
        (history.identity, history.reference) = (identity, theirs);
        history.add(sample);
        Some(sample)
    }
}
