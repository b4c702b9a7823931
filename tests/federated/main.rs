//! The `federated` module, through its public API.

mod averaging;
mod checkpoints;
mod faults;
mod grouping;
mod rounds;
mod strategies;
mod toy;
mod wire;
