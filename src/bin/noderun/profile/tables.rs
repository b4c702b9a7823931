//! The tables of the report. The terminal shows some of them too.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZero;

use noderun::internal::analysis::{Named, Rank, Tables, Total};
use noderun::internal::show::{self, percent, time};
use noderun::profile::{Analysis, Communication, Profile, Stage, Straggler};
use noderun_actors::statistics::median;
use noderun_actors::units::show_size;
use serde::Serialize;

/// Tables of names show this many, the largest first.
const TOP: usize = 12;
/// Stands for a figure that is not known.
const UNKNOWN: &str = "-";

#[derive(Default, Serialize)]
pub struct Table {
    pub header: Vec<String>,
    /// How many columns at the left hold text rather than figures.
    pub labels: usize,
    pub rows: Vec<Vec<String>>,
    /// The row to point out.
    pub marked: Option<usize>,
}

impl Table {
    /// From rows of cells, each with its heading. Leaves out the columns in which nothing is known.
    fn new<'a, const N: usize>(
        labels: usize,
        rows: impl IntoIterator<Item = [(&'a str, String); N]>,
    ) -> Self {
        let rows: Vec<_> = rows.into_iter().collect();
        let known = |&c: &usize| rows.iter().any(|row| !["", UNKNOWN].contains(&&*row[c].1));
        let columns: Vec<_> = (0..N).filter(known).collect();
        let cells = |row: &[(_, String); N]| columns.iter().map(|&c| row[c].1.clone()).collect();
        Self {
            header: columns.iter().map(|&column| rows[0][column].0.into()).collect(),
            labels: columns.partition_point(|&column| column < labels),
            rows: rows.iter().map(cells).collect(),
            marked: None,
        }
    }
}

fn known<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or(UNKNOWN.into(), show)
}

fn seconds(seconds: f64) -> String {
    time(seconds * 1e9)
}

fn rank_cell(rank: &Rank) -> String {
    rank.source.rank.map_or_else(|| rank.source.name(), |rank| rank.to_string())
}

/// Where each rank's time went.
pub fn ranks(analysis: &Analysis) -> Table {
    let has_device = analysis.ranks.iter().any(|rank| rank.times.shares.other > 0);
    let rows = analysis.ranks.iter().map(|rank @ Rank { source, times, .. }| {
        let shares = Some(times.shares.fractions()).filter(|_| !times.recorded.is_empty());
        let share = |index: usize| known(shares, |shares| percent(shares[index]));
        let arrivals = Some(&times.arrivals).filter(|arrivals| arrivals.collectives > 0);
        [
            ("rank", rank_cell(rank)),
            ("host", source.host.clone()),
            ("steps", known(NonZero::new(times.steps.len()), |steps| steps.to_string())),
            ("median step", known(times.median_step_ns(), time)),
            ("compute", share(0)),
            ("communication", share(1)),
            ("waiting", share(2)),
            ("idle", known(has_device.then_some(3), share)),
            ("came last", known(arrivals, |came| format!("{} of {}", came.last, came.collectives))),
            ("peak memory", known(times.peak_bytes, show_size)),
        ]
    });
    Table { marked: analysis.straggler_index(), ..Table::new(2, rows) }
}

/// The straggler against its peers, phase by phase.
pub fn evidence(straggler: &Straggler) -> Table {
    let name = format!("rank {}", straggler.rank);
    let heading =
        if straggler.is_steady { "own time per step in" } else { "own time per stall in" };
    let phases = straggler.phases.iter().filter(|p| p.own_ns.max(p.peers_ns) > 0.0).take(TOP);
    let rows = phases.map(|phase| {
        [
            (heading, phase.name.clone()),
            (&*name, time(phase.own_ns)),
            ("its peers", time(phase.peers_ns)),
            ("excess", show::signed_time((phase.own_ns - phase.peers_ns) as i64)),
        ]
    });
    let table = Table::new(1, rows);
    let marked = table.rows.iter().position(|row| row.first() == straggler.phase.as_ref());
    Table { marked, ..table }
}

/// The longest phases, over the whole recording.
pub fn phases(ranks: &[Rank]) -> Table {
    let names: BTreeSet<_> = ranks.iter().flat_map(|rank| rank.times.phases.keys()).collect();
    largest(names.into_iter().map(|name| {
        let phases = || ranks.iter().filter_map(|rank| Some((rank, rank.times.phases.get(name)?)));
        let lengths = || phases().map(|(rank, phase)| (rank, phase.spans.length()));
        let typical = median(lengths().map(|(_, ns)| ns as f64));
        let longest = lengths().max_by_key(|&(_, ns)| ns).filter(|_| ranks.len() > 1);
        let on =
            |(rank, ns): (&Rank, i64)| format!("{} on {}", time(ns as f64), rank.source.name());
        let memory = phases().filter_map(|(_, phase)| phase.memory).max_by_key(|memory| memory.1);
        let cells = [
            ("phase", name.clone()),
            ("total on the median rank", time(typical)),
            ("longest total", known(longest, on)),
            ("memory at start", known(memory, |memory| show_size(memory.0))),
            ("peak memory", known(memory, |memory| show_size(memory.1))),
        ];
        (typical as i64, cells)
    }))
}

fn largest<'a>(rows: impl Iterator<Item = (i64, [(&'a str, String); 5])>) -> Table {
    let mut rows: Vec<_> = rows.collect();
    rows.sort_by_key(|(size, _)| std::cmp::Reverse(*size));
    Table::new(1, rows.into_iter().take(TOP).map(|(_, cells)| cells))
}

/// The names that took the most time, summed over all ranks.
pub fn totals(ranks: &[Rank], title: &str, pick: impl Fn(&Tables) -> &Named<Total>) -> Table {
    let mut sums = Named::default();
    for rank in ranks {
        sums.add_all(pick(&rank.times.totals));
    }
    largest(sums.0.into_iter().map(|(name, Total { count, ns, bytes })| {
        let size = known(Some(bytes).filter(|&bytes| bytes > 0), show_size);
        let (total, mean, count) =
            (time(ns as f64), time(ns as f64 / count as f64), count.to_string());
        (ns, [(title, name), ("count", count), ("size", size), ("total", total), ("mean", mean)])
    }))
}

/// The time of each rank's accelerator.
pub fn devices(ranks: &[Rank]) -> Table {
    let row = |rank: &Rank| {
        let device = rank.times.device?;
        Some([
            ("rank", rank_cell(rank)),
            ("span", time(device.span as f64)),
            ("compute", time(device.compute as f64)),
            ("non-compute", time(device.non_compute as f64)),
            ("idle", time(device.idle as f64)),
            ("communication", time(device.communication as f64)),
            ("hidden by compute", known(device.overlap_percent(), |p| format!("{p:.1} %"))),
        ])
    };
    Table::new(1, ranks.iter().filter_map(row))
}

/// The offset of each clock that is known.
pub fn clocks(ranks: &[Rank]) -> Table {
    let alike =
        |a: &Rank, b: &Rank| (&a.source.host, a.source.clock) == (&b.source.host, b.source.clock);
    let row = |run: &[Rank]| {
        let (ahead_ns, error_ns) = run[0].source.clock.offset_ns()?;
        let ranks: Vec<_> = run.iter().filter_map(|rank| rank.source.rank).collect();
        Some([
            ("clock of", show::ranks_on(&ranks, &run[0].source.host)),
            ("ahead of rank 0", format!("{:+.3} ms", (ahead_ns / 1000) as f64 / 1e3)),
            ("error", error_ns.map_or("estimated".into(), |ns| format!("± {}", time(ns as f64)))),
        ])
    };
    Table::new(1, ranks.chunk_by(alike).filter_map(row))
}

/// The fused profile: each phase of each stage.
pub fn stages(records: &Profile) -> Table {
    let mut rows = Vec::new();
    for Stage { stage, host, record, .. } in records.fused() {
        let (mut stage, mut owner) = (stage.to_string(), format!("rank {} on {host}", record.rank));
        let whole = ("whole step", record.steps, record.step_seconds, &record.communication, None);
        let phases = record.phases.iter().map(|phase| {
            (&*phase.name, phase.count, phase.seconds, &phase.communication, Some(phase.memory))
        });
        for (name, count, total, calls, memory) in [whole].into_iter().chain(phases) {
            let each = |total: f64| known((count > 0).then(|| total / count as f64), seconds);
            rows.push([
                ("stage", std::mem::take(&mut stage)),
                ("record of", std::mem::take(&mut owner)),
                ("phase", name.into()),
                ("runs", count.to_string()),
                ("mean", each(total)),
                ("in calls", each(calls.iter().map(|calls| calls.seconds).sum())),
                ("memory at start", known(memory, |memory| show_size(memory.start_bytes))),
                ("peak memory", known(memory, |memory| show_size(memory.peak_bytes))),
            ]);
        }
    }
    Table::new(3, rows)
}

/// Communication by group label, summed over the nodes.
pub fn labels(records: &Profile) -> Table {
    let mut labels: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for calls in records.nodes.iter().flat_map(|node| &node.communication) {
        labels.entry(&calls.label).or_default().push(calls);
    }
    let row = |(label, nodes): (&String, Vec<&Communication>)| {
        let sum = |figure: fn(&Communication) -> f64| nodes.iter().map(|c| figure(c)).sum::<f64>();
        [
            ("group label", label.clone()),
            ("calls", sum(|calls| calls.calls as f64).to_string()),
            ("size", show_size(sum(|calls| calls.bytes as f64) as u64)),
            ("total", seconds(sum(|calls| calls.seconds))),
            ("no data moved", seconds(sum(|calls| calls.wait_seconds))),
            ("overlapped", seconds(sum(|calls| calls.overlap_seconds))),
        ]
    };
    Table::new(1, labels.into_iter().map(row))
}
