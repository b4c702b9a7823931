//! The `fedavg` job: a built-in network, trained on the user's data by federated rounds.

mod args;
mod class_weights;
mod data;
mod evaluation;
mod experiment;
mod folder;
mod network;
mod partition;
mod random;
mod ranges;
pub mod record;
mod report;
mod reporter;
mod resume;
mod schedule;
mod scorecard;
mod scores;
mod shape;
mod speeds;
mod strategy;
mod summary;
mod tensorboard;

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use noderun::{Error, Node};

pub use self::args::Args;
pub use self::experiment::default_settings;
use self::experiment::{Experiment, JobRank};
pub use self::ranges::share;
use self::reporter::Reporter;
pub use self::strategy::STRATEGY_SETTINGS;
use crate::output;

/// Refuses bad input on the launcher, before any rank starts. That of `host` 0 says what it read.
pub fn check(args: &Args, run_dir: Option<&Path>, host: usize, hosts: usize) -> Result<()> {
    let experiment = prepare(args, None)?;
    experiment.network()?;
    experiment.rounds(None)?.check()?;
    let done = resume::check(&experiment, args, run_dir, hosts)?;
    if host == 0 {
        let continuing = done.map(|done| format!("continuing after round {done}"));
        for line in experiment.describe().chain(continuing) {
            output::note(output::printable(&line));
        }
    }
    Ok(())
}

/// Runs as one rank.
pub fn run(args: &Args) -> Result<()> {
    // All reading comes before joining, so that a restarted rank does not hold up the others.
    let job_rank =
        JobRank { rank: variable("RANK").unwrap_or(0), ranks: variable("WORLD_SIZE").unwrap_or(1) };
    let experiment = prepare(args, Some(job_rank))?;
    let mut network = experiment.network()?;
    let folder = std::env::var_os("NODERUN_RUN_DIR").map(PathBuf::from);
    let folder = folder.context("NODERUN_RUN_DIR is not set; name a folder with --run-dir")?;
    let saved = resume::saved_state(args, Some(&folder))?.map(|(_, state)| state);
    for line in &experiment.data.silo_remarks {
        output::note(output::printable(line));
    }
    let reporter = RefCell::new(Reporter::new(&experiment, folder, args));
    let rounds = experiment
        .rounds(saved)?
        .stop_when(|round| experiment.ends_with(round) || reporter.borrow().is_pipe_closed())
        .on_round(|round, state| Ok(reporter.borrow_mut().round(round, state)?))
        .on_finish(|state| Ok(reporter.borrow_mut().finish(state)?));

    let node = Node::from_env()?;
    match rounds.run(&node, &mut network, |network, task| Ok(experiment.train(network, task))) {
        // Every rank has this error. In a strict job, rank 0 is enough to say it and fail the job.
        Err(Error::Federated(_)) if node.rank() != 0 && !node.is_elastic() => return Ok(()),
        Err(error) => {
            reporter.borrow().record_divergence(&error);
            return Err(error.into());
        }
        Ok(state) => {
            // A site that cannot write its copy still lets the others finish.
            let saved = reporter.borrow().save_at_site(&state);
            node.finish()?;
            saved?;
        }
    }
    ensure!(!reporter.borrow().is_pipe_closed(), output::ClosedPipe);
    Ok(())
}

/// Reads the data.
fn prepare(args: &Args, job_rank: Option<JobRank>) -> Result<Experiment> {
    let (options, typed) = resume::options(args)?;
    Experiment::new(options, typed, job_rank)
}

fn variable(name: &str) -> Option<usize> {
    std::env::var(name).ok()?.parse().ok()
}
