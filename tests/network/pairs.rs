//! `bench --pairs` on hosts of which one is slow.

use crate::support::Hosts;

#[test]
#[ignore = "needs root"]
fn a_host_with_a_rate_cap_is_flagged() {
    let hosts = Hosts::up(3);
    hosts[1].sh("tc qdisc add dev eth0 root tbf rate 100mbit burst 256kb latency 20ms");
    // The kernel's TCP stays well above the cap on a loaded machine too.
    let bench = "--transport tcp-plain bench --pairs --json";
    let launchers = [0, 1, 2].map(|host| hosts.launcher(host, bench).spawn());
    let [first, ..] = launchers.map(|launcher| launcher.wait().succeeds());
    let rows = first.json();
    let capped: Vec<_> = rows.iter().filter(|row| row["from"] == "host1").collect();
    assert_eq!((rows.len(), capped.len()), (6, 2));
    for row in capped {
        assert!(row["slow"] == true && row["bandwidth_gbs"].as_f64().unwrap() < 0.014, "{first}");
    }
}
