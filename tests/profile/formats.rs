//! A profile of version 1, which every later noderun must open and still describe in the same terms.

use std::fs;

use noderun::profile::Profile;
use serde_json::json;

use crate::read_json;
use crate::support::{assert_keeps, noderun};

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/profile-v1");

#[test]
fn its_node_records_still_load() {
    let profile = Profile::load(format!("{FIXTURE}/nodes")).unwrap();
    assert_eq!(profile.fused().iter().map(|stage| stage.record.steps).collect::<Vec<_>>(), [4]);
    assert_eq!((profile.nodes.len(), profile.missing.len()), (2, 0));
}

#[test]
fn its_outputs_can_be_made_again() {
    let out = tempfile::tempdir().unwrap();
    let rows =
        noderun("profile . --json --out").arg(out.path()).dir(FIXTURE).run().succeeds().json();
    assert_eq!(rows[1]["clock"]["ahead_us"].as_f64().map(|us| (us / 1e3).round()), Some(5000.0));
    assert_keeps(&rows[2], &json!({ "straggler": 1, "phase": "backward", "warnings": [] }));

    for name in ["summary.json", "fused.json", "trace.json"] {
        let [now, frozen] = [out.path(), FIXTURE.as_ref()].map(|folder| {
            let mut file = read_json(folder.join(name));
            // The verdict's wording is free, and so is the order in which ranks are merged.
            file.pointer_mut("/job/verdict").map(|verdict| verdict.take());
            if let Some(events) = file.get_mut("traceEvents").and_then(|e| e.as_array_mut()) {
                events.sort_by_key(|event| event["pid"].as_u64());
            }
            file
        });
        assert_keeps(&now, &frozen);
    }
}

#[test]
fn a_later_version_is_refused_by_name() {
    for name in ["nodes/node_0.json", "ranks/origins.json", "ranks/1/noderun.json"] {
        let mut file = read_json(format!("{FIXTURE}/{name}"));
        file["noderun"]["version"] = json!(2);
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("later.json"), file.to_string()).unwrap();
        let outcome = noderun("profile").arg(FIXTURE).arg(folder.path()).run().exits(2);
        outcome.stderr_has("later.json: its format is version 2").stderr_has("newer noderun");
    }
}
