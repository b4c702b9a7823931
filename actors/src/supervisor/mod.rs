//! The supervisor: it keeps the node in its job, and the node's other actors alive.

mod actor;
mod rendezvous;
mod restart;

pub(crate) use self::actor::{Command, Supervisor};
pub(crate) use self::rendezvous::{Listener, meet, wrong_secret};
pub use self::restart::{Hosted, MAX_REBUILDS};
