//! A whole host is killed, and the others notice without waiting for a heartbeat.

use crate::rank::{self, checked_sum};
use crate::support::Hosts;

#[test]
#[ignore = "needs root"]
fn a_killed_host_is_noticed_with_no_timeout_whichever_end_dialled() {
    let program = rank::program(|node| {
        checked_sum(&node.world(), 1000)?;
        println!("summed");
        loop {
            checked_sum(&node.world(), 1 << 17)?;
        }
    });
    for victim in [0, 2] {
        let hosts = Hosts::up(3);
        let launch = |host| hosts.launcher(host, "--heartbeat-timeout 1h").args(&program).spawn();
        let mut launchers = Vec::from([0, 1, 2].map(launch));
        for launcher in &launchers {
            launcher.await_stdout("summed");
        }
        hosts[victim].kill_all();
        launchers.remove(victim);
        for launcher in launchers {
            let outcome = launcher.wait().exits(1).stderr_has("was killed or crashed");
            outcome.stderr_has(&format!("on host{victim}"));
        }
    }
}
