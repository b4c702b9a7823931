//! `noderun compare`: a table and a figure from `fedavg` runs, averaged over their seeds.

mod figure;
mod groups;

use std::convert::identity;
use std::path::PathBuf;

use anyhow::Result;
use noderun_launcher::BadUsage;
use serde::Serialize;

use self::figure::draw;
use self::groups::{Group, Run, Spread};
use crate::fedavg::record::{Row, rounds_to};
use crate::output::{self, RunFolder, Table, csv_text, printable};

/// Tabulate and plot fedavg runs, averaged over their seeds
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  noderun compare runs/* --target-accuracy 0.95 --out figures")]
pub struct Args {
    /// The folders of fedavg runs
    #[arg(value_name = "RUN_DIR", required = true)]
    runs: Vec<PathBuf>,
    /// Count the rounds to this accuracy [default: each run's own target]
    #[arg(long, value_name = "SHARE", value_parser = crate::fedavg::share)]
    target_accuracy: Option<f64>,
    /// Where comparison.csv, accuracy.svg and loss.svg go
    #[arg(long, value_name = "DIR", default_value = "comparison")]
    out: PathBuf,
    /// Print a line of JSON for each group
    #[arg(long)]
    json: bool,
}

/// A group's figures. Deviations are of a sample, and absent for a single run.
#[derive(Serialize)]
struct Summary<Seeds = Vec<u64>> {
    group: String,
    runs: usize,
    /// An array in JSON. CSV has none, so there they are set apart by spaces.
    seeds: Seeds,
    final_accuracy_mean: Option<f64>,
    final_accuracy_sd: Option<f64>,
    best_accuracy_mean: Option<f64>,
    best_accuracy_sd: Option<f64>,
    target_accuracy: Option<f64>,
    /// The runs that reached the target. The two figures below are of those alone.
    reached: Option<usize>,
    rounds_to_target_mean: Option<f64>,
    rounds_to_target_sd: Option<f64>,
}

pub fn run(args: &Args) -> Result<()> {
    let groups = groups::read(&args.runs).map_err(BadUsage)?;
    let summaries = groups.iter().map(|group| Summary::of(group, args.target_accuracy, identity));
    let summaries: Vec<Summary> = summaries.collect();

    let folder = RunFolder::create(&args.out)?;
    let spaced = |seeds: Vec<u64>| Vec::from_iter(seeds.iter().map(u64::to_string)).join(" ");
    let csv_row = |group: &Group| Summary {
        group: csv_text(&group.name).into(),
        ..Summary::of(group, args.target_accuracy, spaced)
    };
    let accuracy = |row: &Row| Some(100.0 * row.accuracy?);
    let files = [
        folder.write_csv("comparison.csv", groups.iter().map(csv_row))?,
        folder.write("accuracy.svg", draw(&groups, "test accuracy, %", 100.0, accuracy)?)?,
        folder.write("loss.svg", draw(&groups, "test loss", f64::INFINITY, |row| row.loss)?)?,
    ];
    if args.json {
        for summary in &summaries {
            output::print(output::json_row(summary)?)?;
        }
    } else {
        output::print(table(&summaries))?;
    }
    let files = files.map(|path| path.display().to_string()).join(", ");
    output::note(format_args!("wrote {}", printable(&files)));
    Ok(())
}

impl<Seeds> Summary<Seeds> {
    fn of(group: &Group, target: Option<f64>, show_seeds: impl Fn(Vec<u64>) -> Seeds) -> Self {
        let spread = |value: &dyn Fn(&Run) -> Option<f64>| {
            let spread = Spread::of(&Vec::from_iter(group.runs.iter().filter_map(value)));
            (spread.map(|spread| spread.mean), spread.and_then(|spread| spread.deviation))
        };
        let target = target.or_else(|| group.settings.get("target-accuracy")?.parse().ok());
        let rounds = |run: &Run| Some(rounds_to(target?, &run.rows)? as f64);
        let (final_accuracy_mean, final_accuracy_sd) = spread(&|run| run.outcome.accuracy);
        let (best_accuracy_mean, best_accuracy_sd) = spread(&|run| run.outcome.best_accuracy);
        let (rounds_to_target_mean, rounds_to_target_sd) = spread(&rounds);
        Self {
            group: group.name.clone(),
            runs: group.runs.len(),
            seeds: show_seeds(group.runs.iter().map(|run| run.seed).collect()),
            final_accuracy_mean,
            final_accuracy_sd,
            best_accuracy_mean,
            best_accuracy_sd,
            target_accuracy: target,
            reached: target.map(|_| group.runs.iter().filter_map(rounds).count()),
            rounds_to_target_mean,
            rounds_to_target_sd,
        }
    }

    fn rounds_cell(&self) -> String {
        let rounds = plus_minus(self.rounds_to_target_mean, self.rounds_to_target_sd, 1.0, 1);
        match self.reached {
            Some(0) => "not reached".to_owned(),
            Some(reached) if reached < self.runs => {
                format!("{rounds} ({reached} of {})", self.runs)
            }
            _ => rounds,
        }
    }
}

fn table(summaries: &[Summary]) -> Table {
    let percent = |share: f64| (share * 1e4).round() / 100.0;
    let first = summaries.first().and_then(|summary| summary.target_accuracy);
    let same_target = summaries.iter().all(|summary| summary.target_accuracy == first);
    let rounds = match first {
        _ if !same_target => Some("rounds to own target".to_owned()),
        target => target.map(|target| format!("rounds to {} %", percent(target))),
    };
    let titles = ["group", "runs", "final accuracy, %", "best accuracy, %"];
    let mut table = Table::new(titles.into_iter().chain(rounds.as_deref()));
    for summary in summaries {
        let cells = [
            summary.group.clone(),
            summary.runs.to_string(),
            plus_minus(summary.final_accuracy_mean, summary.final_accuracy_sd, 100.0, 2),
            plus_minus(summary.best_accuracy_mean, summary.best_accuracy_sd, 100.0, 2),
        ];
        table.row(cells.into_iter().chain(rounds.as_ref().map(|_| summary.rounds_cell())));
    }
    table
}

fn plus_minus(mean: Option<f64>, deviation: Option<f64>, scale: f64, decimals: usize) -> String {
    let shown =
        mean.into_iter().chain(deviation).map(|value| format!("{:.decimals$}", value * scale));
    Vec::from_iter(shown).join(" ± ")
}
