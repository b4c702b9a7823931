//! The profiling actor. It answers on the node's own thread, whatever the program is doing, so a
//! gather needs no call on the other ranks and takes no place among their collectives.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, Context, Handler, MessageResult, ResponseFuture};
use noderun_transport::{Bytes, MeshId};
use serde::{Deserialize, Serialize};

use super::Station;
use super::carry::Delivery;
use super::clock::{self, Reading};
use super::station::Report;
use crate::NodeId;
use crate::rpc::request;

pub(crate) struct Profiling {
    station: Arc<Station>,
    /// The identity of this node's clock, once somebody has asked.
    clock: Option<String>,
}

impl Actor for Profiling {
    type Context = Context<Self>;
}

impl Profiling {
    pub(crate) fn new(station: Arc<Station>) -> Self {
        Self { station, clock: None }
    }
}

request! {
    Profiling as "profiling";
    ReadClock -> (Reading, String);
    TakeReport -> Report;
    Deposit -> ();
    JoinGather -> Result<u64, String>;
    Store -> Result<(), String>;
    Delivered -> Result<(), String>;
}

/// Asks for the node's clocks and their identity.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ReadClock;

/// From a host's first rank to its others: asks for the totals so far.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct TakeReport;

/// From a rank that finishes: keeps a last report for a later gather.
#[derive(Serialize, Deserialize)]
pub(super) struct Deposit(pub(super) Report);

/// From rank 0 to a host's first rank: asks it to collect its host's reports within `timeout`,
/// and to send them over `mesh`. The reply is their size.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct JoinGather {
    pub(super) root: NodeId,
    pub(super) mesh: MeshId,
    pub(super) timeout: Duration,
}

/// A piece of a file that `rank` left on another host.
#[derive(Serialize, Deserialize)]
pub(super) struct Store {
    pub(super) rank: usize,
    pub(super) name: PathBuf,
    pub(super) offset: u64,
    pub(super) bytes: Bytes,
}

/// The sender has no more files.
#[derive(Serialize, Deserialize)]
pub(super) struct Delivered(pub(super) Delivery);

impl Handler<ReadClock> for Profiling {
    type Result = MessageResult<ReadClock>;

    fn handle(&mut self, _: ReadClock, _: &mut Context<Self>) -> Self::Result {
        MessageResult((Reading::now(), self.clock.get_or_insert_with(clock::identity).clone()))
    }
}

impl Handler<TakeReport> for Profiling {
    type Result = MessageResult<TakeReport>;

    fn handle(&mut self, _: TakeReport, _: &mut Context<Self>) -> Self::Result {
        MessageResult(self.station.report())
    }
}

impl Handler<Deposit> for Profiling {
    type Result = ();

    fn handle(&mut self, Deposit(report): Deposit, _: &mut Context<Self>) {
        self.station.deposits.lock().insert(report.record.rank, report);
    }
}

impl Handler<JoinGather> for Profiling {
    type Result = ResponseFuture<Result<u64, String>>;

    fn handle(&mut self, request: JoinGather, _: &mut Context<Self>) -> Self::Result {
        Box::pin(self.station.clone().join_gather(request))
    }
}

impl Handler<Store> for Profiling {
    type Result = ResponseFuture<Result<(), String>>;

    fn handle(&mut self, piece: Store, _: &mut Context<Self>) -> Self::Result {
        let station = self.station.clone();
        let writing = tokio::task::spawn_blocking(move || station.store(&piece));
        Box::pin(async move { writing.await.map_err(|panic| panic.to_string())? })
    }
}

impl Handler<Delivered> for Profiling {
    type Result = Result<(), String>;

    fn handle(&mut self, Delivered(delivery): Delivered, _: &mut Context<Self>) -> Self::Result {
        self.station.accept(delivery)
    }
}
