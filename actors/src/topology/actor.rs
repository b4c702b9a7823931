//! The topology actor. It owns the survey of its host and the plan for the host's ranks.

use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, ActorFutureExt, AtomicResponse, Context, Handler, Message, WrapFuture};
use serde::{Deserialize, Serialize};

use super::{Bind, HostMap, HostPlan, PlanRequest, Survey};
use crate::mailbox::Mailbox;
use crate::rpc::request;
use crate::{Rpc, RpcError};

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

/// A request from this process, which only the methods of [`TopologyHandle`] make.
struct Task<T>(Box<Work<T>>);
type Work<T> = dyn FnOnce(&mut Topology) -> Result<T, String> + Send;

impl<T: 'static> Message for Task<T> {
    type Result = Result<T, String>;
}

/// The way to the topology actor from any thread but the node's own.
#[derive(Clone)]
pub struct TopologyHandle {
    pub(crate) mailbox: Mailbox<Topology>,
    pub(crate) rpc: Rpc,
}

impl TopologyHandle {
    /// Hands over what a launcher had to find out before it could start its node.
    pub fn adopt(&self, survey: Survey, plan: Option<Arc<HostPlan>>) -> Result<(), String> {
        self.ask(|topology| {
            *topology = Topology { survey: Some(survey), plan };
            Ok(())
        })
    }

    /// The plan that the actor holds, if it was made for `request`, or else a new plan.
    pub fn plan(&self, request: PlanRequest) -> Result<Arc<HostPlan>, String> {
        self.ask(move |topology| {
            // An outdated plan gives up its CPUs before the next plan looks for free ones.
            let held = topology.plan.take().filter(|plan| plan.request == request);
            let plan = held.map_or_else(|| topology.survey().plan(request).map(Arc::new), Ok)?;
            Ok(topology.plan.insert(plan).clone())
        })
    }

    /// The survey, with its devices. Only the first call waits for their drivers.
    pub fn survey(&self) -> Result<Survey, String> {
        self.ask(|topology| {
            topology.survey().inventory();
            Ok(topology.survey().clone())
        })
    }

    fn ask<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Topology) -> Result<T, String> + Send + 'static,
    ) -> Result<T, String> {
        let (actor, task) = (self.mailbox.address(), Task(Box::new(work)));
        let asking = async move { tokio::time::timeout(ANSWER_TIMEOUT, actor.send(task)).await };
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

impl Topology {
    fn survey(&mut self) -> &Survey {
        self.survey.get_or_insert_with(Survey::here)
    }
}

impl Actor for Topology {
    type Context = Context<Self>;
}

/// Lends the state to a thread that may block. Other messages wait until the state is back.
impl<T: Send + 'static> Handler<Task<T>> for Topology {
    type Result = AtomicResponse<Self, Result<T, String>>;

    fn handle(&mut self, Task(work): Task<T>, _: &mut Context<Self>) -> Self::Result {
        let mut lent = std::mem::take(self);
        let working = tokio::task::spawn_blocking(move || (work(&mut lent), lent));
        AtomicResponse::new(Box::pin(working.into_actor(self).map(|outcome, topology, _| {
            let (reply, lent) = outcome.map_err(|panic| panic.to_string())?;
            *topology = lent;
            reply
        })))
    }
}

impl Handler<DescribeHost> for Topology {
    type Result = AtomicResponse<Self, Result<HostMap, String>>;

    fn handle(&mut self, request: DescribeHost, context: &mut Context<Self>) -> Self::Result {
        let draw = move |topology: &mut Self| {
            HostMap::draw(topology.survey(), &request.bind, request.ranks)
        };
        self.handle(Task(Box::new(draw)), context)
    }
}
