use serde_json::Value;

use super::*;
use crate::profiling::settings::BytePs;

fn call<'a>(label: &'a str, tensor: &'a str) -> Call<'a> {
    Call {
        kind: "all_reduce",
        algorithm: "ring",
        label,
        tensor,
        group: 1,
        number: 1,
        bytes: 100,
        started: Instant::now() - Duration::from_millis(3),
        waited: Duration::from_millis(2),
        background: false,
    }
}

fn started(settings: Settings) -> Recorder {
    let recorder = Recorder::default();
    recorder.start(&settings);
    recorder
}

fn run_steps(recorder: &Recorder, steps: RangeInclusive<u64>) {
    for number in steps {
        let step = recorder.begin_step(number);
        if recorder.is_on() {
            recorder.record_call(call("data", "fc.weight"));
        }
        if let Some(step) = step {
            recorder.end_step(step);
        }
    }
}

#[test]
fn a_new_recorder_keeps_nothing() {
    let recorder = Recorder::default();
    run_steps(&recorder, 1..=3);
    assert!(recorder.begin_phase("forward").is_none() && recorder.begin_span().is_none());
    assert_eq!(recorder.totals(0, 0), RankRecord::default());
}

#[test]
fn only_the_window_is_recorded() {
    let recorder = started(Settings { steps: Some(3..=5), ..Settings::default() });
    assert!(!recorder.is_on());
    run_steps(&recorder, 1..=5);
    assert!(!recorder.is_on());
    run_steps(&recorder, 6..=9);
    let totals = recorder.totals(0, 0);
    assert_eq!((totals.steps, totals.communication[0].calls), (3, 3));
}

#[test]
fn a_full_timeline_counts_its_losses_and_keeps_the_totals() {
    let recorder = started(Settings { max_events: 5, ..Settings::default() });
    run_steps(&recorder, 1..=10);
    let totals = recorder.totals(0, 0);
    assert_eq!((totals.dropped_events, totals.communication[0].bytes), (15, 1000));
    assert_eq!(recorder.take_events().len(), 1 + 5, "the thread's name, and the events");
}

#[test]
fn calls_and_spans_belong_to_the_innermost_phase() {
    let recorder = started(Settings::default());
    let outer = recorder.begin_phase("backward").unwrap();
    let inner = recorder.begin_phase("sync").unwrap();
    recorder.record_call(call("data", ""));
    recorder.end_phase(inner, Some(Memory::new(1, 2, 3)));
    recorder.end_span(recorder.begin_span().unwrap(), "matmul", "net", "{}");
    recorder.record_call(Call { background: true, ..call("tensor", "") });
    recorder.end_phase(outer, None);

    let [backward, sync] = &recorder.totals(0, 0).phases[..] else { panic!("two phases") };
    assert_eq!((sync.memory, sync.operators.len()), (Memory::new(1, 2, 3), 0));
    assert_eq!(backward.operators[0].name, "matmul");
    let ([data], [tensor]) = (&sync.communication[..], &backward.communication[..]) else {
        panic!("one label each")
    };
    assert_eq!((&*data.label, data.wait_seconds, data.overlap_seconds), ("data", 0.002, 0.0));
    assert_eq!((&*tensor.label, tensor.overlap_seconds), ("tensor", tensor.seconds));
}

#[test]
fn a_phase_that_runs_often_has_its_memory_sampled() {
    let (recorder, began) = (started(Settings::default()), Instant::now());
    for _ in 0..1000 {
        recorder.end_phase(recorder.begin_phase("tiny").unwrap(), None);
    }
    let most = 1 + began.elapsed().as_nanos() as usize / MEMORY_PERIOD_NS as usize;
    let is_read = |event: &&Event| matches!(event.what, What::Phase { memory: Some(_), .. });
    assert!((1..=most).contains(&recorder.take_events().iter().filter(is_read).count()));
    let phase = &recorder.totals(0, 0).phases[0];
    assert!(phase.count == 1000 && phase.memory.peak_bytes > 0);
}

#[test]
fn endless_names_share_one_entry() {
    let recorder = started(Settings::default());
    for index in 0..1000 {
        recorder.record_call(call(&format!("{index}{}", "é".repeat(200)), ""));
    }
    let labels = recorder.totals(0, 0).communication;
    assert_eq!(labels.len(), MAX_NAMES + 1);
    assert_eq!(labels.iter().map(|label| label.calls).sum::<u64>(), 1000);
}

#[test]
fn byteps_gets_its_window_whether_or_not_steps_are_marked() {
    for marked in [true, false] {
        let folder = tempfile::tempdir().unwrap();
        let byteps = Some(BytePs { dir: folder.path().join("trace"), steps: 2..=4 });
        let recorder = Recorder::default();
        recorder.start_byteps(&Settings { byteps, ..Settings::default() }, 3);
        if marked {
            run_steps(&recorder, 1..=9);
        } else {
            for _ in 1..=9 {
                recorder.record_call(call("data", "fc.weight"));
            }
        }
        recorder.save_byteps(!marked);
        assert!(!recorder.is_on());

        let text = std::fs::read(folder.path().join("trace/3/comm.json")).unwrap();
        let trace: Value = serde_json::from_slice(&text).unwrap();
        assert_eq!(trace["displayTimeUnit"], "ms");
        let events = trace["traceEvents"].as_array().unwrap();
        assert_eq!(events.iter().filter(|event| event["tid"] == "total").count(), 3);
        for event in events {
            assert!(event["ph"] == "X" && event["cat"] == "Comm");
            assert!(event["pid"] == "Comm.fc.weight" && event["args"]["name"] == event["pid"]);
            assert_eq!(event["tid"] == "total", event["name"] == event["pid"]);
        }
    }
}
