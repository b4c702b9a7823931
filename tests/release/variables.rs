//! Every released variable is still read, or still given to ranks.

use crate::entries;
use crate::support::noderun;

const READ: &str = include_str!("../fixtures/interface-v1/variables-read.txt");
const SET: &str = include_str!("../fixtures/interface-v1/variables-set.txt");

#[test]
fn every_released_variable_is_read() {
    for entry in entries(READ) {
        let [variables, arguments, expected] = Vec::from_iter(entry.split(" | "))[..] else {
            panic!("{entry}")
        };
        let mut command = noderun(arguments);
        for (name, value) in variables.split(' ').filter_map(|pair| pair.split_once('=')) {
            command = command.env(name, value);
        }
        let outcome = command.run();
        let said = format!("{}{}", outcome.stdout, outcome.stderr);
        assert!(said.contains(expected), "{entry}\n{outcome}");
    }
}

#[test]
fn ranks_get_every_released_variable() {
    let job = noderun("--job-id kept --max-restarts 2 --profile --run-dir run").args([
        "--interface",
        "lo",
        "--advertise",
        "localhost",
        "env",
    ]);
    let outcome = job.run().succeeds();
    for entry in entries(SET) {
        let is_given =
            |line: &str| line == entry || entry.ends_with('=') && line.starts_with(entry);
        assert!(outcome.stdout.lines().any(is_given), "{entry}\n{outcome}");
    }
}
