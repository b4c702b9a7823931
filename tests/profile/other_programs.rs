//! Begin and end events, JAX's traces, and kernels other than NCCL's.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::read_json;
use crate::support::{Outcome, noderun};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/traces");

fn profile(path: impl AsRef<Path>) -> Outcome {
    noderun("profile --json").arg(path.as_ref()).run().succeeds()
}

fn profile_events(events: &[Value]) -> Outcome {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, json!({ "traceEvents": events }).to_string()).unwrap();
    profile(&file)
}

/// The number of steps, then compute and communication in microseconds, of a trace that is the only
/// one and gives no warning.
#[track_caller]
fn figures(outcome: &Outcome) -> Value {
    let [row, job] = &outcome.json()[..] else { panic!("{}", outcome.stdout) };
    assert_eq!(job["warnings"], json!([]));
    json!([row["steps"].as_array().unwrap().len(), row["compute_us"], row["communication_us"]])
}

#[test]
fn begin_and_end_events_mean_what_complete_ones_do() {
    let path = format!("{FIXTURES}/begin-end.json");
    assert_eq!(figures(&profile(&path)), json!([4, 200, 160]));

    let mut events = read_json(path)["traceEvents"].as_array().unwrap().clone();
    for event in &mut events {
        event["ph"] = event["ph"].as_str().unwrap().to_lowercase().into();
        event["id"] = event["name"].clone();
    }
    assert_eq!(figures(&profile_events(&events)), json!([4, 200, 160]));
}

#[test]
fn an_expert_parallel_kernel_is_communication() {
    assert_eq!(figures(&profile(format!("{FIXTURES}/expert-kernels.json"))), json!([1, 50, 50]));
}

#[test]
fn much_device_time_of_an_unknown_kind_is_pointed_out() {
    let trace = |category, name, length| {
        profile_events(&[
            json!({ "ph": "M", "pid": 0, "name": "process_labels", "args": { "labels": "GPU 0" } }),
            json!({ "ph": "X", "pid": 0, "tid": 7, "cat": "kernel", "name": "sgemm", "ts": 0, "dur": 100 }),
            json!({ "ph": "X", "pid": 0, "tid": 9, "cat": category, "name": name, "ts": 100, "dur": length }),
        ])
    };
    assert_eq!(figures(&trace("kernel", "shuttle", 10)), json!([0, 110, 0]));
    let outcome = trace("kernel", "shuttle", 300).stderr_has("75 % of the devices' work");
    assert_eq!(outcome.stderr_has("`shuttle`").json()[0]["unknown_device_us"], 300);
    trace("new_engine", "sgemm", 100).stderr_has("50 % of the devices' work is of an unknown kind");
}

#[test]
fn jax_marks_steps_and_its_folder_holds_one_trace() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["host.trace.json.gz", "perfetto_trace.json.gz"] {
        fs::copy(format!("{FIXTURES}/jax-style.json"), folder.path().join(name)).unwrap();
    }
    fs::write(folder.path().join("host.xplane.pb"), b"\x0a\x01").unwrap();
    assert_eq!(figures(&profile(&folder)), json!([4, 360, 0]));
}

/// A name, a start and a length.
type Work = (&'static str, u64, u64);

/// Two steps of 100 µs on two devices, which the host only starts. `tracks` hold one step's work.
fn jax_events(device: &str, tracks: &[(&str, &[Work])]) -> Vec<Value> {
    let name = |kind, pid, tid: usize, name: &str| json!({ "ph": "M", "pid": pid, "tid": tid, "name": kind, "args": { "name": name } });
    let mut events = vec![name("process_name", 701, 0, "/host:CPU")];
    for step in 0..2 {
        let args = json!({ "step_num": (step + 7).to_string() });
        events.push(
            json!({ "ph": "X", "pid": 701, "name": "train", "ts": step, "dur": 1, "args": args }),
        );
    }
    for pid in 1..=2 {
        events.push(name("process_name", pid, 0, &format!("/device:{device}:{pid}")));
        let outer: [(_, &[_]); 2] =
            [("Steps", &[("", 0, 100)]), ("XLA Modules", &[("jit_step", 0, 100)])];
        for (tid, (track, work)) in outer.iter().chain(tracks).enumerate() {
            events.push(name("thread_name", pid, tid, track));
            for (step, (name, start, length)) in
                (0..2).flat_map(|step| work.iter().map(move |w| (step, w)))
            {
                let name = if name.is_empty() { step.to_string() } else { name.to_string() };
                let ts = 100 * step + start;
                events.push(json!({ "ph": "X", "pid": pid, "tid": tid, "name": name, "ts": ts, "dur": length }));
            }
        }
    }
    events
}

#[test]
fn jax_shows_a_devices_work_on_several_tracks_and_it_counts_once() {
    let gpu = jax_events(
        "GPU",
        &[
            ("Stream #13(Compute)", &[("loop_add_fusion", 0, 60), ("MemcpyD2D", 90, 10)]),
            ("Stream #20", &[("ncclDevKernel_AllReduce_Sum_f32_RING_LL", 50, 40)]),
            ("XLA Ops", &[("fusion.1", 0, 60), ("all-reduce-start", 50, 40)]),
            ("Framework Name Scope", &[("jit(step)", 0, 100)]),
        ],
    );
    let tpu = jax_events(
        "TPU",
        &[
            ("XLA Ops", &[("while.2", 0, 90), ("fusion.1", 0, 60), ("all-gather-done.3", 60, 30)]),
            ("Async XLA Ops", &[("all-gather-start.3", 50, 40), ("copy-start", 0, 100)]),
        ],
    );
    for outcome in [gpu, tpu].map(|events| profile_events(&events)) {
        assert_eq!(figures(&outcome), json!([2, 120, 60]));
        let row = &outcome.json()[0];
        assert_eq!(row["steps"][1], json!({ "step": 8, "ts_us": "100", "dur_us": 100 }));
        assert_eq!([&row["device"]["comm_us"], &row["device"]["overlap_us"]], [80, 20]);
    }
}
