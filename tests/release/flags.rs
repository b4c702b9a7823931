//! Every released flag, spelling and named value is still accepted.

use crate::entries;
use crate::support::noderun;

const FLAGS: &str = include_str!("../fixtures/interface-v1/flags.txt");

#[test]
fn every_released_flag_is_accepted() {
    // Flags are read in order, so help is only printed if all before it are good.
    noderun("fedavg --no-such-flag --help").run().exits(2);
    noderun("fedavg --strategy no-such-value --help").run().exits(2);

    for entry in entries(FLAGS) {
        let (command, flags) = entry.split_once(':').unwrap();
        let command = command.strip_prefix("noderun").unwrap();
        for flag in flags.split('|') {
            noderun(&format!("{command} {flag} --help")).run().succeeds();
        }
    }
}
