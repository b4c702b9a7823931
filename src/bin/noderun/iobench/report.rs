//! The files of the run folder: `report.html`, `results.csv` and `results.json`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use noderun::iobench::{Direction, Setting};
use serde_json::{Value, json};

use super::results::{HostResults, speed};
use super::tables::{self, Key, show_speed};
use crate::output::{RunFolder, chart, csv_text, page};

const FORMAT: u32 = 1;
/// A sweep's logs always fit. Logs gathered from many sweeps may spread too thinly to be drawn.
const MAX_CELLS: usize = 16_384;

/// Writes all three, and returns the path of the page. `subject` says what was measured.
pub fn write(folder: &RunFolder, subject: &str, hosts: &[HostResults]) -> anyhow::Result<PathBuf> {
    let entries =
        || hosts.iter().flat_map(|host| host.entries.iter().map(move |entry| (host, entry)));
    let rows = entries().map(|(host, entry)| entry.row(&csv_text(&host.name)));
    folder.write_csv("results.csv", rows)?;
    let runs: Vec<_> = entries().map(|(host, entry)| entry.row(&host.name)).collect();
    let verdicts: Vec<_> = hosts.iter().map(HostResults::verdict).collect();
    let results = json!({ "version": FORMAT, "hosts": verdicts, "runs": runs });
    folder.write_json("results.json", &results)?;

    let data = json!({
        "subject": subject,
        "overview": tables::hosts(hosts),
        "hosts": hosts.iter().map(section).collect::<Vec<_>>(),
    });
    folder.write("report.html", page(include_str!("report.html"), &data)?)
}

fn section(host: &HostResults) -> Value {
    let headline = |direction| json!({ "direction": direction, "speed": show_speed(host.best_speed(direction)) });
    let directions = || host.directions().into_iter();
    json!({
        "name": host.name,
        "engine": host.engine(),
        "cached": host.cached().is_some(),
        "slow": host.slow,
        "cautions": tables::cautions(host),
        "certainty": tables::certainty(host),
        "best": host.best().map(|best| best.setting.to_string()),
        "headlines": directions().map(headline).collect::<Vec<_>>(),
        "aio": tables::aio_block(host),
        "maps": directions().filter_map(|direction| heat_map(host, direction)).collect::<Vec<_>>(),
        "ranking": tables::ranking(host),
    })
}

/// Block size and depth run down the side, and the other keys that vary along the top.
fn heat_map(host: &HostResults, direction: Direction) -> Option<Value> {
    let keys = tables::telling_keys(host);
    let (side, top) = keys.split_at(2);
    let along = |keys: &[Key], setting: &Setting| {
        keys.iter().map(|(_, value)| value(setting)).collect::<Vec<_>>()
    };
    let position = |setting| (along(side, setting), along(top, setting));

    let entries = host.entries.iter().filter(|entry| entry.direction == direction);
    let mut cells: BTreeMap<_, _> =
        entries.map(|entry| (position(&entry.setting), (entry.gib_per_s, ""))).collect();
    for (index, place) in host.ranking.places.iter().enumerate() {
        let mark = if index == 0 { "best" } else { "" };
        cells.insert(position(&place.setting), (speed(place, direction)?, mark));
    }
    let rows: BTreeSet<_> = cells.keys().map(|(row, _)| row.clone()).collect();
    let columns: BTreeSet<_> = cells.keys().map(|(_, column)| column.clone()).collect();
    if rows.len() * columns.len() > MAX_CELLS {
        return None;
    }
    let speeds = || cells.values().map(|&(speed, _)| speed);
    let (slowest, fastest) = (speeds().reduce(f64::min)?, speeds().reduce(f64::max)?);
    // The scale reaches at least a quarter below the fastest, so that noise does not look dramatic.
    let palest = slowest.min(0.75 * fastest);
    let cell = |&(speed, mark): &(f64, &str)| {
        let heat = chart::heat((speed - palest) / (fastest - palest));
        json!({ "text": show_speed(Some(speed)), "mark": mark, "heat": heat })
    };
    let row = |row: &Vec<(u64, String)>| {
        let cells =
            columns.iter().map(|column| cells.get(&(row.clone(), column.clone())).map(cell));
        json!({ "labels": row.iter().map(|(_, text)| text).collect::<Vec<_>>(), "cells": cells.collect::<Vec<_>>() })
    };
    let heading = |(index, (name, _)): (usize, &Key)| json!({ "name": name, "labels": columns.iter().map(|column| &column[index].1).collect::<Vec<_>>() });
    Some(json!({
        "direction": direction,
        "top": top.iter().enumerate().map(heading).collect::<Vec<_>>(),
        "rows": rows.iter().map(row).collect::<Vec<_>>(),
        "scale": [cell(&(palest, "")), cell(&(fastest, ""))],
    }))
}
