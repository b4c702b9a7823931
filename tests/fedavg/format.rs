//! A run folder of format 1, which every later version must compare and resume.

use std::fs;
use std::path::Path;

use noderun::federated::Tensors;
use tempfile::TempDir;

use crate::support::noderun;
use crate::{contents, fedavg, last_row, read_json};

/// What made the fixture, with `--rounds 3`.
const OPTIONS: &str = "--hidden 6,6 --clients 3 --partition dirichlet:0.5 --strategy fedavgm";

/// A folder that has a copy of the fixture as `run`.
fn fixture() -> TempDir {
    let original = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/fedavg-run-v1");
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("run")).unwrap();
    for (name, bytes) in contents(&original) {
        fs::write(folder.path().join("run").join(name), bytes).unwrap();
    }
    folder
}

#[test]
fn compare_reads_it() {
    let folder = fixture();
    let compare = noderun("compare --json run --target-accuracy 0.3").dir(folder.path());
    let row = last_row(&compare.run().succeeds());
    let result = &read_json(folder.path().join("run/settings.json"))["result"];
    assert_eq!(row["group"], "fedavgm mlp on digits");
    assert_eq!(row["final_accuracy_mean"], result["accuracy"]);
    assert_eq!(row["rounds_to_target_mean"], 3.0);
}

#[test]
fn a_run_that_lacks_a_setting_is_grouped_with_runs_that_have_its_default() {
    let folder = fixture();
    let manifest = folder.path().join("run/settings.json");
    let mut older = read_json(&manifest);
    for setting in ["weight-decay", "server-momentum"] {
        older["settings"].as_object_mut().unwrap().remove(setting).unwrap();
    }
    fs::write(manifest, older.to_string()).unwrap();
    let options = format!("{OPTIONS} --rounds 3 --seed 1");
    fedavg("--run-dir newer", &options).dir(folder.path()).run().succeeds();

    let groups = noderun("compare --json run newer").dir(folder.path()).run().succeeds().json();
    assert_eq!(groups.len(), 1, "{groups:?}");
}

#[test]
fn it_resumes_to_the_model_of_an_unbroken_run() {
    let folder = fixture();
    let run = |launch, options: &str| fedavg(launch, options).dir(folder.path()).run().succeeds();
    assert_eq!(run("-n 2", "--resume run --rounds 5").json()[0]["round"], 4);
    run("--run-dir unbroken", &format!("{OPTIONS} --rounds 5"));

    let [resumed, unbroken] = ["run", "unbroken"].map(|name| {
        let model = Tensors::load(folder.path().join(name).join("model.safetensors")).unwrap();
        let weights = model.names().flat_map(|name| model.values::<f32>(name).unwrap().to_vec());
        weights.collect::<Vec<f32>>()
    });
    // The fixture's rounds ran on a CPU and a C library that may round otherwise.
    assert_eq!((resumed.len(), unbroken.len()), (502, 502));
    assert!(resumed.iter().zip(unbroken).all(|(a, b)| (a - b).abs() < 1e-4));
    let metrics = fs::read_to_string(folder.path().join("run/metrics.csv")).unwrap();
    assert_eq!(metrics.lines().count(), 1 + 5);
}

#[test]
fn it_is_reported_again_without_the_scores_that_it_never_had() {
    let folder = fixture();
    let last = last_row(&fedavg("", "--resume run").dir(&folder).run().succeeds());
    assert!(last["accuracy"].is_f64() && last["balanced_accuracy"].is_null(), "{last}");
}

#[test]
fn a_later_format_is_refused_and_left_as_it_is() {
    let again = format!("--run-dir run fedavg {OPTIONS}");
    for (file, command) in [
        ("settings.json", "compare run"),
        ("settings.json", "fedavg --resume run"),
        ("settings.json", &again),
        ("inputs.json", "fedavg --resume run"),
    ] {
        let folder = fixture();
        let run = folder.path().join("run");
        fs::write(run.join(file), r#"{"version": 2}"#).unwrap();
        let before = contents(&run);
        let outcome = noderun(command).dir(folder.path()).run().exits(2);
        outcome.stderr_has(&format!("{file} has format version 2")).stderr_has("upgrade");
        assert!(contents(&run) == before, "{command}");
    }
}
