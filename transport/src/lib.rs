//! Authenticated bytes between the members of a job. Internal to noderun; it promises no stability.
//!
//! There are two planes. [`control`] carries small framed messages over QUIC and routes them to
//! any member. A [`Mesh`] carries raw bytes between the members of one group, over the best
//! [`Link`] that its [`Fabric`] can open. Neither knows of actors or numbers.

#[cfg(not(target_os = "linux"))]
compile_error!("noderun runs on Linux only. On Windows use WSL2; elsewhere, a Linux container.");

// Elsewhere these are left out, so that their errors do not bury that one.
#[cfg(target_os = "linux")]
pub mod address;
#[cfg(target_os = "linux")]
mod admission;
#[cfg(target_os = "linux")]
pub mod codec;
#[cfg(target_os = "linux")]
mod congestion;
#[cfg(target_os = "linux")]
mod contact;
#[cfg(target_os = "linux")]
pub mod control;
#[cfg(target_os = "linux")]
mod doorbell;
#[cfg(target_os = "linux")]
mod endpoint;
#[cfg(target_os = "linux")]
mod fabric;
#[cfg(target_os = "linux")]
mod identity;
#[cfg(target_os = "linux")]
pub mod link;
#[cfg(target_os = "linux")]
mod mesh;
#[cfg(target_os = "linux")]
mod secret;

#[cfg(target_os = "linux")]
pub use {
    bytes::Bytes,
    contact::{Contact, NodeId},
    endpoint::DialError,
    fabric::{Fabric, FabricConfig, LinkReport, Transport},
    identity::{Identity, random_u64},
    link::{Link, LinkKind},
    mesh::{Links, Mesh, MeshId},
    secret::{Secret, SecretError},
};
