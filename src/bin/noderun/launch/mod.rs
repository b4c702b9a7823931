//! The launcher: checks a job, starts this host's ranks, and sees them to their end.

mod attempt;
mod dry_run;
mod hosts;
pub mod last_words;
mod layout;
mod ports;
mod program;
mod ranks;
mod recovery;
mod setup;
mod ssh;
mod summary;

use std::os::unix::process::CommandExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::unistd;
use noderun_actors::environment::{self, Dmlc, DmlcRole, Variables};
use noderun_actors::worker::children::{self, Children, Console, Side, Terminals};
use noderun_actors::{ExitStatus, Failure, Settings};

use crate::cli::{Cli, Options, Words};
use crate::output;
use attempt::{Attempt, Ending, Message};
use program::Program;
use ranks::Ranks;
use setup::Setup;
pub use ssh::REQUEST_FLAG;
pub use ssh::remote::become_launcher;
use ssh::{Fleet, remote};
pub use summary::{failing_status, headline};

/// An error in the options or the input, found before any rank started: exit status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
pub struct BadUsage(pub anyhow::Error);

/// Runs the job that the command line describes, and gives the exit status.
pub fn run(cli: &Cli, words: &Words) -> Result<u8> {
    let variables = Variables::current();
    let settings = cli.options.settings.read(&variables).map_err(BadUsage)?;
    if !variables.has(environment::LAUNCHER)
        && let Some(dmlc) = Dmlc::detect(&variables).map_err(|error| BadUsage(error.into()))?
        && !matches!(dmlc.role, DmlcRole::Worker { .. })
    {
        return serve(&dmlc, settings, &cli.options, &variables, words);
    }
    if cli.command.is_none() && cli.program.is_empty() {
        let advice = "try `noderun -n 2 fedavg`, or see `noderun --help`";
        bail!(BadUsage(anyhow::anyhow!("name a program or a command; {advice}")));
    }
    let fleet = Fleet::from_options(&cli.options, &settings).map_err(BadUsage)?;
    if cli.options.dry_run {
        let plan = match fleet {
            Some(fleet) => dry_run::fleet(&fleet, &cli.options, &settings, words),
            None => Setup::new(cli, words, &variables, settings).and_then(|it| dry_run::host(&it)),
        };
        return dry_run::show(&plan.map_err(BadUsage)?, cli, words).map(|()| 0);
    }

    leave_input_to_the_foreground()?;
    match (children::guard().context("cannot start the launcher")?, fleet) {
        (Side::Outer(ExitStatus::Code(code)), _) => Ok(code as u8),
        (Side::Outer(status), _) => {
            output::note(format_args!("noderun: error: the launcher {status}"));
            Ok(status.as_shell_reports() as u8)
        }
        (Side::Inner, Some(fleet)) => fleet.run(words),
        (Side::Inner, None) => {
            launch(Setup::new(cli, words, &variables, settings).map_err(BadUsage)?)
        }
    }
}

/// Runs this host's part of the job, as often as `--max-restarts` allows.
fn launch(mut setup: Setup) -> Result<u8> {
    let terminals =
        setup.assignment.map_or_else(Terminals::here, |assignment| assignment.terminals);
    let console = Console::open(terminals, setup.is_one_rank())?;
    let mut ranks = Ranks::prepare(&setup).map_err(BadUsage)?;
    let mut children = Children::new(console.clone())?;
    if setup.assignment.is_some() {
        let send = children.sender();
        let abandon = move || send(Message::Abandon);
        let Some((rendezvous, input)) = remote::await_start(&setup.config.settings, abandon)?
        else {
            return Ok(1);
        };
        setup.meet_at(rendezvous);
        ranks.input = Some(input);
    }

    let mut number = 0;
    let status = loop {
        let failed = match Attempt::run(number, &setup, &mut ranks, &mut children, &console) {
            Ending::Finished => break Ok(0),
            Ending::Abandoned => break Ok(1),
            Ending::Failed(failed) => failed,
        };
        children.flush(timeout(&children));
        let restarts = matches!(failed.cause, Failure::Exited { .. } | Failure::Lost { .. })
            && failed.has_all_hosts
            && setup.config.settings.min_world_size.is_none()
            && number < setup.options.max_restarts
            && children.interruptions() == 0
            && console.stdout_failure().is_none();
        number += 1;
        let status = summary::report(&failed, &setup, &console, restarts.then_some(number));
        if !restarts {
            break Ok(status);
        }
    };
    finish(&mut children, &console, status)
}

/// Waits for the last output to be written. A job whose results were lost has not succeeded.
fn finish<E: Send + 'static>(
    children: &mut Children<E>,
    console: &Console,
    status: Result<u8>,
) -> Result<u8> {
    children.flush(timeout(children));
    let is_lost =
        console.stdout_failure().is_some_and(|kind| kind != std::io::ErrorKind::BrokenPipe);
    status.map(|status| if status == 0 && is_lost { 1 } else { status })
}

/// A slow reader may take its time, unless somebody has asked the launcher to stop.
fn timeout<E: Send + 'static>(children: &Children<E>) -> Option<Instant> {
    (children.interruptions() > 0).then(|| Instant::now() + Duration::from_secs(1))
}

/// A job in the background must not take what is typed for the shell. Job control cannot see to
/// that, since the inner launcher and its ranks have no controlling terminal.
fn leave_input_to_the_foreground() -> Result<()> {
    if unistd::tcgetpgrp(std::io::stdin()).is_ok_and(|foreground| foreground != unistd::getpgrp()) {
        unistd::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    }
    Ok(())
}

/// BytePS's server and scheduler roles, which ignore the program.
fn serve(
    dmlc: &Dmlc,
    settings: Settings,
    options: &Options,
    variables: &Variables,
    words: &Words,
) -> Result<u8> {
    let role = if dmlc.role == DmlcRole::Server { "server" } else { "scheduler" };
    let Some(scheduler) = &dmlc.scheduler else {
        output::note(format_args!("noderun: a sole worker needs no {role}"));
        return Ok(0);
    };
    if options.dry_run {
        let plan = format!("{role} of the job that meets at {scheduler}, over UDP");
        return output::print(plan).map(|()| 0);
    }
    if options.gdb || variables.is_on(program::GDB_SWITCH) {
        let others: Vec<_> = words.launch.iter().filter(|word| *word != "--gdb").cloned().collect();
        let path = std::env::var_os("PATH").unwrap_or_default();
        let debugged = Program::noderun(&others)?.under_gdb(&path).map_err(BadUsage)?;
        return Err(debugged.command().env_remove(program::GDB_SWITCH).exec().into());
    }
    output::note(format_args!("BytePS launching {role}"));
    crate::serve::run_dmlc(dmlc, settings, options)
}
