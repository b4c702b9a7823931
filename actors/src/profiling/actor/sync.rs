//! Compares this node's clock with the reference's: that of the first rank, or the first launcher.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use actix::{
    ActorFutureExt, AsyncContext, Context, Handler, MessageResult, ResponseActFuture, WrapFuture,
};
use serde::{Deserialize, Serialize};

use super::{GRACE, Profiling, peers};
use crate::profiling::clock::{self, History, Reading, Sample};
use crate::profiling::record::ClockOffset;
use crate::{NodeId, Rpc};

/// A measurement is the quickest of this many round trips, or of more on a busy host.
const ROUND_TRIPS: std::ops::RangeInclusive<usize> = 8..=64;
/// With an error below this, the fewest round trips do.
const GOOD_ERROR_NS: i64 = 150_000;
/// Once there is a sample, the search for a better one ends this long after the first question.
const REFINING_TIME: Duration = Duration::from_secs(1);
/// Often enough to follow drift, and to see the wall clock being set.
const CLOCK_PERIOD: Duration = Duration::from_secs(5);
/// A record lists this many offsets: the first, and the latest.
const MAX_OFFSETS: usize = 64;

static IDENTITY: LazyLock<String> = LazyLock::new(clock::identity);

#[derive(Default)]
pub(super) struct ClockState {
    /// Never changes, so that all samples can be compared.
    reference: Option<NodeId>,
    pub history: History,
    pub offsets: Vec<ClockOffset>,
}

/// Asks for the node's clocks and their identity.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ReadClock;

impl Handler<ReadClock> for Profiling {
    type Result = MessageResult<ReadClock>;

    fn handle(&mut self, _: ReadClock, _: &mut Context<Self>) -> Self::Result {
        MessageResult((Reading::now(), IDENTITY.clone()))
    }
}

impl Profiling {
    /// Measures the clock now and then, for as long as the receiver is open.
    pub(super) fn follow_clock(&self, context: &mut Context<Self>) {
        context.run_later(CLOCK_PERIOD, |actor, context| {
            if actor.receiver.is_some() {
                let measuring = actor.measure_clock(false);
                context.spawn(measuring.map(|(), actor, context| actor.follow_clock(context)));
            }
        });
    }

    /// Adds a sample to the history, unless the reference is gone or silent.
    pub(super) fn measure_clock(&mut self, is_listed: bool) -> ResponseActFuture<Self, ()> {
        let (rpc, peers) = (self.node.rpc().clone(), peers(&self.node));
        self.clock.reference = self.clock.reference.or(peers.first().map(|peer| peer.id));
        let reference = self.clock.reference.filter(|&id| peers.iter().any(|peer| peer.id == id));
        let measuring = async move { best_sample(&rpc, reference?).await };
        Box::pin(measuring.into_actor(self).map(move |best, actor, _| {
            let Some((sample, reference)) = best else { return };
            let ClockState { history, offsets, .. } = &mut actor.clock;
            (history.identity, history.reference) = (IDENTITY.clone(), reference);
            history.add(sample);
            if is_listed {
                if offsets.len() == MAX_OFFSETS {
                    offsets.remove(1);
                }
                offsets.push(sample.wall_offset());
            }
        }))
    }
}

/// The quickest of several round trips to `reference`, and the identity of its clock.
async fn best_sample(rpc: &Rpc, reference: NodeId) -> Option<(Sample, String)> {
    let began = Instant::now();
    let mut best: Option<(Sample, String)> = None;
    for trip in 1..=*ROUND_TRIPS.end() {
        // A poor sample, with its honest error, is worth far more than none.
        let limit = if best.is_some() { REFINING_TIME } else { GRACE };
        let timeout = limit.saturating_sub(began.elapsed());
        let sent_ns = clock::monotonic_ns();
        let Ok((reading, theirs)) = rpc.ask(reference, ReadClock, timeout).await else { break };
        let sample = Sample::new(sent_ns, reading, Reading::now());
        let sample = if theirs == *IDENTITY { sample.on_one_clock() } else { sample };
        let error_ns = best.as_ref().map_or(i64::MAX, |best| best.0.error_ns).min(sample.error_ns);
        if sample.error_ns == error_ns {
            best = Some((sample, theirs));
        }
        if error_ns == 0 || trip >= *ROUND_TRIPS.start() && error_ns <= GOOD_ERROR_NS {
            break;
        }
    }
    best
}
