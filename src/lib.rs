//! Turns one training program into a multi-process, multi-host job.

mod error;
pub mod federated;
pub mod iobench;
pub mod placement;
pub mod profile;

pub use error::{Error, Result};
pub use {half, ndarray};
