//! Says when the links, and not a rank, cost much of the run.
//!
//! A slow link holds up every rank of a collective, and so names none. Its only trace is that the
//! last piece of data comes late to the rank that it leads to.

use crate::profile::analysis::Rank;

/// Communication matters from this fraction of a rank's time.
const MIN_SHARE: f64 = 1.0 / 3.0;
/// A rank is reached last if it leaves this many collectives late...
const MIN_LATE: u64 = 3;
/// ...by this fraction of its time in communication...
const MIN_LAG: f64 = 0.01;
/// ...and by this many times as much as it leaves others early.
const MIN_IMBALANCE: i64 = 4;

pub struct Network {
    /// The largest fraction of a rank's time in which all peers had come, and data had yet to move.
    pub share: f64,
    /// The ranks of the host that data steadily reached last.
    pub reached_last: Vec<usize>,
}

pub fn find(ranks: &[Rank]) -> Option<Network> {
    // Without a match among the peers, a call's waiting is not known.
    let matched = || ranks.iter().filter(|rank| rank.times.arrivals.collectives > 0);
    let share = matched().map(|rank| rank.times.shares.fractions()[1]).fold(0.0, f64::max);
    let is_late = |Rank { times, .. }: &&Rank| {
        let arrivals = &times.arrivals;
        arrivals.left_late >= MIN_LATE
            && arrivals.late_ns as f64 >= MIN_LAG * times.shares.communication as f64
            && arrivals.late_ns / MIN_IMBALANCE >= arrivals.early_ns
    };
    let has_links = ranks.iter().any(|rank| rank.source.host != ranks[0].source.host);
    let late = || matched().filter(is_late).filter(|_| has_links);
    // Lateness spreads along a ring, so only the latest rank's host is sure to be behind the link.
    let latest = late().max_by_key(|rank| rank.times.arrivals.late_ns);
    let beside_it = |rank: &&Rank| latest.is_some_and(|it| it.source.host == rank.source.host);
    let reached_last = late().filter(beside_it).filter_map(|rank| rank.source.rank).collect();
    (share >= MIN_SHARE).then_some(Network { share, reached_last })
}
