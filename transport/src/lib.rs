//! Authenticated bytes between the members of a job. Internal to noderun; it promises no stability.
//!
//! There are two planes. [`control`] carries small framed messages over QUIC and routes them to
//! any member. A [`Mesh`] carries raw bytes between the members of one group, over the best
//! [`Link`] that its [`Fabric`] can open. Neither knows of actors or numbers.

#[cfg(not(target_os = "linux"))]
compile_error!("noderun runs on Linux only. On Windows use WSL2; elsewhere, a Linux container.");

pub mod address;
pub mod codec;
mod congestion;
mod contact;
pub mod control;
mod doorbell;
mod endpoint;
mod fabric;
mod identity;
pub mod link;
mod mesh;
mod secret;

pub use bytes::Bytes;
pub use contact::{Contact, NodeId};
pub use endpoint::DialError;
pub use fabric::{Fabric, FabricConfig, LinkReport, Transport};
pub use identity::{Identity, random_u64};
pub use link::{Link, LinkKind};
pub use mesh::{Links, Mesh, MeshId};
pub use secret::{Secret, SecretError};
