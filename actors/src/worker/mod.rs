//! A node's work.

pub mod children;
