//! Summaries of logs that exist already.

use serde_json::{Value, json};

use crate::Site;
use crate::support::assert_keeps;

/// Writes a pair of logs in DeepSpeed's layout. A speed of 0 leaves that log out.
pub fn write_logs(site: &Site, root: &str, setting: &str, read: f64, write: f64) {
    for (op, title, speed) in [("read", "Read", read), ("write", "Write", write)] {
        if speed > 0.0 {
            site.write(
                &format!("{root}/_aio_bench_{op}_logs/{op}_{setting}.txt"),
                format!(
                    "args = Namespace(loops=1)\nTask {title} Speed = 99.0 GB/sec\n\
                     E2E {title} Latency = 0.25 sec\nE2E {title} Speed = {speed} GB/sec\n"
                ),
            );
        }
    }
}

fn untidy_logs() -> Site {
    let site = Site::new("");
    write_logs(&site, "logs", "single_overlap_t1_p8_d32_bs1G", 3.0, 2.5);
    write_logs(&site, "logs", "block_sequential_t1_p8_d4_bs1M", 4.0, 1.0);
    write_logs(&site, "logs", "block_overlap_t1_p2_d16_bs128K", 9.5, 0.0);
    write_logs(&site, "logs", "block_overlap_t1_p2_d4_bs128K", 1.25, 1.0);
    site.write("logs/_aio_bench_read_logs/notes.md", "stray");
    site.write("logs/_aio_bench_read_logs/read_block_overlap_t1_p1_d1_bs4K.txt", b"Traceback \xff");
    site
}

#[test]
fn the_recommendation_skips_bad_files_and_one_sided_settings() {
    let site = untidy_logs();
    let outcome = site.noderun("-n 2 iobench --summary --log_dir logs").run().succeeds();
    let outcome = outcome.stderr_has("notes.md").stderr_has("bs4K.txt: it has no line");
    let (_, block) = outcome
        .stdout
        .split_once("Best performance (GB/sec): read =  3.00, write =  2.50\n")
        .unwrap();
    let aio = json!({"single_submit": true, "overlap_events": true, "thread_count": 8, "intra_op_parallelism": 8, "queue_depth": 32, "block_size": 1 << 30});
    assert_eq!(serde_json::from_str::<Value>(block).unwrap(), json!({ "aio": aio }));
}

#[test]
fn a_metric_lists_tuples_sorted_by_setting_from_either_folder() {
    let site = untidy_logs();
    for folder in ["logs", "logs/_aio_bench_read_logs"] {
        let outcome =
            site.noderun("iobench --metric read_speed --log_dir").arg(folder).run().succeeds();
        assert_eq!(
            outcome.stdout,
            "('read', 'block', 'overlap', 1, 2, 4, 131072) = 1.25\n\
             ('read', 'block', 'overlap', 1, 2, 16, 131072) = 9.5\n\
             ('read', 'block', 'sequential', 1, 8, 4, 1048576) = 4.0\n\
             ('read', 'single', 'overlap', 1, 8, 32, 1073741824) = 3.0\n"
        );
    }
    site.noderun("iobench --metric write_speed --log_dir logs/_aio_bench_read_logs")
        .run()
        .exits(2)
        .stderr_has("no write log");
    site.noderun("iobench --summary --log_dir drive").run().exits(2).stderr_has("holds no log");
    site.noderun("iobench --summary --log_dir nowhere").run().exits(2).stderr_has("nowhere");
}

#[test]
fn the_slow_host_is_flagged_and_host_names_stay_text() {
    let site = Site::new("");
    for (host, write) in [("=a<b>", 2.0), ("fast", 20.0), ("slow", 1.0), ("usual", 2.1)] {
        write_logs(&site, &format!("logs/{host}"), "block_overlap_t1_p2_d4_bs128K", 3.0, write);
    }
    let rows = site.noderun("iobench --summary --log-dir logs --json").run().succeeds().json();
    let slow: Vec<_> =
        rows.iter().filter(|row| row["slow"] == true).map(|row| &row["host"]).collect();
    assert_eq!(slow, ["slow"]);

    let outcome = site.noderun("iobench --summary --log-dir logs --run-dir run").run().succeeds();
    outcome.stdout_has("slow is slow: it writes at 48 % of the other hosts' median");
    assert!(site.read("run/results.csv").contains("\n'=a<b>,read,"));
    let page = site.read("run/report.html");
    assert!(page.contains("=a&lt;b&gt;") && !page.contains("=a<b>"));
}

#[test]
fn a_host_is_not_slow_if_its_own_noise_explains_the_gap() {
    for (repeats, is_slow) in [([0.99, 1.0, 1.01], true), ([0.5, 1.0, 1.5], false)] {
        let (site, setting) = (Site::new(""), "block_overlap_t1_p2_d4_bs128K");
        write_logs(&site, "logs/b", setting, 2.0, 0.0);
        let repeats = repeats.map(|speed| format!("Repeat Speed = {speed} GiB/s\n")).concat();
        let log = format!("logs/a/_aio_bench_read_logs/read_{setting}.txt");
        site.write(&log, format!("E2E Read Speed = 1 GB/sec\n{repeats}"));
        let rows = site.noderun("iobench --summary --log-dir logs --json").run().succeeds().json();
        assert_eq!([&rows[2]["slow"], &rows[3]["slow"]], [is_slow, false]);
    }
}

#[test]
fn logs_of_format_1_still_give_the_same_results() {
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/iobench-v1");
    let site = Site::new("");
    let summary = site.noderun("iobench --summary --run-dir run --log-dir");
    summary.arg(format!("{fixture}/logs")).run().succeeds();
    let both = |name| [site.read(&format!("run/{name}")), site.read(&format!("{fixture}/{name}"))];

    let [now, frozen] = both("results.json").map(|text| text.parse::<Value>().unwrap());
    assert_keeps(&now, &frozen);
    let [now, frozen] = both("results.csv");
    assert_eq!(now.lines().count(), frozen.lines().count());
    for (now, frozen) in now.lines().zip(frozen.lines()) {
        assert!(now.starts_with(frozen), "columns are added only at the end:\n{now}\n{frozen}");
    }
}

#[test]
fn a_log_of_a_later_format_is_named_and_not_ranked() {
    let site = Site::new("");
    let log = "logs/_aio_bench_read_logs/read_block_overlap_t1_p1_d1_bs4K.txt";
    site.write(log, "Log Format = 2\nE2E Read Speed = 1.5 GB/sec\n");
    let outcome = site.noderun("iobench --summary --log-dir logs").run().exits(2);
    outcome.stderr_has("bs4K.txt: its format is 2").stderr_has("newer noderun");
}
