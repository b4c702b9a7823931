use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

use super::*;

/// Values that break arithmetic, types and framing.
const HAZARDS: [&str; 12] = [
    "0",
    "-1",
    "4611686018427387",
    "-1152921504606846",
    "9223372036854775807",
    "-9223372036854775808",
    "18446744073709551615",
    "1e308",
    "null",
    "\"é\\ud800\"",
    "{",
    "]",
];

/// An event of each kind that other programs write.
const FOREIGN: &str = r#"{"distributedInfo": {"rank": 0, "world_size": 2}, "traceEvents": [
{"ph": "M", "name": "process_name", "pid": 8, "args": {"name": "Ascend Hardware"}},
{"ph": "X", "name": "MatMul", "pid": 8, "tid": 3, "ts": "100.5", "dur": 20},
{"ph": "X", "cat": "user_annotation", "name": "ProfilerStep#5", "ts": 100, "dur": 900},
{"ph": "X", "cat": "user_annotation", "name": "forward", "ts": 110, "dur": 300},
{"ph": "X", "cat": "user_annotation", "name": "gloo:all_reduce", "ts": 500, "dur": 100},
{"ph": "X", "cat": "kernel", "name": "gemm", "ts": 120, "dur": 400},
{"ph": "X", "cat": "kernel", "name": "ncclKernel_AllReduce", "ts": 450, "dur": 200},
{"ph": "X", "cat": "Comm", "name": "Comm.w", "tid": "total", "ts": 700, "dur": 50},
{"ph": "B", "name": "NEGOTIATE_ALLREDUCE", "pid": 1, "ts": 200}, {"ph": "E", "pid": 1, "ts": 250},
{"ph": "i", "name": "[memory]", "s": "g", "ts": 130, "args": {"Total Allocated": 4096}},
{"ph": "s", "id": 9, "ts": 130}, {"ph": "C", "name": "load", "ts": 140, "args": {"a": 1}}
], "baseTimeNanoseconds": 1798173599700000000}"#;

/// Replaces a few numbers of `text` with hazards, and sometimes a byte or its end.
fn mutate(text: &str, random: &mut ChaCha8Rng) -> Vec<u8> {
    let mut below = |bound: usize| random.next_u32() as usize % bound;
    let mut bytes = Vec::new();
    for run in text.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()) {
        let is_hit = run[0].is_ascii_digit() && below(text.len() / 40) == 0;
        bytes.extend(if is_hit { HAZARDS[below(HAZARDS.len())].as_bytes() } else { run });
    }
    let place = below(bytes.len());
    match below(8) {
        0 => bytes.truncate(place),
        1 => bytes[place] = below(256) as u8,
        _ => {}
    }
    bytes
}

#[test]
fn no_damage_to_a_profile_causes_a_panic_or_an_invalid_trace() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/profile-v1");
    let own =
        ["nodes/node_0.json", "ranks/origins.json", "ranks/0/noderun.json", "ranks/1/noderun.json"];
    let own = own.map(|name| (name, std::fs::read_to_string(fixture.join(name)).unwrap()));
    let foreign =
        ["ranks/0/other.json", "ranks/1/other.json"].map(|name| (name, FOREIGN.to_owned()));
    let files = [&own[..], &foreign].concat();
    let folder = tempfile::tempdir().unwrap();
    let (input, trace) = (folder.path().join("in"), folder.path().join(TRACE_FILE));
    let mut random = ChaCha8Rng::seed_from_u64(7);
    for case in 0..100 {
        for (name, text) in &files {
            std::fs::create_dir_all(input.join(name).parent().unwrap()).unwrap();
            std::fs::write(input.join(name), mutate(text, &mut random)).unwrap();
        }
        let analysis = match Analysis::read([&input]) {
            Err(ReadError::NewerFormat { .. }) => continue,
            analysis => analysis.unwrap(),
        };
        assert!(!summary::text(&analysis).is_empty() && json::job(&analysis).is_object());
        assert!(analysis.ranks.iter().map(json::rank).all(|row| row.is_object()));
        report::render(&analysis).unwrap_or_else(|error| panic!("case {case}: {error:#}"));
        analysis.write_trace(&trace).unwrap();
        let merged = std::fs::read_to_string(&trace).unwrap();
        assert!(serde_json::from_str::<serde::de::IgnoredAny>(&merged).is_ok(), "case {case}");
    }
}
