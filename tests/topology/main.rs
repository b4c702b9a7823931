//! `noderun topology`, `--bind`, and `noderun::placement`.

#[path = "../support/mod.rs"]
mod support;

mod fakes;
mod job;
mod library;
mod pinning;
mod real_machines;

use noderun_actors::topology::{CpuSet, own_cpus};
use serde_json::Value;

/// The first two CPUs that the tests may use. A test that gets none has been reported as skipped.
fn two_cpus() -> Option<[usize; 2]> {
    let pair = own_cpus().unwrap().iter().take(2).collect::<Vec<_>>().try_into().ok();
    pair.or_else(|| skip("pinning cannot be seen with one CPU"))
}

fn skip<T>(why: &str) -> Option<T> {
    eprintln!("skipped: {why}");
    None
}

fn cpus_of(array: &Value) -> CpuSet {
    serde_json::from_value(array.clone()).unwrap()
}

/// The value of `name` in each object of an array.
fn column(rows: &Value, name: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[name].clone()).collect()
}
