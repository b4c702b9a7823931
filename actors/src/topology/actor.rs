//! The topology actor, which describes its host to any member that asks.

use std::time::Duration;

use actix::{Actor, Context, Handler, ResponseFuture};
use serde::{Deserialize, Serialize};

use super::{Bind, HostMap, Source};
use crate::MAX_WORLD_SIZE;
use crate::rpc::request;

/// Asks for a node's host. Ask a launcher: a pinned rank sees only its share of the CPUs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Describe {
    /// What stands in for the host, if anything.
    pub source: Source,
    /// How its ranks are pinned.
    pub bind: Bind,
    /// How many they are.
    pub ranks: usize,
}

impl Describe {
    /// How long to wait for the answer: more than every driver and tool may take, together.
    pub const TIMEOUT: Duration = Duration::from_secs(60);
}

request! {
    Topology as "topology";
    Describe -> Result<HostMap, String>;
}

/// It keeps nothing between requests, since CPUs and devices can come and go.
pub(crate) struct Topology;

impl Actor for Topology {
    type Context = Context<Self>;
}

impl Handler<Describe> for Topology {
    type Result = ResponseFuture<Result<HostMap, String>>;

    fn handle(&mut self, request: Describe, _: &mut Context<Self>) -> Self::Result {
        let Describe { source, bind, ranks } = request;
        Box::pin(async move {
            if ranks > MAX_WORLD_SIZE {
                return Err(format!("{ranks} ranks pass the limit of {MAX_WORLD_SIZE}"));
            }
            let drawing = tokio::task::spawn_blocking(move || HostMap::draw(&source, &bind, ranks));
            drawing.await.map_err(|cause| cause.to_string())?
        })
    }
}
