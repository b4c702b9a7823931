//! The real membership logic and the real executor, on a simulated clock and network.
//!
//! One seed decides everything in a run, and a failure prints it.

mod chaos;
mod network;
mod scenarios;
mod schedules;
mod trainer;
mod world;
