//! An ordinary sweep, and all that it prints and writes.

use serde_json::Value;

use crate::{Site, logged, names};

#[test]
fn the_default_sweep_runs_once_per_host_in_deepspeeds_order() {
    let site = Site::new("");
    let outcome = site
        .noderun("-n 3 iobench --nvme_dir drive --io_size 1M --verify --json --run-dir run")
        .run();
    let rows = outcome.succeeds().leaves_nothing().json();
    let (verdict, runs) = rows.split_last().unwrap();

    let mut expected = Vec::new();
    for op in ["read", "write"] {
        for (block, depth) in ["128K", "256K"].into_iter().flat_map(|b| [(b, 4), (b, 16), (b, 32)])
        {
            for middle in ["overlap_t1_p2", "overlap_t1_p8", "sequential_t1_p2", "sequential_t1_p8"]
            {
                expected.push(format!("{op}_block_{middle}_d{depth}_bs{block}.txt"));
            }
        }
    }
    assert_eq!(runs.iter().map(|run| run["log"].as_str().unwrap()).collect::<Vec<_>>(), expected);

    let mut repeats = 0;
    for (run, name) in runs.iter().zip(&expected) {
        let op = run["op"].as_str().unwrap();
        let log = site.read(&format!("_aio_bench_logs/_aio_bench_{op}_logs/{name}"));
        let label = if op == "read" { "E2E Read Speed" } else { "E2E Write Speed" };
        assert_eq!(run["gib_per_s"], logged(&log, label));
        assert!(run["host"].is_string() && run["engine"].is_string() && run["direct"].is_boolean());
        repeats += log.matches("Repeat Speed").count();
    }
    assert_eq!(repeats, 4 * 3 * 2, "four leaders, three times, in two directions");
    assert_eq!(names(&site.path("_aio_bench_logs/_aio_bench_read_logs")).len(), 24);

    let aio = verdict["aio"].as_object().unwrap();
    let keys = [
        "single_submit",
        "overlap_events",
        "thread_count",
        "intra_op_parallelism",
        "queue_depth",
        "block_size",
    ];
    assert!(aio.keys().eq(keys) && aio["single_submit"] == false);
    assert_eq!(site.read("run/results.csv").lines().count(), 1 + 48);
    assert_eq!(
        serde_json::from_str::<Value>(&site.read("run/results.json")).unwrap()["hosts"][0],
        *verdict
    );
    let page = site.read("run/report.html");
    assert_eq!(page.matches("; color: #").count(), 48, "one cell of a heat map for each run");
    assert!(!page.contains("http") && !page.contains("src="));
    site.assert_drive_untouched();

    let again = site.noderun("iobench --summary --json").run().succeeds().json();
    for field in ["host", "aio", "ties", "noise", "read_gib_per_s"] {
        assert_eq!(again[48][field], verdict[field], "the logs alone give the same {field}");
    }
}

#[test]
fn speed_counts_every_loop_and_worker_in_gib() {
    let site = Site::new(r#"{"threads": [3], "io_parallel": [2], "block_size": [65536]}"#);
    let outcome = site.sweep("--io-size 2M --loops 4 --no-read --log-dir logs").run().succeeds();
    outcome.stdout_has("Best performance (GB/sec): write = ").stdout_has(r#""thread_count": 2"#);
    assert_eq!(names(&site.path("logs")), ["_aio_bench_write_logs"]);
    let log = site.read("logs/_aio_bench_write_logs/write_block_sequential_t3_p2_d1_bs65536.txt");
    assert_eq!(logged(&log, "Requests"), 3.0 * 4.0 * 32.0);
    for kind in ["Task", "E2E"] {
        let gib = logged(&log, &format!("{kind} Write Speed"))
            * logged(&log, &format!("{kind} Write Latency"));
        assert!((gib * 1024.0 - 24.0).abs() < 1e-6, "{log}");
    }
}

#[test]
fn a_configuration_saved_on_windows_gives_the_same_runs() {
    let text = "\u{feff}{\r\n\t\"Queue_Depth\": [2, 1]\r\n}\r\n";
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), &utf16] {
        let site = Site::new("");
        site.write("space.json", bytes);
        let rows = site.sweep("--io_size 2M --no_write --no_sudo --json").run().succeeds().json();
        assert_eq!([&rows[0]["queue_depth"], &rows[1]["queue_depth"]], [2, 1]);
    }
}

#[test]
fn logs_of_an_earlier_sweep_are_kept_and_pointed_out() {
    let site = Site::new("{}");
    let old = "_aio_bench_logs/_aio_bench_read_logs/read_single_overlap_t1_p1_d7_bs1G.txt";
    site.write(old, "old");
    site.sweep("--io_size 1M").run().succeeds().stderr_has("also holds 1 log of an earlier sweep");
    assert_eq!(site.read(old), "old");
}
