//! Finds the phase in which a straggler loses its time.

use noderun_actors::statistics::median;

use super::{Comparison, PhaseExcess};
use crate::profile::analysis::{Intervals, Rank, Span};

/// Of nested phases, the innermost that holds this much of the excess is blamed.
const INNER_SHARE: f64 = 0.8;
pub const OUTSIDE_PHASES: &str = "(outside any phase)";

/// Each phase of the rank at `index` against the rest of `group`, in the median of `steps`.
pub fn compare(
    ranks: &[Rank],
    index: usize,
    group: &[usize],
    steps: &[Comparison],
) -> Vec<PhaseExcess> {
    let names: Vec<_> = ranks[index].times.phases.keys().map(String::as_str).collect();
    if names.is_empty() {
        return Vec::new();
    }
    let median_own = |index: usize| {
        let times = &ranks[index].times;
        let steps = || steps.iter().filter_map(|step| times.periods.get(&step.step).copied());
        let own_within = |spans: &Intervals, step: Span| -> f64 {
            spans.within(step).map(|span| times.own_ns(span)).sum()
        };
        let all = times.phases.values().flat_map(|phase| phase.spans.within((i64::MIN, i64::MAX)));
        let all = all.collect();
        let outside = median(steps().map(|step| times.own_ns(step) - own_within(&all, step)));
        let in_phase = |name: &&str| {
            let phase = times.phases.get(*name);
            phase.map_or(0.0, |phase| median(steps().map(|step| own_within(&phase.spans, step))))
        };
        names.iter().map(in_phase).chain([outside]).collect::<Vec<_>>()
    };
    let peers: Vec<_> = group.iter().copied().filter(|&i| i != index).map(median_own).collect();
    let mut phases: Vec<_> =
        (names.iter().chain([&OUTSIDE_PHASES]).zip(median_own(index)).enumerate())
            .map(|(column, (name, own_ns))| PhaseExcess {
                name: (*name).to_owned(),
                own_ns,
                peers_ns: median(peers.iter().map(|peer| peer[column])),
            })
            .collect();
    phases.sort_by(|a, b| (b.own_ns - b.peers_ns).total_cmp(&(a.own_ns - a.peers_ns)));
    phases
}

pub fn blame(phases: &[PhaseExcess]) -> Option<String> {
    let excess = |phase: &PhaseExcess| phase.own_ns - phase.peers_ns;
    let largest = excess(phases.first()?);
    let suspects =
        phases.iter().filter(|phase| largest > 0.0 && excess(phase) >= INNER_SHARE * largest);
    suspects.min_by(|a, b| a.own_ns.total_cmp(&b.own_ns)).map(|phase| phase.name.clone())
}
