//! The `fedavg` job: a built-in network, trained on the user's data by federated rounds.

mod args;
mod data;
mod experiment;
mod folder;
mod network;
mod partition;
mod random;
pub mod record;
mod report;
mod reporter;
mod speeds;
mod strategy;

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use noderun::federated::State;
use noderun::{Error, Node};

pub use self::args::{Args, share};
use self::experiment::{Experiment, Seat};
use self::record::Manifest;
use self::reporter::Reporter;
pub use self::strategy::STRATEGY_SETTINGS;
use crate::output;

/// Refuses bad input on the launcher, before any rank starts.
pub fn check(args: &Args, run_dir: Option<&Path>, hosts: usize) -> Result<()> {
    let experiment = prepare(args, None)?;
    experiment.network()?;
    experiment.rounds(None)?.check()?;
    let saved = saved_state(args, run_dir)?;
    // Of several hosts, one has the folder and hands the state to the rest.
    if let Some(folder) = args.resume.as_deref().map(Path::display).filter(|_| hosts == 1) {
        ensure!(
            saved.is_some(),
            "cannot resume {folder}: it has no checkpoint; name a fedavg run's folder"
        );
    }
    let done = saved.as_ref().map(|(_, state)| state.rounds().len());
    if let Some((folder, state)) = saved {
        let folder = folder.display();
        experiment.rounds(Some(state))?.check().with_context(|| match args.resume {
            Some(_) => format!("cannot resume {folder}"),
            None => format!("{folder} holds another run; choose another --run-dir"),
        })?;
    }
    experiment.describe().for_each(|line| output::note(output::printable(&line)));
    if let Some(done) = done {
        output::note(format_args!("continuing after round {done}"));
    }
    Ok(())
}

/// Runs as one rank.
pub fn run(args: &Args) -> Result<()> {
    // All reading comes before joining, so that a restarted rank does not hold up the others.
    let seat =
        Seat { rank: variable("RANK").unwrap_or(0), ranks: variable("WORLD_SIZE").unwrap_or(1) };
    let experiment = prepare(args, Some(seat))?;
    let mut network = experiment.network()?;
    let folder = std::env::var_os("NODERUN_RUN_DIR").map(PathBuf::from);
    let folder = folder.context("NODERUN_RUN_DIR is not set; name a folder with --run-dir")?;
    let saved = saved_state(args, Some(&folder))?.map(|(_, state)| state);
    let reporter = RefCell::new(Reporter::new(&experiment, folder, args));
    let rounds = experiment
        .rounds(saved)?
        .stop_when(|round| experiment.ends_with(round) || reporter.borrow().is_unheard())
        .on_round(|round, state| Ok(reporter.borrow_mut().round(round, state)?))
        .on_finish(|state| Ok(reporter.borrow_mut().finish(state)?));

    let node = Node::from_env()?;
    match rounds.run(&node, &mut network, |network, task| Ok(experiment.train(network, task))) {
        // Every rank has this error. In a strict job, rank 0 is enough to say it and fail the job.
        Err(Error::Federated(_)) if node.rank() != 0 && !node.is_elastic() => return Ok(()),
        ran => ran.and_then(|_| node.finish())?,
    }
    ensure!(!reporter.borrow().is_unheard(), output::ClosedPipe);
    Ok(())
}

/// Reads the data. On a resume, the folder supplies every option that was not typed again.
fn prepare(args: &Args, seat: Option<Seat>) -> Result<Experiment> {
    let (mut options, mut typed) = (args.options.clone(), args.typed.clone());
    if let Some(folder) = &args.resume {
        let cannot = || format!("cannot resume {}", folder.display());
        if let Some(manifest) = Manifest::read(folder).with_context(cannot)? {
            typed = manifest.options.into_iter().chain(typed).collect();
            options = args::Options::parse(&typed).with_context(cannot)?;
        }
    }
    Experiment::new(options, typed, seat)
}

/// The checkpoint to go on from. The run's own comes first, since the job may have been restarted.
fn saved_state(args: &Args, run_dir: Option<&Path>) -> Result<Option<(PathBuf, State)>> {
    for folder in run_dir.into_iter().chain(args.resumed_folder()).filter(|path| path.is_dir()) {
        if let Some(state) = State::load(folder)? {
            return Ok(Some((folder.to_owned(), state)));
        }
    }
    Ok(None)
}

fn variable(name: &str) -> Option<usize> {
    std::env::var(name).ok()?.parse().ok()
}
