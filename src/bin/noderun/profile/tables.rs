//! The tables of the report. The terminal shows some of them too.

use std::collections::{BTreeMap, BTreeSet};

use noderun::profile::{Communication, Profile};
use noderun_actors::units::show_size;
use serde::Serialize;

use super::analysis::straggler::Straggler;
use super::analysis::{Analysis, Clock, Named, Rank, Times, Total, median};
use super::show::{self, percent, time};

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
    /// Leaves out the columns in which nothing is known.
    fn new(labels: usize, header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Self {
        let rows: Vec<_> = rows.into_iter().collect();
        let known =
            |&column: &usize| rows.iter().any(|row| !["", UNKNOWN].contains(&&*row[column]));
        let columns: Vec<_> = (0..header.len()).filter(known).collect();
        Self {
            header: columns.iter().map(|&column| header[column].into()).collect(),
            labels: columns.partition_point(|&column| column < labels),
            rows: rows
                .iter()
                .map(|row| columns.iter().map(|&c| row[c].clone()).collect())
                .collect(),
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
    let header = [
        "rank",
        "host",
        "steps",
        "median step",
        "compute",
        "communication",
        "waiting",
        "idle",
        "came last",
        "peak memory",
    ];
    let has_device = analysis.ranks.iter().any(|rank| rank.times.shares.other > 0);
    let row = |rank @ Rank { source, times }: &Rank| {
        let shares = Some(times.shares.fractions()).filter(|_| !times.recorded.is_empty());
        let share = |index: usize| known(shares, |shares| percent(shares[index]));
        let arrivals = Some(&times.arrivals).filter(|arrivals| arrivals.meetings > 0);
        vec![
            rank_cell(rank),
            source.host.clone(),
            known(Some(times.steps.len()).filter(|&steps| steps > 0), |steps| steps.to_string()),
            known(times.median_step_ns(), time),
            share(0),
            share(1),
            share(2),
            known(has_device.then(|| share(3)), |share| share),
            known(arrivals, |arrivals| format!("{} of {}", arrivals.last, arrivals.meetings)),
            known(times.peak_bytes, show_size),
        ]
    };
    let marked = analysis.straggler.as_ref().map(|straggler| straggler.index);
    Table { marked, ..Table::new(2, &header, analysis.ranks.iter().map(row)) }
}

/// The straggler against its peers, phase by phase.
pub fn evidence(analysis: &Analysis, straggler: &Straggler) -> Table {
    let phases = straggler.phases.iter().filter(|p| p.own_ns.max(p.peers_ns) > 0.0).take(TOP);
    let rows = phases.map(|phase| {
        let excess = show::signed_time((phase.own_ns - phase.peers_ns) as i64);
        vec![phase.name.clone(), time(phase.own_ns), time(phase.peers_ns), excess]
    });
    let name = analysis.ranks[straggler.index].source.name();
    let table = Table::new(1, &["own time per step in", &name, "its peers", "excess"], rows);
    let marked = table.rows.iter().position(|row| row.first() == straggler.phase.as_ref());
    Table { marked, ..table }
}

/// The longest phases, over the whole recording.
pub fn phases(ranks: &[Rank]) -> Table {
    let names: BTreeSet<_> = ranks.iter().flat_map(|rank| rank.times.phases.keys()).collect();
    let row = |name: &String| {
        let phases = || ranks.iter().filter_map(|rank| Some((rank, rank.times.phases.get(name)?)));
        let typical = median(phases().map(|(_, phase)| phase.spans.length() as f64));
        let longest = phases().max_by_key(|(_, phase)| phase.spans.length());
        let memory = phases().filter_map(|(_, phase)| phase.memory).max_by_key(|memory| memory.1);
        let cells = vec![
            name.clone(),
            time(typical),
            known(longest.filter(|_| ranks.len() > 1), |(rank, phase)| {
                format!("{} on {}", time(phase.spans.length() as f64), rank.source.name())
            }),
            known(memory, |memory| show_size(memory.0)),
            known(memory, |memory| show_size(memory.1)),
        ];
        (typical as i64, cells)
    };
    let header =
        ["phase", "total on the median rank", "longest total", "memory at start", "peak memory"];
    Table::new(1, &header, largest(names.into_iter().map(row).collect()))
}

fn largest(mut rows: Vec<(i64, Vec<String>)>) -> impl Iterator<Item = Vec<String>> {
    rows.sort_by_key(|(size, _)| std::cmp::Reverse(*size));
    rows.into_iter().take(TOP).map(|(_, cells)| cells)
}

/// The names that took the most time, summed over all ranks.
pub fn totals(ranks: &[Rank], title: &str, pick: impl Fn(&Times) -> &Named<Total>) -> Table {
    let mut sums = Named::default();
    ranks.iter().for_each(|rank| sums.add_all(pick(&rank.times)));
    let row = |(name, Total { count, ns, bytes }): (String, Total)| {
        let bytes = known(Some(bytes).filter(|&bytes| bytes > 0), show_size);
        (ns, vec![name, count.to_string(), bytes, time(ns as f64), time(ns as f64 / count as f64)])
    };
    let rows = largest(sums.0.into_iter().map(row).collect());
    Table::new(1, &[title, "count", "size", "total", "mean"], rows)
}

/// The time of each rank's accelerator.
pub fn devices(ranks: &[Rank]) -> Table {
    let row = |rank: &Rank| {
        let device = rank.times.device?;
        let times =
            [device.span, device.compute, device.non_compute, device.idle, device.communication];
        let overlap = known(device.overlap_percent(), |percent| format!("{percent:.1} %"));
        let cells = [rank_cell(rank)].into_iter().chain(times.map(|ns| time(ns as f64)));
        Some(cells.chain([overlap]).collect())
    };
    let header =
        ["rank", "span", "compute", "non-compute", "idle", "NCCL", "NCCL hidden by compute"];
    Table::new(1, &header, ranks.iter().filter_map(row))
}

/// The offset of each clock that is known.
pub fn clocks(ranks: &[Rank]) -> Table {
    let alike =
        |a: &Rank, b: &Rank| (&a.source.host, a.source.clock) == (&b.source.host, b.source.clock);
    let row = |run: &[Rank]| {
        let (ahead_ns, error) = match run[0].source.clock {
            Clock::AsWritten => return None,
            Clock::Measured(offset) => {
                (offset.ahead_ns, format!("± {}", time(offset.error_ns as f64)))
            }
            Clock::Estimated { ahead_ns } => (ahead_ns, "estimated".into()),
        };
        let ranks: Vec<_> = run.iter().filter_map(|rank| rank.source.rank).collect();
        let ahead = format!("{:+.3} ms", (ahead_ns / 1000) as f64 / 1e3);
        Some(vec![show::ranks_on(&ranks, &run[0].source.host), ahead, error])
    };
    Table::new(1, &["clock of", "ahead of rank 0", "error"], ranks.chunk_by(alike).filter_map(row))
}

/// The fused profile: each phase of each stage.
pub fn stages(records: &Profile) -> Table {
    let mut rows = Vec::new();
    for stage in records.fused() {
        let record = stage.record;
        let mut lead = [stage.stage.to_string(), format!("rank {} on {}", record.rank, stage.host)];
        let whole = ("whole step", record.steps, record.step_seconds, &record.communication, None);
        let phases = record.phases.iter().map(|phase| {
            (&*phase.name, phase.count, phase.seconds, &phase.communication, Some(phase.memory))
        });
        for (name, count, total, calls, memory) in [whole].into_iter().chain(phases) {
            let each = |total: f64| known((count > 0).then(|| total / count as f64), seconds);
            let cells = [
                name.into(),
                count.to_string(),
                each(total),
                each(calls.iter().map(|calls| calls.seconds).sum()),
                known(memory, |memory| show_size(memory.start_bytes)),
                known(memory, |memory| show_size(memory.peak_bytes)),
            ];
            rows.push(std::mem::take(&mut lead).into_iter().chain(cells).collect());
        }
    }
    let header = [
        "stage",
        "record of",
        "phase",
        "runs",
        "mean",
        "in calls",
        "memory at start",
        "peak memory",
    ];
    Table::new(3, &header, rows)
}

/// Communication by group label, summed over the nodes.
pub fn labels(records: &Profile) -> Table {
    let mut labels: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for calls in records.nodes.iter().flat_map(|node| &node.communication) {
        labels.entry(&calls.label).or_default().push(calls);
    }
    let row = |(label, nodes): (&String, Vec<&Communication>)| {
        let sum = |figure: fn(&Communication) -> f64| nodes.iter().map(|c| figure(c)).sum::<f64>();
        vec![
            label.clone(),
            sum(|calls| calls.calls as f64).to_string(),
            show_size(sum(|calls| calls.bytes as f64) as u64),
            seconds(sum(|calls| calls.seconds)),
            seconds(sum(|calls| calls.wait_seconds)),
            seconds(sum(|calls| calls.overlap_seconds)),
        ]
    };
    let header = ["group label", "calls", "size", "total", "waiting", "overlapped"];
    Table::new(1, &header, labels.into_iter().map(row))
}
