//! One go at the job: a rendezvous, this host's ranks, and their end.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use noderun_actors::worker::children::{Children, Console, Ended, Signal, Wake};
use noderun_actors::{Config, Event, Failure, Member, Roster, System};

use super::last_words::LastWords;
use super::ranks::{self, Ranks};
use super::recovery::Recovery;
use super::setup::Setup;
use super::ssh::remote::host_name;
use super::summary;
use crate::profile::Courier;

/// After a failure, ranks that embed noderun get an error from their call. They have this long to
/// act on it before a signal comes.
const TIME_TO_REACT: Duration = Duration::from_secs(1);

pub enum Message {
    /// From the node of the attempt with this number.
    Node(u32, Event),
    /// From the starter: another host has given up.
    Abandon,
}

pub enum Ending {
    Finished,
    Failed(Failed),
    /// Another host failed before the rendezvous, and has said why.
    Abandoned,
}

pub struct Failed {
    pub cause: Failure,
    /// What the ranks of a built-in job ended with, if that has not been shown.
    pub errors: Vec<String>,
    /// This host's ranks that were still running then.
    pub stopped: Vec<usize>,
    /// Whether every launcher is still there to meet again.
    pub has_all_hosts: bool,
    /// Whether this launcher is the one to tell, where all print to one place.
    pub is_speaker: bool,
}

/// Why the ranks are to stop.
enum Stop {
    Finished,
    Failed(Failure),
    Signalled(Signal),
    Abandoned,
}

pub struct Attempt<'a> {
    number: u32,
    setup: &'a Setup<'a>,
    ranks: &'a mut Ranks,
    children: &'a mut Children<Message>,
    console: &'a Console,
    system: System,
    roster: Option<Arc<Roster>>,
    courier: Option<Courier>,
    recovery: Recovery,
    /// Without it, ranks print their errors themselves.
    last_words: Option<LastWords>,
    /// Whether the node has been told of an end: a strict job's failed rank, or that all are done.
    has_reported: bool,
}

impl<'a> Attempt<'a> {
    pub fn run(
        number: u32,
        setup: &'a Setup,
        ranks: &'a mut Ranks,
        children: &'a mut Children<Message>,
        console: &'a Console,
    ) -> Ending {
        let system = match System::start(Config { attempt: number, ..setup.config.clone() }) {
            Ok(system) => system,
            Err(cause) => {
                return Ending::Failed(Failed {
                    cause,
                    errors: Vec::new(),
                    stopped: Vec::new(),
                    has_all_hosts: false,
                    is_speaker: true,
                });
            }
        };
        system.worker().show_children(children.table());
        let send = children.sender();
        system.subscribe(move |event| send(Message::Node(number, event.clone())));
        let recovery =
            Recovery::new(setup.options.max_restarts, setup.config.settings.silence_timeout());
        let mut attempt = Self {
            number,
            setup,
            ranks,
            children,
            console,
            system,
            roster: None,
            courier: None,
            recovery,
            last_words: setup.job.and_then(|_| LastWords::new().ok()),
            has_reported: false,
        };
        let stop = attempt.supervise();
        attempt.end(stop)
    }

    /// The node has a deadline for each of its waits, and ranks may run for as long as they like.
    fn supervise(&mut self) -> Stop {
        let mut has_finished = false;
        loop {
            match self.children.next(None) {
                Some(wake) if wake.ends_the_launcher() => return Stop::Signalled(wake.signal()),
                Some(Wake::Signal(Signal::SIGTSTP)) => self.children.suspend(),
                Some(Wake::Signal(signal)) => self.children.forward(signal),
                Some(Wake::Ended(ended)) => self.rank_ended(ended),
                Some(Wake::Other(Message::Abandon)) if self.roster.is_none() => {
                    return Stop::Abandoned;
                }
                Some(Wake::Other(Message::Node(number, event))) if number == self.number => {
                    match event {
                        Event::Roster(roster) => self.take_roster(roster),
                        Event::Dropped { rank } => self.rank_dropped(rank),
                        Event::Failed(cause) => return Stop::Failed(cause),
                        Event::Finished => has_finished = true,
                    }
                }
                _ => {}
            }
            if self.children.running().any(|rank| !self.recovery.dropped.contains(&rank)) {
                continue;
            }
            if has_finished {
                return Stop::Finished;
            }
            if self.roster.is_some() && !std::mem::replace(&mut self.has_reported, true) {
                if self.recovery.dropped.is_empty() {
                    self.deliver_profile();
                }
                self.system.done();
            }
        }
    }

    fn take_roster(&mut self, roster: Arc<Roster>) {
        self.recovery.is_closing = roster.closing;
        if self.roster.replace(roster.clone()).is_some() {
            let is_first =
                roster.launchers().next().is_some_and(|first| first.id == self.system.id());
            if is_first || !self.setup.shares_output() {
                let news = roster.losses.iter().filter(|loss| !self.recovery.knows(loss));
                news.for_each(|loss| summary::report_loss(loss, self.setup, self.console, None));
            }
            return;
        }
        if let Err(error) = self.ranks.seat(self.setup, &self.system, &roster, self.console) {
            self.has_reported = true;
            return self.system.fail(Failure::Setup(format!("on {}: {error:#}", host_name())));
        }
        if let Some(run_dir) = self.ranks.run_dir.as_deref().filter(|_| self.setup.options.profile)
        {
            self.courier = Some(Courier::start(&self.system, run_dir, self.ranks.range.clone()));
        }
        self.ranks.range.clone().for_each(|rank| self.start(rank, self.number));
    }

    fn start(&mut self, rank: usize, restarts: u32) {
        let started = self.ranks.spec(self.setup, rank, restarts).and_then(|mut spec| {
            spec.command.envs(self.courier.iter().flat_map(|courier| courier.variables(rank)));
            spec.command.envs(self.last_words.as_ref().map(LastWords::variable));
            Ok(self.children.spawn(spec)?)
        });
        if let Err(error) = started {
            let (host, program) = (host_name(), &self.setup.program);
            self.has_reported = true;
            self.system.fail(Failure::Aborted(format!(
                "{host} cannot start rank {rank} ({program}): {error:#}"
            )));
        }
    }

    fn rank_ended(&mut self, Ended { id: rank, mut exit }: Ended) {
        if let Some(words) = self.last_words() {
            words.add_to(&mut exit, rank);
        }
        self.recovery.dropped.remove(&rank);
        if exit.is_success() || !self.is_elastic() {
            self.has_reported |= !exit.is_success();
            return self.system.rank_exited(rank, exit, false);
        }
        // What it left running may hold a device that its successor needs.
        self.children.kill_group(&exit);
        let loss = Failure::Exited { rank, host: host_name(), exit: exit.clone() };
        let restart = self.recovery.failed(rank, loss.clone(), Instant::now());
        summary::report_errors(&self.unshown_errors(), self.console);
        summary::report_loss(&loss, self.setup, self.console, restart);
        self.system.rank_exited(rank, exit, restart.is_some());
        restart.into_iter().for_each(|count| self.start(rank, count));
    }

    fn last_words(&mut self) -> Option<&mut LastWords> {
        let words = self.last_words.as_mut()?;
        words.receive(|rank| ranks::log(self.setup, rank));
        Some(words)
    }

    fn unshown_errors(&mut self) -> Vec<String> {
        self.last_words().map_or_else(Vec::new, |words| words.news().to_vec())
    }

    fn rank_dropped(&mut self, rank: usize) {
        if self.children.running().any(|running| running == rank)
            && self.recovery.replaces_dropped(rank, Instant::now())
        {
            // It is waited for after all, since its exit starts the successor.
            self.recovery.dropped.remove(&rank);
            self.children.kill(rank);
        }
    }

    fn end(mut self, stop: Stop) -> Ending {
        let stopped = self.children.running().collect();
        let mut grace = self.setup.options.grace_period;
        let (cause, signal) = match stop {
            Stop::Abandoned => return Ending::Abandoned,
            Stop::Finished => (None, Signal::SIGTERM),
            Stop::Signalled(signal) => {
                grace *= u32::from(signal != Signal::SIGKILL);
                (Some(self.withdraw(signal)), signal)
            }
            Stop::Failed(cause @ Failure::Interrupted { signal, .. }) => {
                let signal =
                    Signal::try_from(signal).ok().filter(|&signal| signal != Signal::SIGKILL);
                (Some(cause), signal.unwrap_or(Signal::SIGTERM))
            }
            Stop::Failed(cause) => {
                self.let_members_react(&cause);
                (Some(cause), Signal::SIGTERM)
            }
        };
        let left = self.children.stop(signal, grace);
        if !left.is_empty() {
            self.console.say(format!(
                "noderun: warning: processes {left:?} outlast SIGKILL; a device or a mount may hang"
            ));
        }
        self.deliver_profile();
        self.system.leave();
        let Some(cause) = cause else { return Ending::Finished };

        let errors = self.unshown_errors();
        let lost = if let Failure::Lost { who, .. } = &cause { Some(who) } else { None };
        let is_lost = |launcher: &Member| lost == Some(&launcher.to_string());
        let launchers = || self.roster.iter().flat_map(|roster| roster.launchers());
        let has_all_hosts = self.roster.is_some() && !launchers().any(is_lost);
        let speaker = launchers().find(|launcher| !is_lost(launcher));
        let is_speaker = speaker.is_none_or(|speaker| speaker.id == self.system.id());
        Ending::Failed(Failed { cause, errors, stopped, has_all_hosts, is_speaker })
    }

    /// Ends the job because of a signal. An elastic job only loses this host, unless it was Ctrl-C.
    fn withdraw(&self, signal: Signal) -> Failure {
        let own = Failure::Interrupted { host: host_name(), signal: signal as i32 };
        if self.is_elastic() && signal != Signal::SIGINT {
            self.system.leave();
            return own;
        }
        self.system.fail(own.clone());
        let first =
            self.system.wait_for(Instant::now() + TIME_TO_REACT, |view| view.failure.clone());
        first.unwrap_or(own)
    }

    fn let_members_react(&mut self, cause: &Failure) {
        let lost = if let Failure::Lost { ranks, .. } = cause { &ranks[..] } else { &[] };
        let members =
            self.roster.iter().flat_map(|roster| roster.ranks()).filter_map(|member| member.rank());
        let members: BTreeSet<_> = members.filter(|rank| !lost.contains(rank)).collect();
        let deadline = Instant::now() + TIME_TO_REACT;
        while self.children.interruptions() == 0
            && self.children.running().any(|rank| members.contains(&rank))
            && self.children.next(Some(deadline)).is_some()
        {}
    }

    fn deliver_profile(&mut self) {
        if let Some(courier) = self.courier.take() {
            let before = self.children.interruptions();
            self.children.flush(Some(Instant::now() + TIME_TO_REACT));
            courier.finish(&|| self.children.interruptions() > before);
        }
    }

    fn is_elastic(&self) -> bool {
        self.setup.config.settings.min_world_size.is_some()
    }
}
