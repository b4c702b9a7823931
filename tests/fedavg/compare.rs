//! `noderun compare`.

use std::fs;
use std::path::Path;

use crate::support::noderun;
use crate::{fedavg, last_row};

#[test]
fn runs_are_grouped_by_everything_but_their_seed() {
    let folder = tempfile::tempdir().unwrap();
    let accuracy = |name: &str, options: &str| {
        let command =
            fedavg(&format!("--run-dir {name}"), &format!("--rounds 6 --clients 3 {options}"));
        last_row(&command.dir(folder.path()).run().succeeds())["accuracy"].as_f64().unwrap()
    };
    let (a, b) = (accuracy("a", "--seed 1"), accuracy("b", "--seed 2"));
    let slow = accuracy("c", "--seed 1 --lr 0.001");
    accuracy("again", "--seed 2");

    let compare = |more| noderun(&format!("compare a c b again . --target-accuracy 0.7 {more}"));
    let outcome = compare("--json").dir(folder.path()).run().succeeds();
    let rows = outcome.stderr_has("again: it repeats b").stderr_has("not a fedavg run").json();
    let close = |row: usize, name: &str, value: f64| {
        (rows[row][name].as_f64().unwrap() - value).abs() < 1e-12
    };
    assert_eq!(rows.len(), 2);
    assert_eq!((&rows[0]["group"], &rows[0]["seeds"]), (&"lr=0.1".into(), &"1 2".into()));
    assert!(
        close(0, "final_accuracy_mean", (a + b) / 2.0) && close(1, "final_accuracy_mean", slow)
    );
    assert!(close(0, "final_accuracy_sd", (a - b).abs() / 2f64.sqrt()));
    assert!(close(0, "reached", 2.0) && close(1, "reached", 0.0));

    let table = compare("--out figures").dir(folder.path()).run().succeeds();
    table.stdout_has("rounds to 70 %").stdout_has(" ± ").stdout_has("not reached");
    let read = |name| fs::read_to_string(folder.path().join("figures").join(name)).unwrap();
    assert_eq!(read("comparison.csv").lines().count(), 3);
    assert_eq!(read("accuracy.svg").matches("<polygon").count(), 2);
}

#[test]
fn folders_without_a_run_are_refused() {
    noderun("compare nowhere").run().fails().stderr_has("nowhere");
    let outcome = noderun("compare .").run().fails().stderr_has("none of these");
    assert!(!outcome.dir().join("comparison").exists());
}

#[test]
fn a_run_folder_of_format_1_is_still_read() {
    let run = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/fedavg-run-v1");
    let row = last_row(&noderun("compare --json").arg(run).run().succeeds());
    assert_eq!(row["group"], "fedavg mlp on digits");
    assert_eq!(row["rounds_to_target_mean"], 3.0);
}
