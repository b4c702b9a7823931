//! `bench --pairs`: latency and bandwidth between each pair of hosts, one pair at a time.

use anyhow::ensure;
use noderun::{Group, Result};
use serde::{Deserialize, Serialize};

use super::timing::seconds_per_call;
use crate::output::{self, Progress, Table, printable};

const TRANSFER_BYTES: usize = 4 << 20;
/// A direction is slow below this share of the fastest quarter's bandwidth.
const SLOW_SHARE: f64 = 0.5;

/// One direction between two hosts.
#[derive(Clone, Serialize, Deserialize)]
struct Row {
    from: String,
    to: String,
    /// Half a round trip of one byte.
    latency_us: f64,
    bandwidth_gbs: f64,
    slow: bool,
}

/// Each host's lowest rank.
pub fn first_ranks(world: &Group) -> Vec<usize> {
    let (hosts, mut seen) = (world.hosts(), std::collections::HashSet::new());
    (0..world.size()).filter(|&rank| seen.insert(hosts[rank])).collect()
}

pub fn run(world: &Group, json: bool) -> anyhow::Result<()> {
    let ranks = first_ranks(world);
    ensure!(
        ranks.len() > 1,
        "--pairs needs ranks on two or more hosts with different names; see --nnodes and --hosts"
    );
    let directions: Vec<(usize, usize)> = ranks
        .iter()
        .flat_map(|&from| ranks.iter().map(move |&to| (from, to)))
        .filter(|(from, to)| from != to)
        .collect();
    let progress = Progress::shown_if(world.rank() == 0, "pairs", directions.len() as u64);
    let mut own = Vec::new();
    for (done, &(from, to)) in (0..).zip(&directions) {
        progress.set(done, "");
        if [from, to].contains(&world.rank()) {
            let row = measure(&world.subgroup(&[from, to])?)?;
            own.extend((world.rank() == from).then_some(row));
        }
        world.barrier()?;
    }
    drop(progress);
    let Some(rows) = world.gather_value(&own, 0)? else { return Ok(()) };
    let mut rows = rows.concat();
    flag_slow(&mut rows);
    if !json {
        return print(&rows);
    }
    rows.iter().try_for_each(|row| output::print(output::json_row(row)?))
}

fn measure(pair: &Group) -> Result<Row> {
    let round_trip = |bytes: usize| {
        let (mut there, mut back) = (vec![0u8; bytes], [0u8]);
        seconds_per_call(pair, || match pair.rank() {
            0 => pair.send(&there, 1, 0).and_then(|()| pair.receive(&mut back, 1, 0)),
            _ => pair.receive(&mut there, 0, 0).and_then(|()| pair.send(&back, 0, 0)),
        })
    };
    let latency_us = round_trip(1)? / 2.0 * 1e6;
    let bandwidth_gbs = TRANSFER_BYTES as f64 / round_trip(TRANSFER_BYTES)? / 1e9;
    let [from, to] = [0, 1].map(|end| pair.hosts()[end].to_owned());
    Ok(Row { from, to, latency_us, bandwidth_gbs, slow: false })
}

/// Against the median of the faster half: among three hosts, a slow one is in most directions.
fn flag_slow(rows: &mut [Row]) {
    let mut bandwidths: Vec<f64> = rows.iter().map(|row| row.bandwidth_gbs).collect();
    bandwidths.sort_by(f64::total_cmp);
    let usual = bandwidths[(rows.len() / 2).midpoint(rows.len())];
    for row in rows {
        row.slow = row.bandwidth_gbs < SLOW_SHARE * usual;
    }
}

/// What the slow directions have in common.
fn verdict(rows: &[Row]) -> String {
    let slow: Vec<&Row> = rows.iter().filter(|row| row.slow).collect();
    let Some(first) = slow.first() else { return "No pair is slow.".into() };
    let explains = |side: &dyn Fn(&Row) -> bool| rows.iter().all(|row| row.slow == side(row));
    for host in [&first.from, &first.to] {
        let (sends, receives) = (|row: &Row| row.from == *host, |row: &Row| row.to == *host);
        let what = match () {
            () if explains(&sends) => "sends",
            () if explains(&receives) => "receives",
            () if explains(&|row| sends(row) || receives(row)) => "sends and receives",
            () => continue,
        };
        let host = printable(host);
        return format!("Slow host: {host} {what} at under half of the others' bandwidth.");
    }
    format!("{} of {} directions have under half of the others' bandwidth.", slow.len(), rows.len())
}

fn print(rows: &[Row]) -> anyhow::Result<()> {
    let mut table = Table::new(["from", "to", "latency (µs)", "bandwidth (GB/s)", ""]);
    for Row { from, to, latency_us, bandwidth_gbs, slow } in rows {
        let (latency, bandwidth) = (format!("{latency_us:.1}"), format!("{bandwidth_gbs:.3}"));
        table.row([from.as_str(), to, &latency, &bandwidth, if *slow { "slow" } else { "" }]);
    }
    output::print(table)?;
    output::print(verdict(rows))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict_on(bandwidth: impl Fn(char, char) -> f64) -> String {
        let directions = "abc".chars().flat_map(|from| "abc".chars().map(move |to| (from, to)));
        let row = |(from, to): (char, char)| Row {
            from: from.into(),
            to: to.into(),
            latency_us: 1.0,
            bandwidth_gbs: bandwidth(from, to),
            slow: false,
        };
        let mut rows: Vec<Row> = directions.filter(|(from, to)| from != to).map(row).collect();
        flag_slow(&mut rows);
        verdict(&rows)
    }

    #[test]
    fn the_host_that_explains_every_slow_direction_is_named() {
        assert!(verdict_on(|_, _| 1.0).starts_with("No pair"));
        assert!(
            verdict_on(|from, _| if from == 'b' { 0.1 } else { 1.0 })
                .starts_with("Slow host: b sends at")
        );
        assert!(
            verdict_on(|from, to| if from == 'c' || to == 'c' { 0.1 } else { 1.0 })
                .starts_with("Slow host: c sends and receives")
        );
        assert!(
            verdict_on(|from, to| if (from, to) == ('a', 'b') { 0.1 } else { 1.0 })
                .starts_with("1 of 6")
        );
    }
}
