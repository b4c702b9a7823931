//! Names the federated client or silo whose training explains the time that was lost.

use std::collections::BTreeMap;

use noderun_actors::statistics::{median, medians_of_others};

use super::Comparison;
use crate::profile::analysis::Rank;

/// The client must explain this fraction of it. A rank that is slow for all its clients has none.
const MIN_SHARE: f64 = 2.0 / 3.0;

/// `slow` holds the steps to explain, each with the position of its rank.
pub fn blame(ranks: &[Rank], slow: &[(usize, Comparison)]) -> Option<String> {
    let mut lengths: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for ((start, end), client) in ranks.iter().flat_map(|rank| &rank.times.clients) {
        lengths.entry(client).or_default().push((end - start) as f64);
    }
    let usual: Vec<_> = lengths.values().map(|lengths| median(lengths.iter().copied())).collect();
    let others_ns: BTreeMap<_, _> = lengths.into_keys().zip(medians_of_others(&usual)).collect();

    let (mut explained_ns, mut lost_ns) = (BTreeMap::new(), 0.0);
    for (index, step) in slow.iter().filter(|(_, step)| step.excess_ns() > 0.0) {
        let times = &ranks[*index].times;
        let (from, to) = *times.periods.get(&step.step)?;
        let later = &times.clients[times.clients.partition_point(|(span, _)| span.0 < from)..];
        for ((start, end), client) in later.iter().take_while(|(span, _)| span.0 < to) {
            let excess_ns = (end - start) as f64 - others_ns[client];
            *explained_ns.entry(client).or_insert(0.0) += excess_ns.clamp(0.0, step.excess_ns());
        }
        lost_ns += step.excess_ns();
    }
    let mut suspects = explained_ns.into_iter().filter(|&(_, ns)| ns >= MIN_SHARE * lost_ns);
    let (client, _) = suspects.next()?;
    suspects.next().is_none().then(|| client.clone())
}
