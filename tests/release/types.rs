//! The 19 types that the library re-exports from `noderun-actors`, where `.ci/semver` sees only
//! their names. Most of this file checks by compiling.

use std::collections::BTreeMap;
use std::error::Error;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use noderun::iobench::{
    Direction, Engine, Place, Plan, Ranking, Report, Run, Setting, Size, Storage, SweepError,
};
use noderun::profile::{
    ClockOffset, Communication, Memory, Missing, NodeRecord, Operator, PhaseRecord, RankRecord,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// What all of these types are.
trait Plain: Clone + Debug + PartialEq + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe {}
impl<T: Clone + Debug + PartialEq + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe> Plain for T {}

trait Serde: Serialize + DeserializeOwned {}
impl<T: Serialize + DeserializeOwned> Serde for T {}

/// Compiles as long as each type has these traits, and public fields of these types.
macro_rules! released {
    ($($name:ident [$($bound:tt)*] { $($field:ident: $type:ty),* $(,)? })*) => {$(
        const _: fn($name) = |value| {
            fn implements<T: Plain + 'static + $($bound)*>(_: &T) {}
            implements(&value);
            $(let _: $type = value.$field;)*
        };
    )*};
}

released! {
    Direction [Serde + Copy + Ord + Hash + Display] {}
    Engine [Serde + Copy + Eq + Hash + Display + FromStr<Err = SweepError>] {}
    Size [Serde + Eq + Hash + Display + From<u64> + FromStr<Err = SweepError>] {}
    SweepError [Serde + Error] {}
    Plan [Serde] {
        dir: PathBuf, settings: Vec<Setting>, io_size: u64, loops: u32, read: bool, write: bool,
        engine: Option<Engine>, direct: bool, evict: bool, verify: bool, repeats: u32,
        stall_timeout: Duration,
    }
    Setting [Serde + Eq + Hash + Default + Display] {
        block_size: Size, queue_depth: u32, overlap_events: bool, io_parallel: u32,
        single_submit: bool, threads: u32,
    }
    Report [Serde] { storage: Storage, runs: Vec<Run> }
    Storage [Serde] {
        engine: Engine, fallback: Option<String>, cached: Option<String>, alignment: u64,
        cpus: Vec<usize>, underfilled: usize,
    }
    Run [Serde] {
        direction: Direction, setting: Setting, bytes: u64, elapsed: Duration, task_time: Duration,
        median_latency: Duration, p99_latency: Duration, requests: u64, submit_calls: u64,
        peak_in_flight: usize, repeats: Vec<f64>,
    }
    Ranking [] { places: Vec<Place>, noise: Option<f64> }
    Place [] {
        setting: Setting, read_gib_per_s: Option<f64>, write_gib_per_s: Option<f64>,
        repeats: usize, tied: bool,
    }

    NodeRecord [Serde + Default] {
        node: usize, host: String, stage: u64, settings: BTreeMap<String, String>,
        clock: Vec<ClockOffset>, communication: Vec<Communication>, ranks: Vec<RankRecord>,
    }
    RankRecord [Serde + Default] {
        rank: usize, stage: u64, settings: BTreeMap<String, String>, steps: u64, step_seconds: f64,
        phases: Vec<PhaseRecord>, communication: Vec<Communication>, dropped_events: u64,
    }
    PhaseRecord [Serde + Default] {
        name: String, count: u64, seconds: f64, memory: Memory, communication: Vec<Communication>,
        operators: Vec<Operator>,
    }
    Communication [Serde + Default] {
        label: String, calls: u64, bytes: u64, seconds: f64, wait_seconds: f64,
        overlap_seconds: f64,
    }
    Operator [Serde + Default] {
        name: String, target: String, fields: String, count: u64, seconds: f64, wait_seconds: f64,
    }
    Missing [Serde + Default] { node: usize, host: String, ranks: Vec<usize>, reason: String }
    ClockOffset [Serde + Default + Copy + Eq] { at_unix_ns: i64, ahead_ns: i64, error_ns: i64 }
    Memory [Serde + Default + Copy + Eq] { start_bytes: u64, peak_bytes: u64, reserved_bytes: u64 }
}

const _: fn(PathBuf) -> Plan = Plan::new;
const _: fn(&'static str) -> Plan = Plan::new;
const _: fn(&Plan) -> usize = Plan::total_runs;
const _: fn(&Size) -> u64 = Size::bytes;
const _: fn(&Setting, Direction) -> String = Setting::log_name;
const _: fn(&str) -> Option<(Direction, Setting)> = Setting::from_log_name;
const _: fn(&Report) -> Ranking = Report::ranking;
const _: fn(&Report) -> usize = Report::runs_done;
const _: fn(&Run) -> f64 = Run::gib_per_s;
const _: fn(u64, u64, u64) -> Memory = Memory::new;
const _: fn(String) -> SweepError = SweepError::Refused;

#[test]
fn variants_keep_their_names_and_a_setting_its_key() {
    // `Direction` is exhaustive, so a new variant would break this match as it would a user's.
    let name = |direction| match direction {
        Direction::Read => "read",
        Direction::Write => "write",
    };
    for direction in [Direction::Read, Direction::Write] {
        assert_eq!(serde_json::json!(direction), name(direction));
    }
    let engines = serde_json::json!([Engine::IoUring, Engine::TokioUring, Engine::Pread]);
    assert_eq!(engines, serde_json::json!(["io_uring", "tokio_uring", "pread"]));

    let key = Setting::default().key();
    assert!(key.max(key) == Setting::default().key());
}
