//! `noderun compare`.

use std::fs;

use serde_json::json;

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
    assert_eq!((&rows[0]["group"], &rows[0]["seeds"]), (&json!("lr=0.1"), &json!([1, 2])));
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
    noderun("compare nowhere").run().exits(2).stderr_has("nowhere");
    let outcome = noderun("compare .").run().exits(2).stderr_has("none of these");
    assert!(!outcome.dir().join("comparison").exists());
}
