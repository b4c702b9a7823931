//! Hosts, processes and a network on a simulated clock. It stands in for the supervisor's shell
//! and for the launcher, and checks the invariants as it goes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use noderun_actors::membership::message::{JoinRequest, Message};
use noderun_actors::membership::{BEAT, Membership, Output, Quorum};
use noderun_actors::{Event, Exit, ExitStatus, Failure, Member, NodeId, Roster, Seat, Settings};

use super::network::{Dice, Network};
use super::trainer::Trainer;

pub const HEARTBEAT_TIMEOUT: Duration = Duration::from_millis(800);
/// How long a killed neighbour takes to be noticed by its lifeline.
const GONE_AFTER: Duration = Duration::from_millis(500);
/// Passes that each rank's executor gets in one beat.
const PASSES: usize = 3;

#[derive(Clone, Copy)]
pub struct Faults {
    pub max_delay_ms: u64,
    /// No two messages in a row are lost on one connection, so loss alone evicts nobody.
    pub loss_percent: u64,
}

impl Faults {
    pub const NONE: Self = Self { max_delay_ms: 2, loss_percent: 0 };
}

enum Happening {
    Tick,
    Message(NodeId, Box<Message>),
    Connected(NodeId),
    Gone(NodeId),
}

struct Process {
    seat: Seat,
    /// Its launcher, or itself.
    host: NodeId,
    membership: Membership,
    trainer: Trainer,
    is_alive: bool,
    has_children: bool,
    failure: Option<Failure>,
    last_tick: Duration,
    frozen_until: Duration,
    /// Until then, it reaches only hosts with the same value.
    cut_off_until: Duration,
    /// Its connections, each with whether the last message on it was lost.
    connections: BTreeMap<NodeId, bool>,
}

pub struct World {
    pub dice: Dice,
    pub now: Duration,
    pub restarts_ranks: bool,
    pub replaces_dropped_ranks: bool,
    pub quorum: Option<Quorum>,
    /// The first broken invariant.
    pub violation: Option<String>,
    /// Every roster that anybody has installed, by job and version.
    pub rosters: BTreeMap<(u64, u64), Arc<Roster>>,
    /// When a round was last reported, and in which epoch.
    pub last_report: (Duration, u64),
    faults: Faults,
    settings: Settings,
    processes: Vec<Process>,
    agenda: BTreeMap<(Duration, u64), (NodeId, Happening)>,
    scheduled: u64,
    data: Network,
    results: BTreeMap<(u64, u64), u64>,
}

/// Simulated nodes find each other by id, so the launcher's address is never used.
fn child(rank: usize) -> Seat {
    Seat::Child { rank, launcher: ([127, 0, 0, 1], 0).into() }
}

impl World {
    pub fn new(seed: u64, faults: Faults, min_world_size: Option<usize>) -> Self {
        Self {
            dice: Dice(seed),
            now: Duration::ZERO,
            restarts_ranks: min_world_size.is_some(),
            replaces_dropped_ranks: true,
            quorum: None,
            violation: None,
            rosters: BTreeMap::new(),
            last_report: Default::default(),
            faults,
            settings: Settings {
                join_timeout: Some(Duration::from_secs(60)),
                heartbeat_timeout: Some(HEARTBEAT_TIMEOUT),
                min_world_size,
                ..Settings::default()
            },
            processes: Vec::new(),
            agenda: BTreeMap::new(),
            scheduled: 0,
            data: Network::new(seed, 4096, 1),
            results: BTreeMap::new(),
        }
    }

    pub fn start_launcher(&mut self, node_rank: usize, hosts: usize, slots: usize) -> NodeId {
        let (node_rank, slots) = (Some(node_rank), Some(slots));
        self.start(Seat::Launcher {
            node_rank,
            nnodes: hosts,
            world_size: None,
            slots,
            dynamic: None,
        })
    }

    /// Starts a launcher or a direct rank.
    pub fn start(&mut self, seat: Seat) -> NodeId {
        self.spawn(seat, None)
    }

    fn spawn(&mut self, seat: Seat, launcher: Option<NodeId>) -> NodeId {
        let id = NodeId(self.processes.len() as u64);
        let process = ("host".into(), id.0 as u32);
        let me = JoinRequest::new(id, seat, &self.settings, process, Arc::default());
        let is_first =
            matches!(seat, Seat::Launcher { node_rank: Some(0), .. } | Seat::Rank { rank: 0, .. });
        let founder = is_first.then_some((id.0, 0));
        let mut membership = Membership::new(me, founder, self.settings.clone());
        if let Some(quorum) = self.quorum {
            membership = membership.with_quorum(quorum);
        }
        self.processes.push(Process {
            seat,
            host: launcher.unwrap_or(id),
            membership,
            trainer: Trainer::default(),
            is_alive: true,
            has_children: false,
            failure: None,
            last_tick: self.now,
            frozen_until: Duration::ZERO,
            cut_off_until: Duration::ZERO,
            connections: BTreeMap::new(),
        });
        let phase = Duration::from_millis(self.dice.below(BEAT.as_millis() as u64));
        self.schedule(phase, id, Happening::Tick);
        self.carry_out(id);
        id
    }

    pub fn run(&mut self, duration: Duration) {
        let end = self.now + duration;
        while let Some(next) = self.agenda.first_entry().filter(|next| next.key().0 <= end) {
            let ((time, _), (node, happening)) = next.remove_entry();
            self.now = time;
            let process = self.at(node);
            match process.frozen_until.checked_sub(time).filter(|left| !left.is_zero()) {
                _ if !process.is_alive => {}
                Some(left) => self.schedule(left, node, happening),
                None => self.happen(node, happening),
            }
        }
        self.now = end;
    }

    fn happen(&mut self, node: NodeId, happening: Happening) {
        match happening {
            Happening::Message(from, message) => {
                self.at(node).membership.handle_message(from, *message)
            }
            Happening::Gone(peer) => self.at(node).membership.handle_gone(peer),
            Happening::Connected(peer) if self.reaches(node, peer) => {
                self.at(node).connections.entry(peer).or_default();
                self.at(peer).connections.entry(node).or_default();
                self.at(node).membership.handle_connected(peer);
            }
            Happening::Connected(_) => {}
            Happening::Tick => {
                let (now, process) = (self.now, self.at(node));
                process
                    .membership
                    .handle_tick(now - std::mem::replace(&mut process.last_tick, now));
                self.schedule(BEAT, node, Happening::Tick);
                self.dial_rendezvous(node);
                self.train(node);
            }
        }
        self.carry_out(node);
    }

    /// Every host is on the rendezvous list.
    fn dial_rendezvous(&mut self, node: NodeId) {
        if self.at(node).membership.roster().is_none() {
            let host = self.at(node).host;
            let targets = if host == node { self.hosts() } else { vec![host] };
            for target in targets.into_iter().filter(|&target| target != node) {
                self.after_delay(node, Happening::Connected(target));
            }
        }
    }

    fn train(&mut self, node: NodeId) {
        let Some(epoch) = self.at(node).trainer.epoch() else { return };
        let host = self.at(node).host;
        let now = self.now;
        let is_cut_off = now < self.at(host).cut_off_until;
        // Two sides of a partition share no epoch unless the membership is wrong.
        let is_divided =
            |roster: &Arc<Roster>| roster.ranks().any(|rank| !self.reaches(node, rank.id));
        self.data.set_cut_off(
            node,
            is_cut_off && self.get(node).membership.roster().is_some_and(is_divided),
        );
        for _ in 0..PASSES {
            self.data.tick();
            match self.at(node).trainer.poll() {
                Ok(None) => {}
                Ok(Some([round, run, result])) => {
                    self.last_report = (self.now, epoch);
                    if *self.results.entry((run, round)).or_insert(result) != result {
                        self.violation.get_or_insert(format!("round {round} has two results"));
                    }
                }
                Err(violation) => _ = self.violation.get_or_insert(violation),
            }
        }
    }

    fn carry_out(&mut self, node: NodeId) {
        for output in self.at(node).membership.poll_outputs() {
            match output {
                Output::Send(to, message) => self.send(node, to, message),
                Output::Event(Event::Roster(roster)) => self.installed(node, &roster),
                Output::Event(Event::Failed(failure)) => self.at(node).failure = Some(failure),
                Output::Event(Event::Dropped { rank }) if self.replaces_dropped_ranks => {
                    let is_it = |&id: &NodeId| {
                        self.get(id).seat == child(rank) && self.get(id).host == node
                    };
                    if let Some(dropped) = self.everybody().into_iter().find(is_it) {
                        self.exit(dropped, ExitStatus::Signal(9));
                    }
                }
                Output::Event(_) | Output::Notice(_) => {}
            }
        }
        if self.at(node).is_alive && self.at(node).membership.is_over() {
            let code = self.at(node).failure.is_some().into();
            self.exit(node, ExitStatus::Code(code));
        }
    }

    fn installed(&mut self, node: NodeId, roster: &Arc<Roster>) {
        if self.rosters.entry((roster.job, roster.version.0)).or_insert_with(|| roster.clone())
            != roster
        {
            self.violation.get_or_insert(format!("version {} has two rosters", roster.version.0));
        }
        let process = &mut self.processes[node.0 as usize];
        process.trainer.regroup(roster, node, &self.data);
        if matches!(process.seat, Seat::Launcher { .. })
            && !std::mem::replace(&mut process.has_children, true)
        {
            for rank in roster.member(node).map(Member::ranks).unwrap_or_default() {
                self.spawn(child(rank), Some(node));
            }
        }
    }

    fn send(&mut self, from: NodeId, to: NodeId, message: Message) {
        let unlucky = self.dice.below(100) < self.faults.loss_percent;
        let Some(last_was_lost) = self.at(from).connections.get_mut(&to) else {
            if self.at(from).membership.contact_of(to).is_some() {
                self.after_delay(from, Happening::Connected(to));
            }
            return;
        };
        *last_was_lost = unlucky && !*last_was_lost;
        if *last_was_lost {
            return;
        }
        if self.reaches(from, to) {
            self.after_delay(to, Happening::Message(from, Box::new(message)));
        } else if self.dice.below(4) == 0 {
            // QUIC sends it again when the partition heals, long after it was true.
            let hosts = [from, to].map(|node| self.at(node).host);
            let healed =
                hosts.map(|host| self.at(host).cut_off_until).into_iter().max().unwrap_or_default();
            self.schedule(
                healed.saturating_sub(self.now),
                to,
                Happening::Message(from, Box::new(message)),
            );
        }
    }

    fn exit(&mut self, node: NodeId, status: ExitStatus) {
        let process = self.at(node);
        process.is_alive = false;
        let (seat, launcher) = (process.seat, process.host);
        let Seat::Child { rank, .. } = seat else { return };
        if self.at(launcher).is_alive {
            let restarts = self.restarts_ranks && status != ExitStatus::Code(0);
            self.at(launcher).membership.handle_rank_exit(
                rank,
                Exit { pid: node.0 as u32, status, last_lines: Vec::new() },
                restarts,
            );
            if restarts {
                self.spawn(seat, Some(launcher));
            }
            // A frozen launcher acts on it when it next runs.
            if self.get(launcher).frozen_until <= self.now {
                self.carry_out(launcher);
            }
        }
    }

    pub fn kill_rank(&mut self, rank: usize) {
        self.exit(self.rank(rank), ExitStatus::Signal(9));
    }

    /// Ends all of a host's processes. If its kernel lives on, their lifelines tell of that.
    pub fn crash_host(&mut self, host: NodeId, kernel_lives: bool) {
        for process in self.processes.iter_mut().filter(|process| process.host == host) {
            process.is_alive = false;
        }
        for peer in
            self.at(host).connections.keys().copied().filter(|_| kernel_lives).collect::<Vec<_>>()
        {
            self.schedule(GONE_AFTER, peer, Happening::Gone(host));
        }
    }

    pub fn freeze(&mut self, node: NodeId, duration: Duration) {
        self.at(node).frozen_until = self.now + duration;
    }

    /// Cuts `hosts` off from the rest, but not from each other.
    pub fn partition(&mut self, hosts: &[NodeId], duration: Duration) {
        for &host in hosts {
            self.at(host).cut_off_until = self.now + duration;
        }
    }

    pub fn resign(&mut self, node: NodeId) {
        self.at(node).membership.resign();
        self.carry_out(node);
    }

    pub fn finish(&mut self, node: NodeId) {
        self.at(node).membership.finish();
        self.carry_out(node);
    }

    /// The live processes.
    pub fn everybody(&self) -> Vec<NodeId> {
        (0..)
            .zip(&self.processes)
            .filter(|(_, process)| process.is_alive)
            .map(|(id, _)| NodeId(id))
            .collect()
    }

    /// The live launchers and direct ranks.
    pub fn hosts(&self) -> Vec<NodeId> {
        self.everybody().into_iter().filter(|&id| self.get(id).host == id).collect()
    }

    pub fn seat(&self, node: NodeId) -> Seat {
        self.get(node).seat
    }

    pub fn launcher(&self, number: usize) -> NodeId {
        self.latest(
            |seat| matches!(seat, Seat::Launcher { node_rank, .. } if node_rank == Some(number)),
        )
    }

    pub fn rank(&self, rank: usize) -> NodeId {
        self.latest(|seat| seat == child(rank))
    }

    /// The live ranks that are in the latest epoch.
    pub fn working_ranks(&self) -> Vec<usize> {
        let latest = self.processes.iter().filter_map(|process| process.trainer.epoch()).max();
        let working = self.processes.iter().filter(|process| {
            process.is_alive && latest.is_some() && process.trainer.epoch() == latest
        });
        let ranks = working.filter_map(|process| {
            if let Seat::Child { rank, .. } | Seat::Rank { rank, .. } = process.seat {
                Some(rank)
            } else {
                None
            }
        });
        ranks.collect::<BTreeSet<_>>().into_iter().collect()
    }

    pub fn failure(&self, node: NodeId) -> Option<&Failure> {
        self.get(node).failure.as_ref()
    }

    pub fn failures(&self) -> Vec<Failure> {
        self.processes.iter().filter_map(|process| process.failure.clone()).collect()
    }

    fn latest(&self, matches: impl Fn(Seat) -> bool) -> NodeId {
        NodeId(self.processes.iter().rposition(|process| matches(process.seat)).unwrap() as u64)
    }

    fn get(&self, node: NodeId) -> &Process {
        &self.processes[node.0 as usize]
    }

    fn at(&mut self, node: NodeId) -> &mut Process {
        &mut self.processes[node.0 as usize]
    }

    fn reaches(&self, from: NodeId, to: NodeId) -> bool {
        let side = |node| self.get(self.get(node).host).cut_off_until.max(self.now);
        side(from) == side(to) && self.get(to).is_alive
    }

    fn after_delay(&mut self, node: NodeId, happening: Happening) {
        let delay = Duration::from_millis(self.dice.below(self.faults.max_delay_ms + 1));
        self.schedule(delay, node, happening);
    }

    fn schedule(&mut self, delay: Duration, node: NodeId, happening: Happening) {
        self.scheduled += 1;
        self.agenda.insert((self.now + delay, self.scheduled), (node, happening));
    }
}
