//! Several launchers, which here share one machine and one folder.

use crate::support::{Outcome, SECRET, free_port};
use crate::{Site, names};

fn two_hosts(site: &Site, args: &str) -> [Outcome; 2] {
    let meet = format!("-n 4 --nnodes 2 --rendezvous 127.0.0.1:{} {args} --node-rank", free_port());
    ["0", "1"]
        .map(|index| site.sweep(&meet).arg(index).env("NODERUN_SECRET", SECRET).spawn())
        .map(|launcher| launcher.wait())
}

#[test]
fn hosts_that_share_a_folder_and_a_name_each_sweep_once() {
    let site = Site::new(r#"{"block_size": ["64K", "128K"]}"#);
    let [first, second] = two_hosts(&site, "--io_size 4M --verify --json").map(Outcome::succeeds);
    assert_eq!(second.stdout, "");
    let rows = first.json();
    let hosts = names(&site.path("_aio_bench_logs"));
    assert_eq!((hosts.len(), rows.len()), (2, 2 * (4 + 1)));
    for (host, verdict) in hosts.iter().zip(&rows[8..]) {
        assert!(verdict["host"] == **host && verdict["aio"].is_object());
        assert_eq!(rows[..8].iter().filter(|row| row["host"] == **host).count(), 4);
        assert_eq!(
            names(&site.path(&format!("_aio_bench_logs/{host}/_aio_bench_write_logs"))).len(),
            2
        );
        assert!(site.read("run/report.html").contains(host));
    }
    site.assert_drive_untouched();
}
