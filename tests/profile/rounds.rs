//! Programs that run `federated::Rounds`, and install no `tracing` layer.

use std::thread::sleep;
use std::time::Duration;

use noderun::Node;
use noderun::federated::{Clients, Grouping, Metrics, Rounds};
use serde_json::{Value, json};

use crate::jobs::summary;
use crate::support::{noderun, test_program};

/// Nine rounds of three silos, or with `SIMULATED` of six clients that change ranks. Each takes
/// 10 ms, and `SLEEPER`, a client or `on_round`, takes `SLEEP_MS` more in `EVERY`th round.
#[test]
fn federates() -> noderun::Result<()> {
    let variable = |name| std::env::var(name).ok();
    let number = |name| variable(name).map_or(1, |number| number.parse().unwrap());
    let nap = |who: &str, round: usize| {
        if variable("SLEEPER").as_deref() == Some(who) && round.is_multiple_of(number("EVERY")) {
            sleep(Duration::from_millis(number("SLEEP_MS") as u64));
        }
    };
    let node = Node::from_env()?;
    let rounds = match variable("SIMULATED") {
        Some(_) => Rounds::new(Clients::simulated(6)).grouping(Grouping::Random { key: 1 }),
        None => Rounds::new(Clients::silos(node.world().size(), [node.rank()])),
    };
    let rounds = rounds.rounds(9).on_round(|round, _| {
        nap("on_round", round.number);
        Ok(())
    });
    rounds.run(&node, &mut vec![0.0_f64], |_, task| {
        sleep(Duration::from_millis(10));
        nap(&task.client.to_string(), task.round);
        Ok(Metrics::new(1))
    })?;
    node.finish()
}

/// The verdict's row. Sleeps are far past any machine's noise.
fn verdict(variables: &[(&str, &str)]) -> Value {
    let mut job =
        noderun("-n 3 --profile --run-dir run --").args(test_program("rounds::federates"));
    for (name, value) in variables {
        job = job.env(name, value);
    }
    let mut summary = summary(&job.run().succeeds());
    assert_eq!(summary["ranks"][2]["steps"].as_array().unwrap().len(), 9);
    println!("{}", summary["job"]["verdict"]);
    summary["job"].take()
}

fn finding(job: &Value) -> Value {
    json!([job["straggler"], job["phase"], job["client"]])
}

#[test]
fn a_silo_that_sleeps_in_every_round_is_named() {
    let job = verdict(&[("SLEEPER", "1"), ("SLEEP_MS", "400")]);
    assert_eq!(finding(&job), json!([1, "train", "1"]), "{job}");
}

#[test]
fn a_silo_that_sleeps_in_every_third_round_is_named() {
    let job = verdict(&[("SLEEPER", "1"), ("SLEEP_MS", "1200"), ("EVERY", "3")]);
    assert_eq!(finding(&job), json!([1, "train", "1"]), "{job}");
    assert_eq!(job["evidence"]["steady"], false);
}

#[test]
fn time_in_on_round_is_not_training() {
    let job = verdict(&[("SLEEPER", "on_round"), ("SLEEP_MS", "400")]);
    assert_eq!(finding(&job), json!([0, "on_round", null]), "{job}");
}

#[test]
fn a_slow_client_that_changes_ranks_is_named_and_no_rank_is() {
    let job = verdict(&[("SIMULATED", "1"), ("SLEEPER", "4"), ("SLEEP_MS", "400")]);
    assert_eq!(finding(&job), json!([null, null, "4"]), "{job}");
}
