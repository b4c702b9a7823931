//! Both sides of a sum on servers. Rank 0 tells each server what the next call is, and the server
//! then runs its part of the schedule on the same executor as any rank.

use std::panic::Location;
use std::sync::Arc;

use noderun_actors::worker::{Desk, Enlist};
use noderun_actors::{Failure, System};
use noderun_transport::codec;

use super::call::{Call, Kind, header};
use super::channel::{Channel, Turn};
use crate::collectives::algorithms::Request;
use crate::collectives::element::DType;
use crate::collectives::executor::{Data, Header};
use crate::collectives::kernels::Reduction;
use crate::collectives::schedule::Action;
use crate::node::{Epoch, Job};
use crate::{Algorithm, Error, Op, Result};

/// The call's header, wire type, operator and length. None of them is encoded with a varying size.
type Briefing = (Header, DType, Op, [u8; 8]);
const BRIEFING_BYTES: usize = size_of::<Header>() + 2 + 8;

/// On rank 0, tells the servers of the call that `turn` is about to run.
pub(super) fn brief(
    channel: &Channel,
    turn: &mut Turn,
    wire: DType,
    op: Op,
    len: usize,
) -> Result<()> {
    let (Some(call), 0) = (turn.header, channel.me) else { return Ok(()) };
    let servers = channel.layout.ranks..channel.members.len();
    if !std::mem::replace(&mut turn.state.has_enlisted_servers, true) {
        let system = &channel.epoch.job.system;
        let (post, ids) = (system.post().clone(), channel.ids(servers.clone()));
        let (enlist, timeout) = (
            Enlist { mesh: channel.id, members: channel.members.clone() },
            system.settings().call_timeout(),
        );
        // A server that does not come is noticed like any peer that does not.
        system.post().spawn(async move { drop(post.ask_all(ids, enlist, timeout).await) });
    }
    let briefing: Briefing = (call, wire, op, (len as u64).to_le_bytes());
    let briefing = codec::encode(&briefing)
        .map_err(|cause| turn.abandon(Error::invalid(cause.to_string())))?;
    for server in servers {
        turn.header = Some(header(channel.id, 0, 0));
        turn.exchange(
            &Request::step(Action::SendInput, server, BRIEFING_BYTES),
            1,
            &briefing,
            &mut [],
        )?;
    }
    turn.header = Some(call);
    Ok(())
}

/// Sums for every group that asks, each on a thread of its own, until the job ends.
pub fn serve(system: Arc<System>) {
    let job = Job::new(system.clone());
    let start = move |enlist: Enlist| {
        let worker = job.clone();
        let thread = std::thread::Builder::new().name("noderun-sum".into());
        if let Err(cause) = thread.spawn(move || serve_group(&worker, enlist)) {
            job.system.fail(Failure::Aborted(format!("a server cannot start a thread: {cause}")));
        }
    };
    let _ = system.part::<Desk>().on_enlist.set(Box::new(start));
}

/// Any error here is also the ranks', who report it.
fn serve_group(job: &Arc<Job>, Enlist { mesh, members }: Enlist) -> Option<()> {
    let epoch = Epoch::enter(job, mesh.epoch).ok().filter(|epoch| epoch.number() == mesh.epoch)?;
    let channel = Channel::new(&epoch, mesh.group, members, false, " on a server".into()).ok()?;
    let call = Call::new(Kind::AllReduce, Algorithm::Servers, Location::caller());
    let mut share: Vec<u8> = Vec::new();
    while channel.me >= channel.layout.ranks && channel.await_bytes(0) {
        let mut turn = channel.begin(&call).ok()?;
        let mut briefing = [0; BRIEFING_BYTES];
        turn.header = Some(header(mesh, 0, 0));
        turn.exchange(&Request::step(Action::Receive, 0, BRIEFING_BYTES), 1, &[], &mut briefing)
            .ok()?;
        let (header, wire, op, len): Briefing = codec::decode(&briefing).ok()?;
        turn.header = Some(header);
        let (unit, combine) = (
            wire.size(),
            Some(Reduction::new(wire, if op == Op::Mean { Op::Sum } else { op }).combine),
        );
        let window = channel.layout.window_bytes(Algorithm::Servers) / unit;
        let mut left = u64::from_le_bytes(len) as usize;
        while left > 0 {
            let len = left.min(window);
            share.resize(share.len().max(len.div_ceil(channel.layout.servers) * unit), 0);
            let request = Request::AllReduce { algorithm: Algorithm::Servers, len, small: false };
            turn.run(&request, unit, Data { input: &[], buffer: &mut share[..], base: 0, combine })
                .ok()?;
            left -= len;
        }
    }
    Some(())
}
