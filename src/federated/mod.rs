//! Federated learning.

/// What is wrong with a model, a client or a checkpoint.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {}
