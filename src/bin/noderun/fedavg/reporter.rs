//! What the reporting rank prints and saves.
//!
//! That role may pass to any rank at any round, so every file is made from the run's state alone.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use noderun::federated::{self, Round, State};

use super::experiment::Experiment;
use super::record::{self, Inputs, Manifest, Outcome, Row};
use super::report::{self, duration, percent};
use super::{Args, folder};
use crate::output::{self, ClosedPipe, Progress, csv_text, printable};

/// Rounds can be far quicker than a disk, and a round that is lost comes out the same again. So a
/// save waits for this long after the last, and for `SAVE_RATIO` times what that one took.
const SAVE_INTERVAL: Duration = Duration::from_secs(1);
const SAVE_RATIO: u32 = 30;
/// How often a line says how far the run is, for logs that show no progress bar.
const NOTE_INTERVAL: Duration = Duration::from_secs(60);
/// Clients that are named in a round's warnings.
const MOST_WARNINGS: usize = 3;

/// Every rank has one, and the rounds call only that of the lowest live rank.
pub struct Reporter<'a> {
    experiment: &'a Experiment,
    folder: PathBuf,
    args: &'a Args,
    progress: Option<Progress>,
    next_save: Instant,
    next_note: Instant,
    is_pipe_closed: bool,
}

impl<'a> Reporter<'a> {
    pub fn new(experiment: &'a Experiment, folder: PathBuf, args: &'a Args) -> Self {
        let now = Instant::now();
        Self {
            experiment,
            folder,
            args,
            progress: None,
            next_save: now,
            next_note: now + NOTE_INTERVAL,
            is_pipe_closed: false,
        }
    }

    pub fn round(&mut self, round: &Round, state: &State) -> Result<()> {
        let (row, total) = (Row::of(round), self.experiment.options.rounds());
        if !self.experiment.ends_with(round) && Instant::now() >= self.next_save {
            let started = Instant::now();
            self.save(state)?;
            self.next_save = Instant::now() + SAVE_INTERVAL.max(started.elapsed() * SAVE_RATIO);
        }
        self.warn(round);
        if self.args.json {
            self.print(output::json_row(&row)?)?;
        }
        let tested =
            state.rounds().iter().rev().map(Row::of).find_map(|row| row.accuracy.zip(row.loss));
        let standing = tested
            .map(|(accuracy, loss)| format!("accuracy {}, loss {loss:.4}", percent(accuracy)));
        let standing = standing.unwrap_or_default();
        let progress = self.progress.get_or_insert_with(|| Progress::new("round", total as u64));
        progress.set(round.number as u64, &standing);
        if Instant::now() >= self.next_note {
            output::note(format_args!("round {} of {total}  {standing}", round.number));
            self.next_note = Instant::now() + NOTE_INTERVAL;
        }
        Ok(())
    }

    fn warn(&self, round: &Round) {
        if round.number == 1 && self.args.resume.is_some() {
            output::warn("no host has a checkpoint to resume, so the run began at round 1");
        }
        let left_out = round.clients.iter().filter_map(|client| match &client.outcome {
            federated::Outcome::LeftOut(fault) => Some(fault),
            _ => None,
        });
        for fault in left_out.take(MOST_WARNINGS) {
            output::warn(format_args!("left out: {}", printable(&fault.to_string())));
        }
    }

    pub fn finish(&mut self, state: &State) -> Result<()> {
        self.progress = None;
        let outcome = self.save(state)?;
        if self.args.json {
            let mut row = serde_json::to_value(&outcome)?;
            row["run_dir"] = self.folder.to_string_lossy().into();
            self.print(output::json_row(&row)?)
        } else {
            self.print(self.summary(&outcome))
        }
    }

    /// Whether the reader of stdout has gone, which ends the run at a checkpoint.
    pub fn is_pipe_closed(&self) -> bool {
        self.is_pipe_closed
    }

    fn print(&mut self, text: impl Display) -> Result<()> {
        match output::print(text) {
            Err(error) if error.is::<ClosedPipe>() => self.is_pipe_closed = true,
            printed => printed?,
        }
        Ok(())
    }

    fn summary(&self, outcome: &Outcome) -> String {
        let file = |name| Some(self.folder.join(name).display().to_string());
        let best = outcome.best_accuracy.map(percent).zip(outcome.best_round);
        let accuracy = (outcome.accuracy.map(percent).zip(best))
            .map(|(last, (best, round))| format!("{last} (best {best}, in round {round})"));
        let target = self.experiment.options.target_accuracy.map(percent);
        let target = target.map(|target| match outcome.rounds_to_target {
            Some(round) => format!("{target}, reached in round {round}"),
            None => format!("{target}, not reached"),
        });
        let lines = [
            ("rounds", Some(format!("{} in {}", outcome.rounds, duration(outcome.total_seconds)))),
            ("simulated", outcome.total_simulated_seconds.map(duration)),
            ("accuracy", accuracy),
            ("target", target),
            ("model", file("model.safetensors")),
            ("sha256", Some(outcome.model_sha256.clone())),
            ("report", file("report.html")),
        ];
        let line =
            |(name, value): (_, Option<String>)| Some(format!("{name:<10}{}", printable(&value?)));
        Vec::from_iter(lines.into_iter().filter_map(line)).join("\n")
    }

    /// Saves the checkpoint, and brings every other file up to it.
    fn save(&self, state: &State) -> Result<Outcome> {
        let experiment = self.experiment;
        let finished = state.rounds().last().is_some_and(|round| experiment.ends_with(round));
        let rows: Vec<Row> = state.rounds().iter().map(Row::of).collect();
        let outcome =
            Outcome::of(&rows, experiment.options.target_accuracy, state.model().sha256());
        let manifest = Manifest {
            version: record::VERSION,
            noderun_version: env!("CARGO_PKG_VERSION").to_owned(),
            options: experiment.typed.clone(),
            settings: experiment.settings.clone(),
            result: finished.then(|| outcome.clone()),
        };
        let checkpoint = |staging: &Path| Ok(state.save(staging)?);
        folder::publish(&self.folder, outcome.rounds, checkpoint, |staging| {
            state.model().save(staging.path().join("model.safetensors"))?;
            staging.write_json(record::MANIFEST, &manifest)?;
            staging.write_csv(record::METRICS, &rows)?;
            staging.write_json(record::INPUTS, &Inputs::of(&experiment.data))?;
            staging.write_csv("clients.csv", client_rows(experiment))?;
            staging.write("report.html", report::draw(experiment, state, &outcome, finished)?)?;
            Ok(())
        })?;
        Ok(outcome)
    }
}

/// A row for each class that each client holds.
fn client_rows(experiment: &Experiment) -> impl Iterator<Item = [String; 3]> {
    let rows = experiment.ids.iter().enumerate().flat_map(move |(client, id)| {
        experiment.label_mix(client).into_iter().map(move |(class, samples)| {
            let class = csv_text(&experiment.data.classes[class]);
            [csv_text(id).into(), class.into(), samples.to_string()]
        })
    });
    [["client", "class", "samples"].map(String::from)].into_iter().chain(rows)
}
