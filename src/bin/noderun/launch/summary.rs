//! What the launcher says when ranks fail.

use std::fmt::{Display, Write};

use noderun_actors::worker::children::{Console, Signal};
use noderun_actors::{Exit, ExitStatus, Failure, show_ranks};

use super::attempt::Failed;
use super::ranks;
use super::setup::Setup;
use super::ssh::remote::host_name;
use crate::output::printable;

/// Tells of an attempt's first cause, apart from all that followed, and gives the exit status.
pub fn report(failed: &Failed, setup: &Setup, console: &Console, restart: Option<u32>) -> u8 {
    let Failed { cause, errors, stopped, is_speaker, .. } = failed;
    let status = failing_status(cause.exit_status());
    if status == 128 + Signal::SIGPIPE as u8 && console.stdout_failure().is_some() {
        // As with `| head`: the reader has all that it wanted.
        return if setup.job.is_some() { 0 } else { status };
    }
    report_errors(errors.iter().filter(|error| !is_told_by(cause, error)), console);
    if setup.shares_output() && !is_speaker {
        return status;
    }
    let mut text = match cause {
        Failure::Setup(_) | Failure::Join(_) if setup.assignment.is_some() => {
            format!("noderun: error: on {}: {cause}", host_name())
        }
        // The other hosts of an elastic job may be going on.
        Failure::Lost { .. } if setup.config.settings.min_world_size.is_some() => {
            format!("noderun: this host's part in the job has ended: {cause}")
        }
        _ => headline(cause),
    };
    if let Failure::Exited { rank, exit, .. } = cause {
        text += &details(*rank, exit, setup);
        let others: Vec<_> = stopped.iter().copied().filter(|other| other != rank).collect();
        if !others.is_empty() {
            let _ = write!(text, "\n  That stopped {} on {}.", show_ranks(others), host_name());
        }
    }
    if let Some(count) = restart {
        let _ = write!(
            text,
            "\nnoderun: starting all ranks again ({count} of {})",
            setup.options.max_restarts
        );
    }
    console.say(text);
    status
}

/// The first line about a job's bad end.
pub fn headline(cause: &Failure) -> String {
    match cause {
        Failure::Setup(_) | Failure::Join(_) => format!("noderun: error: {cause}"),
        Failure::Interrupted { .. } => format!("noderun: stopped: {cause}"),
        _ => format!("noderun: the job failed: {cause}"),
    }
}

/// `status` as one that a process can exit with, and that nobody takes for a success.
pub fn failing_status(status: i32) -> u8 {
    u8::try_from(status).ok().filter(|&status| status != 0).unwrap_or(1)
}

/// Whether a rank's error is this cause, or what the cause says about it.
fn is_told_by(cause: &Failure, error: &str) -> bool {
    let text = cause.to_string();
    error.ends_with(&text)
        || text.ends_with(error)
        || matches!(cause, Failure::Exited { exit, .. } if error.lines().eq(&exit.last_lines))
}

/// Prints errors on behalf of a built-in job's ranks.
pub fn report_errors<'a>(errors: impl IntoIterator<Item = &'a String>, console: &Console) {
    errors.into_iter().for_each(|error| console.say(format_args!("noderun: error: {error}")));
}

/// Tells of a member that an elastic job may do without.
pub fn report_loss(loss: impl Display, setup: &Setup, console: &Console, restart: Option<u32>) {
    let most = setup.options.max_restarts;
    let next = restart.map(|count| format!("; starting it again ({count} of {most})"));
    console.say(format!("noderun: warning: {loss}{}", next.unwrap_or_default()));
}

fn details(rank: usize, exit: &Exit, setup: &Setup) -> String {
    let mut text = String::new();
    if !exit.last_lines.is_empty() {
        text += if setup.job.is_some() { ":" } else { "\n  The end of its standard error:" };
    }
    for line in &exit.last_lines {
        let _ = write!(text, "\n    {}", printable(&line.replace('\t', "    ")));
    }
    if let Some(log) = ranks::log(setup, rank) {
        let _ = write!(text, "\n  Its whole output is in {} on its host.", log.display());
    }
    let is_crash = |signal| {
        use Signal::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV};
        matches!(Signal::try_from(signal), Ok(SIGSEGV | SIGBUS | SIGILL | SIGFPE | SIGABRT))
    };
    match exit.status {
        ExitStatus::OutOfMemory => {
            text += "\n  Give the job more memory, or run fewer ranks on each host."
        }
        ExitStatus::Signal(signal) if is_crash(signal) => {
            text += "\n  For a backtrace, run again with --gdb."
        }
        _ => {}
    }
    text
}
