//! What a run prints and leaves behind.

use std::fs;

use noderun::federated::Tensors;
use serde_json::json;

use crate::support::{Cmd, NODERUN, noderun};
use crate::{SHORT, contents, fedavg, last_row, read_json, table};

#[test]
fn the_defaults_learn_the_digits_and_save_the_model() {
    let outcome = fedavg("--world-size 4", "").run().succeeds().leaves_nothing();
    let (rows, last) = (outcome.json(), last_row(&outcome));
    assert!(last["accuracy"].as_f64().unwrap() >= 0.95, "{last}");
    assert_eq!(last["rounds"], rows.len() - 1);
    assert!(rows.iter().all(|row| row["version"] == 1));
    for (row, round) in rows[..rows.len() - 1].iter().zip(1..) {
        assert_eq!((&row["round"], &row["world_size"]), (&json!(round), &json!(4)));
        assert!(["loss", "seconds"].iter().all(|name| row[name].as_f64().unwrap() > 0.0));
        assert!(row["accuracy"].as_f64() <= last["best_accuracy"].as_f64());
    }
    let folder = outcome.dir().join(last["run_dir"].as_str().unwrap());
    let model = Tensors::load(folder.join("model.safetensors")).unwrap();
    assert_eq!(last["model_sha256"], model.sha256());
    assert_eq!(model.view::<f32>("fc1.weight").unwrap().shape(), [200, 64]);
    let files = Vec::from_iter(contents(&folder).into_keys()).join(" ");
    let checkpoint = format!("checkpoint-{:06}.safetensors", rows.len() - 1);
    let rest = "clients.csv confusion.csv events.out.tfevents.noderun inputs.json metrics.csv \
        model.safetensors report.html scores.csv settings.json";
    assert_eq!(files, format!("{checkpoint} {rest}"));
}

#[test]
fn a_run_stops_at_the_first_round_that_reaches_its_target() {
    let rows = fedavg("-n 2", "--target-accuracy 0.8").run().succeeds().json();
    let (last, rounds) = rows.split_last().unwrap();
    let reached = rounds.iter().position(|row| row["accuracy"].as_f64().unwrap() >= 0.8);
    assert_eq!(reached, Some(rounds.len() - 1));
    assert_eq!(last["rounds_to_target"], rounds.len());
}

#[test]
fn the_summary_names_the_accuracy_and_the_files() {
    let command = noderun(&format!("--run-dir run fedavg {SHORT} --target-accuracy 1"));
    let outcome = command.run().succeeds().stderr_has("1438 training samples");
    outcome.stdout_has("accuracy").stdout_has("not reached").stdout_has("run/report.html");
}

#[test]
fn simulated_seconds_follow_the_listed_speeds() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("data.csv"), table(&["a", "b"], 40)).unwrap();
    fs::write(folder.path().join("speeds.csv"), "site,speed\nb,2\na,10\n").unwrap();
    let options =
        "--data data.csv --test-data data.csv --client-column site --speeds speeds.csv --rounds 1";
    for (launch, seconds) in [("-n 1", 12.0), ("-n 2", 10.0)] {
        let rows = fedavg(launch, options).dir(folder.path()).run().succeeds().json();
        assert_eq!(rows[0]["simulated_seconds"], seconds);
    }
}

#[test]
fn a_table_names_its_clients_and_its_text_stays_text() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("fruit.csv"), table(&["<script>", "=1+1"], 100)).unwrap();
    let command = fedavg("-n 2 --run-dir run", "--data fruit.csv --client-column site --rounds 5");
    assert_eq!(last_row(&command.dir(folder.path()).run().succeeds())["accuracy"], 1.0);

    let read = |name| fs::read_to_string(folder.path().join("run").join(name)).unwrap();
    assert!(
        read("report.html").contains("&lt;script&gt;") && !read("report.html").contains("<script")
    );
    assert!(read("clients.csv").contains("\n'=1+1,plum,"));
    let inputs = read_json(folder.path().join("run/inputs.json"));
    assert_eq!(
        (&inputs["feature_columns"], &inputs["classes"]),
        (&json!(["size", "weight"]), &json!(["pear", "plum"]))
    );
    assert!((4500.0..4800.0).contains(&inputs["scaling"]["mean"][1].as_f64().unwrap()));
}

#[test]
fn a_closed_pipe_ends_the_run_quietly_and_unfinished() {
    let script = "\"$0\" -n 2 --run-dir run fedavg --json --rounds 1000000 | head -1";
    let outcome = Cmd::new("sh").args(["-c", script, NODERUN]).run().leaves_nothing();
    assert_eq!(last_row(&outcome)["round"], 1);
    assert!(!outcome.stderr.contains("error"), "{}", outcome.stderr);
    assert!(read_json(outcome.dir().join("run/settings.json"))["result"].is_null());
}
