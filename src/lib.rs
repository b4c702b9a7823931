//! Turns one training program into a multi-process, multi-host job.

mod buffer;
mod collectives;
mod error;
pub mod federated;
mod group;
pub mod iobench;
mod node;
pub mod placement;
pub mod profile;
#[cfg(test)]
mod simulation;

pub use buffer::{Buffer, BufferMut};
pub use collectives::element::{Element, Op};
pub use collectives::selection::Algorithm;
pub use error::{Error, Result};
#[doc(hidden)]
pub use group::server::serve as __serve;
pub use group::{Group, MAX_VALUE_BYTES, Pending};
pub use node::{Builder, Node, Transport, local};
pub use {half, ndarray};
