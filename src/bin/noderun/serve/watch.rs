//! Follows a job from its rendezvous to its end, unless a signal comes first.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal};
use noderun_actors::membership::lost;
use noderun_actors::{Config, Event, Failure, Loss, Roster, System};

use super::Role;
use crate::output;

/// How long the job gets to hear why this process stops.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(1);

/// A job's bad end.
pub struct Failed {
    pub cause: Failure,
    pub status: i32,
    /// Whether launchers with restarts left would meet again.
    pub may_restart: bool,
}

impl From<Failure> for Failed {
    fn from(cause: Failure) -> Self {
        Self { status: cause.exit_status(), cause, may_restart: false }
    }
}

enum News {
    /// From the node of the attempt with this number.
    Node(u32, Event),
    Signal(Signal),
}

pub struct Watch {
    sender: Sender<News>,
    news: Receiver<News>,
}

impl Watch {
    /// Call it before any other thread starts, since each inherits the mask of signals.
    pub fn new() -> Result<Self> {
        let (sender, news) = mpsc::channel();
        let signals = Signal::SIGINT | Signal::SIGTERM;
        SigSet::thread_block(&signals)?;
        let caught = sender.clone();
        let catch = move || signals.wait().map(|signal| drop(caught.send(News::Signal(signal))));
        std::thread::Builder::new().name("signals".into()).spawn(catch)?;
        Ok(Self { sender, news })
    }

    /// Takes part in one attempt at the job.
    pub fn attempt(&self, role: Role, config: Config) -> Result<(), Failed> {
        let (number, place) = (config.attempt, config.rendezvous.join(","));
        let origin = config.secret.origin().to_owned();
        let system = Arc::new(System::start(config)?);
        if role != Role::Scheduler {
            noderun::internal::serve(system.clone());
        }
        let sender = self.sender.clone();
        system.subscribe(move |event| drop(sender.send(News::Node(number, event.clone()))));
        output::note(format_args!(
            "noderun: {role} of the job that meets at {place} (UDP), with the secret in {origin}"
        ));
        let outcome = self.follow(number, &system);
        system.leave();
        outcome
    }

    /// The node has a deadline for each of its waits, and a job may run for as long as it likes.
    fn follow(&self, number: u32, system: &System) -> Result<(), Failed> {
        let mut epoch = 0;
        for news in &self.news {
            match news {
                News::Signal(signal) => return Err(withdraw(system, signal)),
                News::Node(attempt, _) if attempt != number => {}
                News::Node(_, Event::Roster(roster)) => tell(&roster, &mut epoch),
                News::Node(_, Event::Dropped { .. }) => {}
                News::Node(_, Event::Finished) => break,
                News::Node(_, Event::Failed(cause)) => {
                    let may_restart = system.roster().is_some_and(|job| meets_again(&job, &cause));
                    return Err(Failed { may_restart, ..cause.into() });
                }
            }
        }
        Ok(())
    }
}

/// Says who was lost, and who works together if that is no longer those of `epoch`.
fn tell(roster: &Roster, epoch: &mut u64) {
    roster.losses.iter().for_each(output::warn);
    if std::mem::replace(epoch, roster.epoch) != roster.epoch {
        let count = |count, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        let ranks = count(roster.ranks().count(), "rank");
        let servers = count(roster.servers().count(), "server");
        output::note(format_args!("noderun: the job runs with {ranks} and {servers}"));
    }
}

/// A strict job starts again when it has lost a rank, and no host.
fn meets_again(roster: &Roster, cause: &Failure) -> bool {
    let is_rank = |who: &str| roster.ranks().any(|rank| rank.to_string() == who);
    roster.min_world_size.is_none()
        && match cause {
            Failure::Exited { .. } => true,
            Failure::Lost { who, .. } => is_rank(who),
            _ => false,
        }
}

/// Leaves because of a signal. That ends a strict job; an elastic one may go on.
fn withdraw(system: &System, signal: Signal) -> Failed {
    let roster = system.roster();
    let cause = match roster.as_ref().and_then(|roster| roster.member(system.id())) {
        Some(me) => {
            let report = lost(me, Loss::Other(format!("got {signal}")));
            system.report(report.clone());
            system.wait_for(Instant::now() + FAREWELL_TIMEOUT, |view| view.is_over.then_some(()));
            report.failure
        }
        None => Failure::Aborted(format!("got {signal} before it began")),
    };
    Failed { status: 128 + signal as i32, ..cause.into() }
}
