//! The tables and remarks that the terminal and the report both show.

use std::collections::BTreeMap;
use std::time::Duration;

use noderun::iobench::{Direction, Setting};
use noderun_actors::units::show_duration;
use serde::Serialize;

use super::results::{HostResults, speed};
use crate::output::Table;

/// A key of the sweep: its short heading, and its value as a number to sort by and as text.
pub type Key = (&'static str, fn(&Setting) -> (u64, String));

pub const KEYS: [Key; 6] = [
    ("block", |setting| (setting.block_size.bytes(), setting.block_size.to_string())),
    ("depth", |setting| count(setting.queue_depth)),
    ("threads", |setting| count(setting.threads)),
    ("parallel", |setting| count(setting.io_parallel)),
    ("overlap", |setting| switch(setting.overlap_events)),
    ("single", |setting| switch(setting.single_submit)),
];

fn count(count: u32) -> (u64, String) {
    (count.into(), count.to_string())
}

fn switch(on: bool) -> (u64, String) {
    (on.into(), if on { "yes" } else { "no" }.to_owned())
}

/// The keys that tell a host's settings apart. Block size and depth are always among them.
pub fn telling_keys(host: &HostResults) -> Vec<Key> {
    let (always, others) = KEYS.split_at(2);
    let varies = |(_, value): &&Key| {
        host.entries.windows(2).any(|pair| value(&pair[0].setting) != value(&pair[1].setting))
    };
    always.iter().chain(others.iter().filter(varies)).copied().collect()
}

#[derive(Serialize)]
pub struct Grid {
    header: Vec<String>,
    /// The last cell of each is a remark.
    rows: Vec<Vec<String>>,
}

impl Grid {
    pub fn for_terminal(&self, max_rows: usize) -> Table {
        let mut table = Table::new(&self.header);
        for row in self.rows.iter().take(max_rows) {
            table.row(row);
        }
        table
    }
}

pub fn ranking(host: &HostResults) -> Grid {
    let (keys, directions) = (telling_keys(host), host.directions());
    let entries: BTreeMap<_, _> =
        host.entries.iter().map(|entry| ((entry.direction, entry.setting.key()), entry)).collect();
    let timed = host.entries.iter().any(|entry| entry.median_us.is_some());

    let mut header = vec!["#".to_owned()];
    header.extend(keys.iter().map(|(heading, _)| (*heading).to_owned()));
    for direction in &directions {
        header.push(format!("{direction} GiB/s"));
        header.extend(["median", "p99"].into_iter().filter(|_| timed).map(str::to_owned));
    }
    header.push(String::new());

    let rows = (1..).zip(&host.ranking.places).map(|(number, place): (usize, _)| {
        let mut row = vec![number.to_string()];
        row.extend(keys.iter().map(|(_, value)| value(&place.setting).1));
        for &direction in &directions {
            let entry = entries[&(direction, place.setting.key())];
            row.push(show_speed(speed(place, direction)));
            let latencies = [entry.median_us, entry.p99_us].into_iter().filter(|_| timed);
            row.extend(latencies.map(show_latency));
        }
        let remark = if place.tied { "tie" } else { "" };
        row.push(if number == 1 { "best" } else { remark }.to_owned());
        row
    });
    Grid { header, rows: rows.collect() }
}

pub fn hosts(hosts: &[HostResults]) -> Grid {
    let header = ["host", "best setting", "engine", "read GiB/s", "write GiB/s", ""];
    let row = |host: &HostResults| {
        let remarks = [host.cached().map(|_| "cached"), host.slow.as_ref().map(|_| "slow")];
        vec![
            host.name.clone(),
            host.best().map_or("–".to_owned(), |best| best.setting.to_string()),
            host.engine().unwrap_or("–").to_owned(),
            show_speed(host.best_speed(Direction::Read)),
            show_speed(host.best_speed(Direction::Write)),
            remarks.into_iter().flatten().collect::<Vec<_>>().join(", "),
        ]
    };
    Grid { header: header.map(str::to_owned).into(), rows: hosts.iter().map(row).collect() }
}

/// What a reader must know before trusting a host's figures.
pub fn cautions(host: &HostResults) -> Vec<String> {
    let cached = host
        .cached()
        .map(|why| format!("These figures are cached, and not a drive's speed: {why}."));
    let fallback = host.fallback().map(|reason| format!("The engine is pread, because {reason}."));
    let slow = host.slow.as_ref().map(|lag| format!("{} is slow: it {lag}.", host.name));
    let unranked = "No setting was measured in both directions, so none is recommended.";
    let unranked = host.best().is_none().then(|| unranked.to_owned());
    let overturned = host.overturned().map(|setting| {
        format!("DeepSpeed's summary reads no repeats, and would choose {setting}.")
    });
    [cached, fallback, slow, unranked, overturned].into_iter().flatten().collect()
}

/// How sure the first place is.
pub fn certainty(host: &HostResults) -> Option<String> {
    let rivals = host.ranking.places.get(1..).filter(|rivals| !rivals.is_empty())?;
    let Some(noise) = host.ranking.noise else {
        return Some(
            "Too few repeats to know the noise, so close settings may be ties.".to_owned(),
        );
    };
    let outcome = match rivals.iter().filter(|place| place.tied).count() {
        0 => "the best leads by more".to_owned(),
        1 => "1 other setting ties with the best".to_owned(),
        ties => format!("{ties} other settings tie with the best"),
    };
    let leaders = host.ranking.places.iter().filter(|place| place.repeats > 0).count();
    let advice = if noise > 0.1 && rivals.iter().any(|place| place.tied) {
        " A larger --io-size or more --repeats would tell more apart."
    } else {
        ""
    };
    let percent = noise * 100.0;
    Some(format!(
        "The first {leaders} were measured again. Noise is {percent:.0} %, and {outcome}.{advice}"
    ))
}

pub fn show_speed(gib_per_s: Option<f64>) -> String {
    gib_per_s
        .map_or("–".to_owned(), |speed| format!("{speed:.*}", if speed < 0.1 { 3 } else { 2 }))
}

fn show_latency(micros: Option<f64>) -> String {
    let whole_when_large = |micros: f64| if micros < 100.0 { micros } else { micros.round() };
    micros.map_or("–".to_owned(), |micros| {
        show_duration(Duration::from_secs_f64(whole_when_large(micros) / 1e6))
    })
}

/// The block to paste into a DeepSpeed configuration.
pub fn aio_block(host: &HostResults) -> Option<String> {
    Some(format!("{:#}", serde_json::json!({ "aio": host.aio()? })))
}
