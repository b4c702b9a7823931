//! Against published results, PyTorch, scikit-learn, TensorBoard and a real network.

use std::time::Duration;

use serde_json::Value;

use crate::scores::folder_of_cases;
use crate::support::{Cmd, Hosts, outside_file, peer};
use crate::{SHORT, fedavg, last_row, sha256};

#[test]
#[ignore = "needs MNIST under NODERUN_TEST_FILES"]
fn mnist_reaches_97_percent_within_the_published_87_rounds() {
    let options = "--clients 100 --fraction 0.1 --epochs 1 --batch 10 --lr 0.1 --target-accuracy 0.97 --rounds 87";
    let command = fedavg("-n 2", options).arg("--data").arg(outside_file("data/mnist"));
    let last = last_row(&command.deadline(Duration::from_secs(300)).run().succeeds());
    assert!(last["rounds_to_target"].is_u64(), "{last}");
}

#[test]
#[ignore = "needs PyTorch under PEERS and MNIST under NODERUN_TEST_FILES"]
fn pytorch_gets_the_reported_accuracy_and_loss_from_the_saved_model() {
    let mnist = outside_file("data/mnist");
    for model in ["mlp", "cnn"] {
        let options = format!("--model {model} --clients 20 --fraction 0.1 --rounds 2");
        let outcome =
            fedavg("-n 2 --run-dir run", &options).arg("--data").arg(&mnist).run().succeeds();
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fedavg/score_in_pytorch.py");
        let python = Cmd::new(peer("torch/bin/python")).arg(script).arg(outcome.dir().join("run"));
        let (ours, theirs) = (&outcome.json()[1], last_row(&python.arg(&mnist).run().succeeds()));
        assert!(ours["accuracy"].as_f64().unwrap() > 0.7, "{ours}");
        // Rounding may tip one near tie among the 10,000.
        for (name, allowed) in [("accuracy", 1.5e-4), ("loss", 1e-5)] {
            let gap = ours[name].as_f64().unwrap() - theirs[name].as_f64().unwrap();
            assert!(gap.abs() < allowed, "{model}: {ours} against {theirs}");
        }
    }
}

#[test]
#[ignore = "needs scikit-learn and TensorBoard under PEERS"]
fn scikit_learn_gets_the_reported_scores_and_tensorboard_the_curves() {
    let folder = folder_of_cases();
    let run = |options| fedavg("-n 2 --run-dir run", options).dir(&folder).run().succeeds().json();
    // This rate drives the probabilities to 0 and 1.
    let mut rows =
        run("--model linear --data train.csv --test-data test.csv --client-column site \
        --class-weights balanced --lr 20 --rounds 2");
    rows.pop();
    rows.extend(run("--resume run --rounds 4"));
    let last = rows.pop().unwrap();

    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fedavg/read_with_peers.py");
    let python = Cmd::new(peer("scores/bin/python")).args([script, "run", "test.csv"]);
    let theirs = last_row(&python.dir(&folder).run().succeeds());
    let is_close = |a: &Value, b: &Value| (a.as_f64().unwrap() - b.as_f64().unwrap()).abs() < 1e-5;
    assert_eq!(last["confusion"], theirs["confusion"]);
    for name in ["auc", "balanced_accuracy"] {
        assert!(is_close(&last[name], &theirs[name]), "{last} against {theirs}");
        let curve = theirs["curves"][format!("test/{name}")].as_array().unwrap();
        assert_eq!((curve.len(), rows.len()), (4, 4));
        for (point, row) in curve.iter().zip(&rows) {
            assert!(point[0] == row["round"] && is_close(&point[1], &row[name]), "{point}, {row}");
        }
    }
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn two_hosts_resume_from_the_disk_of_one_and_get_the_model_of_one_host() {
    let begun =
        fedavg("--run-dir run", &SHORT.replace("--rounds 4", "--rounds 2")).run().succeeds();
    let hosts = Hosts::up(2);
    let launcher = |host| hosts.launcher(host, &format!("-n 2 fedavg --json --resume run {SHORT}"));
    let [first, second] = [launcher(0).spawn(), launcher(1).dir(begun.dir()).spawn()];
    second.wait().succeeds();
    let outcome = first.wait().succeeds();
    assert_eq!(outcome.json()[0]["round"], 3);
    assert_eq!(last_row(&outcome)["model_sha256"], sha256(fedavg("", SHORT)));
}
