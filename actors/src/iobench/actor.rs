//! The I/O-bench actor. It only keeps the books: a sweep's I/O never touches the node's thread.

use std::collections::HashMap;
use std::time::Instant;

use actix::{Actor, Context, Handler, ResponseFuture};
use serde::{Deserialize, Serialize};

use super::running::{News, Running};
use super::{Plan, Report, SweepError};
use crate::rpc::request;

/// Checks a plan and starts its sweep. The reply is a report that has no runs yet.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Start {
    /// Names the sweep. The asker draws it, so that it can stop one whose reply it never got.
    pub ticket: u64,
    /// What to do.
    pub plan: Plan,
}

/// Asks what a sweep has found.
#[derive(Debug, Serialize, Deserialize)]
pub struct Fetch {
    /// The sweep.
    pub ticket: u64,
    /// How many findings the asker has.
    pub known: usize,
}

/// Stops a sweep if it still runs, and forgets it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Forget {
    /// The sweep.
    pub ticket: u64,
}

request! {
    IoBench as "iobench";
    Start -> Result<Report, SweepError>;
    Fetch -> Result<News, SweepError>;
    Forget -> ();
}

/// Its sweeps stop with it, so a rebuilt actor starts clean.
#[derive(Default)]
pub(crate) struct IoBench {
    sweeps: HashMap<u64, Running>,
}

impl Actor for IoBench {
    type Context = Context<Self>;
}

impl Handler<Start> for IoBench {
    type Result = ResponseFuture<Result<Report, SweepError>>;

    fn handle(&mut self, Start { ticket, plan }: Start, _: &mut Context<Self>) -> Self::Result {
        let (sender, checked) = tokio::sync::oneshot::channel();
        let started = if self.sweeps.values().any(Running::is_busy) {
            Err(SweepError::Refused("a sweep is already running; wait for it to end".to_owned()))
        } else {
            Running::start(plan, |checked| drop(sender.send(checked)))
        };
        let started = started.map(|running| drop(self.sweeps.insert(ticket, running)));
        Box::pin(async move {
            started?;
            checked
                .await
                .map_err(|_| SweepError::Failed("checking the plan panicked".to_owned()))?
        })
    }
}

impl Handler<Fetch> for IoBench {
    type Result = Result<News, SweepError>;

    fn handle(&mut self, Fetch { ticket, known }: Fetch, _: &mut Context<Self>) -> Self::Result {
        match self.sweeps.get_mut(&ticket) {
            Some(running) => Ok(running.news(known, Instant::now())),
            None => Err(SweepError::Failed(
                "the sweep was lost with its actor; start it again".to_owned(),
            )),
        }
    }
}

impl Handler<Forget> for IoBench {
    type Result = ();

    fn handle(&mut self, Forget { ticket }: Forget, _: &mut Context<Self>) {
        self.sweeps.remove(&ticket);
    }
}
