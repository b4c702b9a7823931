//! One host's launcher: checks its part of the job, starts its ranks, and sees them to their end.

mod attempt;
mod position;
mod ranks;
pub mod setup;
mod summary;
mod traces;

use anyhow::Result;
use noderun_actors::Secret;

use self::attempt::{Attempt, Message};
use self::ranks::Ranks;
use self::setup::Setup;
use crate::children::{Children, Console, Terminals};
use crate::ssh::remote;
use crate::{BadUsage, LaunchConfig};

/// Runs this host's part of the job, as often as `--max-restarts` allows.
pub fn run(config: &LaunchConfig) -> Result<u8> {
    let mut setup = Setup::new(config, || Ok(Secret::load()?)).map_err(BadUsage)?;
    let terminals =
        setup.assignment.map_or_else(Terminals::here, |assignment| assignment.terminals);
    let console = Console::open(terminals, setup.is_one_rank())?;
    let mut ranks = Ranks::prepare(&setup).map_err(BadUsage)?;
    let mut children = Children::new(console)?;
    if setup.assignment.is_some() {
        let send = children.sender();
        let abandon = move || send(Message::Abandon);
        let Some((rendezvous, input)) = remote::await_start(&config.settings, abandon)? else {
            return Ok(1);
        };
        setup.meet_at(rendezvous);
        ranks.input = Some(input);
    }

    loop {
        if let Some(status) = Attempt::run(&setup, &mut ranks, &mut children) {
            return children.finish(Ok(status));
        }
        setup.node.attempt += 1;
    }
}
