//! What a noderun node does besides computing. Internal to noderun; it promises no stability.

pub mod environment;
pub mod files;
pub mod iobench;
pub mod profiling;
pub mod topology;
pub mod units;
pub mod worker;
