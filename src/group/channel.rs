//! A mesh with calls on it, one at a time: the path that every byte of every collective takes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use noderun_actors::{Member, NodeId, Transport};
use noderun_transport::{Links, Mesh, MeshId};
use parking_lot::{Mutex, MutexGuard};

use super::call::{Call, Log};
use super::watch::Watch;
use crate::collectives::algorithms::{Request, servers};
use crate::collectives::executor::{Data, Executor, Header, Memory, Progress};
use crate::collectives::plan::{Plan, Plans};
use crate::collectives::selection::Layout;
use crate::collectives::sprint::{Reached, sprint};
use crate::node::Epoch;
use crate::{Error, Result};

pub(crate) struct Channel {
    pub epoch: Arc<Epoch>,
    pub id: MeshId,
    /// The ranks, then any servers.
    pub members: Vec<Member>,
    pub me: usize,
    pub layout: Layout,
    /// All members make the same calls, unlike the two ends of a send.
    pub is_collective: bool,
    pub log: Arc<Log>,
    state: Mutex<State>,
}

pub(crate) struct State {
    mesh: Mesh,
    plans: Plans,
    executor: Executor,
    /// The job's count of alerts when this channel last found nothing wrong.
    alerts_seen: u64,
    /// A call has failed half-way, so the links hold bytes that no later call may read.
    broken: Option<Error>,
    /// Holds a window that is converted, or must not change in place. Aligned for any element.
    pub staging: Vec<u128>,
    pub has_enlisted_servers: bool,
}

/// A call in progress. It holds its channel's lock.
pub(crate) struct Turn<'a> {
    channel: &'a Channel,
    pub state: MutexGuard<'a, State>,
    pub number: u64,
    /// Until the call's first plan has taken it.
    pub header: Option<Header>,
    /// How long no link made progress, if anybody wants to know.
    pub waited: Option<Duration>,
}

impl Channel {
    pub fn new(
        epoch: &Arc<Epoch>,
        group: u64,
        members: Vec<Member>,
        is_collective: bool,
        place: String,
    ) -> Result<Self> {
        let job = &epoch.job;
        let id = MeshId { epoch: epoch.number(), group };
        let mesh = job
            .system
            .mesh(id, &members)
            .map_err(|cause| Error::invalid(format!("cannot create a group: {cause}")))?;
        let me = members.iter().position(|member| member.id == job.system.id()).unwrap_or_default();
        let layout = layout(&members, job.system.settings().transport);
        let log = Arc::new(Log::new(place));
        job.register(id, mesh.waker().clone(), log.clone());
        let (plans, executor, broken, staging) = Default::default();
        let state = State {
            mesh,
            plans,
            executor,
            alerts_seen: u64::MAX,
            broken,
            staging,
            has_enlisted_servers: false,
        };
        Ok(Self {
            epoch: epoch.clone(),
            id,
            members,
            me,
            layout,
            is_collective,
            log,
            state: Mutex::new(state),
        })
    }

    /// Waits for the channel, and gives `call` its number.
    #[inline]
    pub fn begin(&self, call: &Call) -> Result<Turn<'_>> {
        let mut state = self.state.lock();
        self.epoch.check_if_alerted(&mut state.alerts_seen)?;
        if let Some(error) = &state.broken {
            return Err(error.clone());
        }
        let number = self.log.begin(call);
        Ok(Turn {
            channel: self,
            state,
            number,
            header: Some(call.header(self.id, number)),
            waited: None,
        })
    }

    pub fn ids(&self, positions: impl IntoIterator<Item = usize>) -> Vec<NodeId> {
        positions.into_iter().map(|position| self.members[position].id).collect()
    }

    /// The peers that the latest call sent to, and heard nothing from even by way of others.
    pub fn unheard_from(&self) -> Vec<usize> {
        let state = self.state.lock();
        let Some((request, plan)) = state.plans.latest().filter(|_| state.broken.is_none()) else {
            return Vec::new();
        };
        let is_rooted = matches!(
            request,
            Request::Broadcast { .. }
                | Request::Reduce { .. }
                | Request::Gather { .. }
                | Request::Scatter { .. }
        );
        plan.lanes
            .iter()
            .filter(|lane| is_rooted && lane.receives.is_empty())
            .map(|lane| lane.peer)
            .collect()
    }

    /// Blocks until bytes from `peer` are there, for as long as its link and the epoch last.
    pub fn await_bytes(&self, peer: usize) -> bool {
        let state = &mut *self.state.lock();
        while self.epoch.check_if_alerted(&mut state.alerts_seen).is_ok() {
            let moved = state.mesh.drive();
            match state
                .mesh
                .link(peer)
                .and_then(|link| link.map_or(Ok(0), |link| Ok(link.peek()?.len())))
            {
                Ok(0) if moved => {}
                Ok(0) => state.mesh.sleep(Duration::from_secs(1)),
                outcome => return outcome.is_ok(),
            }
        }
        false
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.epoch.job.unregister(self.id);
    }
}

impl Turn<'_> {
    pub fn rank(&self) -> usize {
        self.channel.me
    }

    pub fn layout(&self) -> &Layout {
        &self.channel.layout
    }

    /// Runs `request` on elements of `unit` bytes.
    #[inline]
    pub fn run<M: Memory + ?Sized>(
        &mut self,
        request: &Request,
        unit: usize,
        mut data: Data<M>,
    ) -> Result<()> {
        let (channel, header) = (self.channel, self.header.take());
        let State { mesh, plans, executor, alerts_seen, broken, .. } = &mut *self.state;
        let plan = plans.get(request, unit, || request.schedule(&channel.layout, channel.me));
        let mut watch = Watch::new(channel, self.number, self.waited.is_some());
        let sprinted = match channel.layout.is_one_host() {
            true => sprint(plan, header.as_ref(), &mut data, mesh, watch.spins_allowed()),
            false => Ok(Some(Reached::default())),
        };
        let outcome = match sprinted {
            Ok(None) => return Ok(()),
            Ok(Some(reached)) => {
                executor.begin(plan, header);
                executor.skip(plan, reached);
                execute(executor, plan, data, mesh, &mut watch, alerts_seen)
            }
            Err(fault) => Err(watch.explain(fault)),
        };
        if let Some(waited) = &mut self.waited {
            *waited += watch.total_wait(Instant::now());
        }
        outcome.inspect_err(|error| *broken = Some(error.clone()))
    }

    /// Runs `request` on plain bytes, with nothing to combine.
    pub fn exchange(
        &mut self,
        request: &Request,
        unit: usize,
        input: &[u8],
        buffer: &mut [u8],
    ) -> Result<()> {
        self.run(request, unit, Data { input, buffer, base: 0, combine: None })
    }

    /// Ends the job, since a call that cannot go on would leave its peers waiting.
    pub fn abandon(&mut self, error: Error) -> Error {
        self.channel.epoch.job.abort(&error);
        self.state.broken = Some(error.clone());
        error
    }
}

impl Drop for Turn<'_> {
    #[inline]
    fn drop(&mut self) {
        self.channel.log.end(self.number);
    }
}

/// Polls a plan to its end, and sleeps while nothing moves.
#[inline(never)]
fn execute<M: Memory + ?Sized>(
    executor: &mut Executor,
    plan: &Plan,
    mut data: Data<M>,
    mesh: &mut Mesh,
    watch: &mut Watch,
    alerts_seen: &mut u64,
) -> Result<()> {
    loop {
        let moved = mesh.drive();
        match executor.poll(plan, &mut data, mesh).map_err(|fault| watch.explain(fault))? {
            Progress::Done => return Ok(()),
            Progress::Advanced => watch.advanced(),
            Progress::Blocked => {
                if let Some(nap) = watch.blocked(moved, || executor.waiting_on(plan).collect())? {
                    mesh.sleep(nap);
                }
            }
        }
        watch.channel.epoch.check_if_alerted(alerts_seen)?;
    }
}

fn layout(members: &[Member], transport: Transport) -> Layout {
    let ranks = members.iter().filter(|member| member.rank().is_some()).count();
    let mut hosts: Vec<Vec<usize>> = Vec::new();
    let mut host_of = std::collections::HashMap::new();
    for (rank, member) in members[..ranks].iter().enumerate() {
        let key = if transport == Transport::Quic { member.id.0 } else { member.contact.host };
        let host = *host_of.entry(key).or_insert(hosts.len());
        hosts.resize(hosts.len().max(host + 1), Vec::new());
        hosts[host].push(rank);
    }
    let places: Vec<u64> = members.iter().map(|member| member.contact.host).collect();
    let servers_win = servers::beat_a_ring(&places[..ranks], &places[ranks..]);
    Layout { ranks, hosts, servers: members.len() - ranks, servers_win }
}
