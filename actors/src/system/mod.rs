//! A node: the thread that hosts its actors, and the handle that the rest of the process holds.

mod assembly;
mod handle;

use std::any::Any;
use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use actix::Addr;
use parking_lot::Mutex;
use tokio::sync::oneshot;

pub use self::assembly::Host;
pub use self::handle::{NodeHandle, View};
use crate::membership::message::Report;
use crate::supervisor::{Command, Supervisor};
use crate::{Config, Exit, Failure, Remote, Roster, RpcError, Seat};

/// Membership has deadlines of its own. This one only guards against a node that has none left.
const BACKSTOP: Duration = Duration::from_secs(10);

/// A running node. No method needs a runtime, and all are safe to call inside one.
pub struct System {
    shared: NodeHandle,
    supervisor: Addr<Supervisor>,
    address: SocketAddr,
    is_rank: bool,
    parts: Vec<Arc<dyn Any + Send + Sync>>,
    thread: Mutex<Option<(oneshot::Sender<()>, JoinHandle<()>)>>,
}

impl Deref for System {
    type Target = NodeHandle;

    fn deref(&self) -> &NodeHandle {
        &self.shared
    }
}

impl System {
    /// Opens the node's sockets and starts to join its job, without waiting for the others.
    pub fn start(config: Config) -> Result<Self, Failure> {
        Self::start_with(config, |_| ())
    }

    /// The same, with more actors, which `install` starts on the node's thread.
    pub fn start_with(
        config: Config,
        install: impl FnOnce(&Host) + Send + 'static,
    ) -> Result<Self, Failure> {
        let (assembled, outcome) = mpsc::channel();
        let (stop, stopped) = oneshot::channel();
        let is_rank = matches!(config.seat, Seat::Rank { .. } | Seat::Child { .. });
        let thread = std::thread::Builder::new()
            .name("noderun-node".into())
            .spawn(move || assembly::run(config, install, &assembled, stopped))
            .map_err(|cause| Failure::Setup(format!("cannot start the node's thread: {cause}")))?;
        let node =
            outcome.recv().map_err(|_| Failure::Setup("the node's thread panicked".into()))??;
        let assembly::Assembled { shared, supervisor, address, parts } = node;
        Ok(Self {
            shared,
            supervisor,
            address,
            is_rank,
            parts,
            thread: Mutex::new(Some((stop, thread))),
        })
    }

    /// Where processes on this host reach the node.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// What an actor [keeps](Host::keep) outside itself.
    ///
    /// # Panics
    /// If no actor keeps a `T`.
    pub fn part<T: Any + Send + Sync>(&self) -> Arc<T> {
        let part = self.parts.iter().find_map(|part| part.clone().downcast().ok());
        part.expect("every node installs the same actors")
    }

    /// Blocks until the node is a member; for a rank, until there are enough ranks to work.
    pub fn joined(&self) -> Result<Arc<Roster>, Failure> {
        let timeout = self.settings().call_timeout().max(self.settings().join_timeout());
        let outcome = self.wait_for(Instant::now() + 2 * timeout + BACKSTOP, |view| match view {
            View { roster: Some(roster), .. } if roster.ready || !self.is_rank => {
                Some(Ok(roster.clone()))
            }
            View { failure: Some(failure), .. } => Some(Err(failure.clone())),
            View { is_over: true, .. } => {
                Some(Err(Failure::Join("the job has finished already".into())))
            }
            _ => None,
        });
        outcome.unwrap_or_else(|| {
            Err(Failure::Join("the job never got the ranks that it needs".into()))
        })
    }

    /// Asks any member, this node included.
    pub fn ask<M: Remote>(
        &self,
        to: noderun_transport::NodeId,
        message: M,
        timeout: Duration,
    ) -> Result<M::Reply, RpcError> {
        self.rpc().ask_blocking(to, message, timeout)
    }

    /// Ends the job on all hosts, unless an earlier cause has.
    pub fn fail(&self, failure: Failure) {
        self.report(Report::fatal(failure));
    }

    /// Reports trouble that an elastic job may survive.
    pub fn report(&self, report: Report) {
        self.supervisor.do_send(Command::Report(report));
    }

    /// For a launcher: one of its ranks has ended, and `restarts` or not. Tell of every exit, and
    /// before starting the rank again.
    pub fn rank_exited(&self, rank: usize, exit: Exit, restarts: bool) {
        self.supervisor.do_send(Command::RankExited { rank, exit, restarts });
    }

    /// For a launcher: all of its ranks have ended. [`Event::Finished`](crate::Event) follows once
    /// every launcher has said so.
    pub fn done(&self) {
        self.supervisor.do_send(Command::Finish);
    }

    /// Leaves the job, stops the node and frees its ports. A rank leaves in good order; any other
    /// node that leaves before the job's end counts as lost.
    pub fn leave(&self) {
        let Some((stop, thread)) = self.thread.lock().take() else { return };
        self.supervisor.do_send(if self.is_rank { Command::Finish } else { Command::Resign });
        self.wait_for(Instant::now() + BACKSTOP, |view| view.is_over.then_some(()));
        drop(stop);
        if thread.thread().id() != std::thread::current().id() {
            let _ = thread.join();
        }
    }
}

impl Drop for System {
    fn drop(&mut self) {
        self.leave();
    }
}
