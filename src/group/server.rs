//! Both sides of a sum on servers. Rank 0 tells each server what the next call is, and the server
//! then runs its part of the schedule on the same executor as any rank.

use std::collections::HashSet;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use noderun_actors::worker::JoinGroup;
use noderun_actors::{Roster, RpcError, System};
use noderun_transport::codec;
use parking_lot::Mutex;

use super::call::{Call, Kind, header};
use super::channel::{Channel, Turn};
use crate::collectives::algorithms::Request;
use crate::collectives::element::DType;
use crate::collectives::executor::{Data, Header};
use crate::collectives::kernels::Reduction;
use crate::collectives::schedule::Action;
use crate::node::{Epoch, Job};
use crate::{Algorithm, Error, Op, Result};

/// A request that gets no answer in this time is made again.
const ENLIST_TIMEOUT: Duration = Duration::from_secs(5);

/// The call's header, number, length, wire type and operator, each encoded at a fixed size.
type Briefing = (Header, [u8; 8], [u8; 8], DType, Op);
const BRIEFING_BYTES: usize = size_of::<Header>() + 8 + 8 + 2;

/// On rank 0, tells the servers of the call that `turn` is about to run.
pub(super) fn brief(
    channel: &Channel,
    turn: &mut Turn,
    wire: DType,
    op: Op,
    len: usize,
) -> Result<()> {
    let (Some(call), 0) = (turn.header, channel.me) else { return Ok(()) };
    if !std::mem::replace(&mut turn.state.has_enlisted_servers, true) {
        enlist(channel);
    }
    let briefing: Briefing =
        (call, turn.number.to_le_bytes(), (len as u64).to_le_bytes(), wire, op);
    let briefing = codec::encode(&briefing)
        .map_err(|cause| turn.abandon(Error::invalid(cause.to_string())))?;
    for server in channel.layout.ranks..channel.members.len() {
        turn.header = Some(header(channel.id, 0, 0));
        let send = Request::step(Action::SendInput, server, BRIEFING_BYTES);
        turn.exchange(&send, 1, &briefing, &mut [])?;
    }
    turn.header = Some(call);
    Ok(())
}

/// Asks every server to join `channel`, without waiting: one that does not come is noticed like any
/// peer that does not.
fn enlist(channel: &Channel) {
    let rpc = channel.epoch.job.system.rpc();
    for server in channel.ids(channel.layout.ranks..channel.members.len()) {
        let request = JoinGroup { mesh: channel.id, members: channel.members.clone() };
        let asker = rpc.clone();
        rpc.spawn(async move {
            // A server that has only just started says no.
            while let Ok(false) | Err(RpcError::Silent(_)) =
                asker.ask(server, request.clone(), ENLIST_TIMEOUT).await
            {}
        });
    }
}

/// From now on, sums for every group that asks, each on a thread of its own.
pub fn serve(system: Arc<System>) {
    let job = Job::new(system.clone());
    // It is for the ranks to say when they stop for a newcomer. They then drop their links.
    job.defers_newcomers.store(true, Ordering::Relaxed);
    let enlisted = Mutex::new(HashSet::new());
    let start = move |request: JoinGroup| {
        if !enlisted.lock().insert(request.mesh) {
            return;
        }
        let worker = job.clone();
        let work = move || match join_group(&worker, request) {
            // An error in a call is also the ranks', who report it.
            Ok(channel) => while channel.await_bytes(0) && sum(&channel).is_ok() {},
            Err(error) => worker.abort(&error),
        };
        if let Err(cause) = std::thread::Builder::new().name("noderun-sum".into()).spawn(work) {
            job.abort(&Error::invalid(format!("cannot start a thread: {cause}")));
        }
    };
    system.worker().on_join_group(start);
}

/// The group may be of an epoch that this node has yet to hear of, or of one that it has left
/// behind while the ranks defer newcomers.
fn join_group(job: &Arc<Job>, JoinGroup { mesh, members }: JoinGroup) -> Result<Channel> {
    let deadline = Instant::now() + job.system.settings().call_timeout();
    let latest = job
        .system
        .wait_for(deadline, |view| view.roster.clone().filter(|roster| roster.epoch >= mesh.epoch));
    let is_server = |id| members.iter().any(|member| member.id == id && member.rank().is_none());
    let latest = latest.filter(|_| is_server(job.system.id())).ok_or_else(|| {
        Error::invalid("it was asked to sum for a group that it is not in; please report this")
    })?;
    let roster = Roster { epoch: mesh.epoch, members: members.clone(), ..(*latest).clone() };
    let epoch = Epoch::of(job, Arc::new(roster));
    Channel::new(&epoch, mesh.group, members, true, String::new())
}

/// Takes rank 0's next briefing, and does this server's part of that call.
fn sum(channel: &Channel) -> Result<()> {
    let call = Call::new(Kind::AllReduce, Algorithm::Servers, Location::caller());
    let mut turn = channel.begin(&call)?;
    let mut briefing = [0; BRIEFING_BYTES];
    turn.header = Some(header(channel.id, 0, 0));
    turn.exchange(&Request::step(Action::Receive, 0, BRIEFING_BYTES), 1, &[], &mut briefing)?;
    let (header, number, len, wire, op): Briefing = codec::decode(&briefing)
        .map_err(|cause| turn.abandon(Error::invalid(format!("malformed briefing: {cause}"))))?;
    let (number, len) = (u64::from_le_bytes(number), u64::from_le_bytes(len) as usize);
    turn.header = Some(header);
    // The ranks also count their calls without servers, and a diagnosis compares the numbers.
    while turn.number < number {
        turn.number = channel.log.begin(&call);
    }

    let (unit, combine) = (wire.size(), Some(Reduction::new(wire, terms_of(op)).combine));
    let window = channel.layout.window_bytes(Algorithm::Servers) / unit;
    let share_bytes = len.min(window).div_ceil(channel.layout.servers) * unit;
    let mut share = std::mem::take(&mut turn.state.staging);
    share.resize(share.len().max(share_bytes.div_ceil(size_of::<u128>())), 0);
    for start in (0..len).step_by(window) {
        let len = window.min(len - start);
        let request = Request::AllReduce { algorithm: Algorithm::Servers, len, small: false };
        let buffer: &mut [u8] = bytemuck::cast_slice_mut(&mut share);
        turn.run(&request, unit, Data { input: &[], buffer, base: 0, combine })?;
    }
    turn.state.staging = share;
    Ok(())
}

/// The ranks have widened a mean's terms, and will divide the sum themselves.
fn terms_of(op: Op) -> Op {
    if op == Op::Mean { Op::Sum } else { op }
}
