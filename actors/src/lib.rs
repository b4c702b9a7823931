//! What a noderun node does besides computing. Internal to noderun; it promises no stability.
//!
//! A [`System`] hosts five actors on a thread of its own. Each is a thin shell around logic that
//! does no I/O, and reaches its twins on other nodes through the [`Rpc`].

mod config;
pub mod environment;
mod failure;
pub mod files;
pub mod iobench;
pub mod membership;
pub mod profiling;
mod roster;
mod rpc;
pub mod supervisor;
mod system;
pub mod topology;
pub mod units;
pub mod worker;

pub use noderun_transport::{NodeId, Secret, Transport};

pub use self::config::{Config, MAX_SERVERS, MAX_WORLD_SIZE, Seat, Settings};
pub use self::failure::{Exit, ExitStatus, Failure, Loss};
pub use self::membership::Event;
pub use self::roster::{Member, Role, Roster, show_ranks};
pub use self::rpc::{Remote, Rpc, RpcError};
pub use self::supervisor::Hosted;
pub use self::system::{Host, NodeHandle, System, View};

/// Starts the actors that the supervisor looks after.
fn install_actors(host: &Host) {
    worker::install(host);
    topology::install(host);
    iobench::install(host);
    profiling::install(host);
}
