//! Going on with the run that a folder holds, and refusing to go on with another.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use noderun::federated::State;

use super::args::{Args, Options, Typed};
use super::experiment::Experiment;
use super::record::{DATA_DIGEST, Inputs, Manifest};

/// The job's options. On a resume, the folder supplies every one that was not typed again.
pub fn options(args: &Args) -> Result<(Options, Typed)> {
    if let Some(folder) = args.resumed_folder() {
        let cannot = || format!("cannot resume {}", folder.display());
        if let Some(manifest) = Manifest::read(folder).with_context(cannot)? {
            let typed = manifest.options.into_iter().chain(args.typed.clone()).collect();
            return Ok((Options::parse(&typed).with_context(cannot)?, typed));
        }
    }
    Ok((args.options.clone(), args.typed.clone()))
}

/// The checkpoint to go on from. The run's own comes first, since the job may have been restarted.
pub fn saved_state<'a>(
    args: &'a Args,
    run_dir: Option<&'a Path>,
) -> Result<Option<(&'a Path, State)>> {
    for folder in run_dir.into_iter().chain(args.resumed_folder()).filter(|path| path.is_dir()) {
        if let Some(state) = State::load(folder)? {
            return Ok(Some((folder, state)));
        }
    }
    Ok(None)
}

/// Refuses a job that has nothing to resume, or that would write over another run. Gives the
/// rounds that the checkpoint has done, if there is one.
pub fn check(
    experiment: &Experiment,
    args: &Args,
    run_dir: Option<&Path>,
    hosts: usize,
) -> Result<Option<usize>> {
    // Read before the checkpoint, which a running job writes first.
    let manifest = run_dir.map(Manifest::read).transpose()?.flatten();
    let saved = saved_state(args, run_dir)?;
    // Of several hosts, one has the folder and hands the state to the rest.
    if let (Some(folder), None, 1) = (args.resumed_folder(), &saved, hosts) {
        bail!(
            "cannot resume {}: it has no checkpoint; name a fedavg run's folder",
            folder.display()
        );
    }
    if let Some(folder) = run_dir.filter(|_| manifest.is_some()) {
        ensure!(
            saved.as_ref().is_some_and(|&(source, _)| source == folder),
            "{} holds a run without its checkpoint; choose another --run-dir",
            folder.display()
        );
    }
    let Some((folder, state)) = saved else { return Ok(None) };
    let done = state.rounds().len();
    let same_run = same_data(experiment, folder, &state)
        .and_then(|()| Ok(experiment.rounds(Some(state))?.check()?));
    same_run.map(|()| Some(done)).with_context(|| match args.resume {
        Some(_) => format!("cannot resume {}", folder.display()),
        None => format!("{} holds another run; choose another --run-dir", folder.display()),
    })
}

/// The digest is of values alone, so the names of columns and classes are compared beside it.
fn same_data(experiment: &Experiment, folder: &Path, state: &State) -> Result<()> {
    if let Some(then) = Inputs::read(folder)? {
        let now = Inputs::of(&experiment.data);
        same_names("feature", &now.feature_columns, &then.feature_columns)?;
        same_names("class", &now.classes, &then.classes)?;
    }
    ensure!(
        state.settings().get(DATA_DIGEST) == experiment.settings.get(DATA_DIGEST),
        "the training or test samples are not that run's ({DATA_DIGEST} differs)"
    );
    Ok(())
}

fn same_names(what: &str, now: &[String], then: &[String]) -> Result<()> {
    let Some(index) = (0..now.len().max(then.len())).find(|&i| now.get(i) != then.get(i)) else {
        return Ok(());
    };
    let [now, then] = [now, then]
        .map(|names| names.get(index).map_or("not named".to_owned(), |name| format!("{name:?}")));
    bail!(
        "{what} {} is {now}, but was {then} in that run; keep the names and their order",
        index + 1
    )
}
