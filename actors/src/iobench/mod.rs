//! Storage sweeps.
