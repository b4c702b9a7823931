//! The topology actor. It owns the survey of its host and the plan for the host's ranks.

use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, ActorFutureExt, AtomicResponse, Context, Handler, Message, WrapFuture};
use serde::{Deserialize, Serialize};

use super::{Bind, HostMap, HostPlan, PlanRequest, Survey};
use crate::mailbox::Mailbox;
use crate::rpc::request;
use crate::{MAX_WORLD_SIZE, Rpc, RpcError};

/// How long to wait for an answer: more than every driver and tool may take, together.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);

/// Asks for a node's host. Ask a launcher: a pinned rank sees only its share of the CPUs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DescribeHost {
    /// How its ranks are pinned.
    pub bind: Bind,
    /// How many they are.
    pub ranks: usize,
}

request! {
    Topology as "topology";
    DescribeHost -> Result<HostMap, String>;
}

struct Adopt(Topology);

impl Message for Adopt {
    type Result = ();
}

impl Message for PlanRequest {
    type Result = Result<Arc<HostPlan>, String>;
}

struct FindDevices;

impl Message for FindDevices {
    type Result = Result<Survey, String>;
}

/// The way to the topology actor from any thread but the node's own.
#[derive(Clone)]
pub struct TopologyHandle {
    pub(crate) mailbox: Mailbox<Topology>,
    pub(crate) rpc: Rpc,
}

impl TopologyHandle {
    /// Hands over what a launcher had to find out before it could start its node.
    pub fn adopt(&self, survey: Survey, plan: Option<Arc<HostPlan>>) {
        self.mailbox.address().do_send(Adopt(Topology { survey: Some(survey), plan }));
    }

    /// The plan that the actor holds, if it was made for `request`, or else a new plan.
    pub fn plan(&self, request: PlanRequest) -> Result<Arc<HostPlan>, String> {
        self.ask(request)
    }

    /// The survey, with its devices. Only the first call waits for their drivers.
    pub fn survey(&self) -> Result<Survey, String> {
        self.ask(FindDevices)
    }

    fn ask<T: Send + 'static, M>(&self, message: M) -> Result<T, String>
    where
        M: Message<Result = Result<T, String>> + Send + 'static,
        Topology: Handler<M>,
    {
        let actor = self.mailbox.address();
        let asking = async move { tokio::time::timeout(ANSWER_TIMEOUT, actor.send(message)).await };
        let cause = match self.rpc.run(asking) {
            Some(Ok(Ok(reply))) => return reply,
            Some(Ok(Err(cause))) => RpcError::Failed(cause.to_string()),
            Some(Err(_)) => RpcError::Silent(ANSWER_TIMEOUT),
            None => RpcError::Gone,
        };
        Err(format!("this node's topology actor {cause}"))
    }
}

#[derive(Default)]
pub(crate) struct Topology {
    /// Taken at first need, unless a launcher hands its own over.
    survey: Option<Survey>,
    plan: Option<Arc<HostPlan>>,
}

type Reply<T> = AtomicResponse<Topology, Result<T, String>>;

impl Topology {
    fn survey(&mut self) -> &Survey {
        self.survey.get_or_insert_with(Survey::here)
    }

    /// Lends the state to a thread that may block. Other messages wait until it is back.
    fn off_thread<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, String> + Send + 'static,
    ) -> Reply<T> {
        let mut lent = std::mem::take(self);
        let working = tokio::task::spawn_blocking(move || (work(&mut lent), lent));
        AtomicResponse::new(Box::pin(working.into_actor(self).map(|outcome, topology, _| {
            let (reply, lent) = outcome.map_err(|panic| panic.to_string())?;
            *topology = lent;
            reply
        })))
    }
}

impl Actor for Topology {
    type Context = Context<Self>;
}

impl Handler<Adopt> for Topology {
    type Result = ();

    fn handle(&mut self, Adopt(state): Adopt, _: &mut Context<Self>) {
        *self = state;
    }
}

impl Handler<PlanRequest> for Topology {
    type Result = Reply<Arc<HostPlan>>;

    fn handle(&mut self, request: PlanRequest, _: &mut Context<Self>) -> Self::Result {
        self.off_thread(move |topology| {
            // An outdated plan gives up its CPUs before the next plan looks for free ones.
            let held = topology.plan.take().filter(|plan| plan.request == request);
            let plan = held.map_or_else(|| topology.survey().plan(request).map(Arc::new), Ok)?;
            Ok(topology.plan.insert(plan).clone())
        })
    }
}

impl Handler<FindDevices> for Topology {
    type Result = Reply<Survey>;

    fn handle(&mut self, _: FindDevices, _: &mut Context<Self>) -> Self::Result {
        self.off_thread(|topology| {
            topology.survey().inventory();
            Ok(topology.survey().clone())
        })
    }
}

impl Handler<DescribeHost> for Topology {
    type Result = Reply<HostMap>;

    fn handle(&mut self, request: DescribeHost, _: &mut Context<Self>) -> Self::Result {
        let DescribeHost { bind, ranks } = request;
        self.off_thread(move |topology| {
            if ranks > MAX_WORLD_SIZE {
                return Err(format!("{ranks} ranks pass the limit of {MAX_WORLD_SIZE}"));
            }
            HostMap::draw(topology.survey(), &bind, ranks)
        })
    }
}
