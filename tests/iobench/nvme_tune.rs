//! The keys, flags, folders and log names of DeepSpeed's `ds_nvme_tune`.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use serde_json::{Value, json};

use crate::summary::write_logs;
use crate::support::{Cmd, peer};
use crate::{Site, await_io, logged, names};

const READ_LOGS: &str = "_aio_bench_logs/_aio_bench_read_logs";

fn logs(rows: &[Value]) -> Vec<&str> {
    rows.iter().filter_map(|row| row["log"].as_str()).collect()
}

#[test]
fn its_key_brings_its_log_names() {
    let site = Site::new(
        r#"{"block_size": ["128K"], "queue_depth": [4], "sequential_requests": [true, false], "io_parallel": [1]}"#,
    );
    let outcome =
        site.sweep("--io_size 1M --no_write --flush_page_cache --verbose --gpu --json").run();
    let outcome = outcome.succeeds().stderr_has("--gpu changes nothing").stderr_has("GiB/s, read_");
    let rows = outcome.json();
    let [sequential, overlap] =
        ["sequential", "overlap"].map(|mode| format!("read_block_{mode}_ftd1_d4_bs128K_p1.txt"));
    assert_eq!(logs(&rows), [&sequential, &overlap]);
    assert_eq!([&rows[0]["overlap_events"], &rows[1]["overlap_events"]], [false, true]);
    assert_eq!(names(&site.path(READ_LOGS)), [overlap, sequential]);
    site.sweep("--gpu --gds").run().exits(2).stderr_has("leave out --gds");
}

#[test]
fn its_dialect_overlaps_by_default_and_spells_no_size_with_g() {
    let site = Site::new(r#"{"block_size": ["1G"]}"#);
    let sweep = site.sweep("--io_size 1M --no_write --json --dialect ds_nvme_tune");
    assert_eq!(logs(&sweep.run().succeeds().json()), ["read_block_overlap_ftd1_d1_bs1024M_p1.txt"]);
}

#[test]
fn several_folders_are_swept_together_with_a_worker_each() {
    let site = Site::new(r#"{"block_size": ["4K"]}"#);
    fs::create_dir(site.path("other")).unwrap();
    let sweep = |args: &str| {
        site.noderun(&format!("iobench --sweep_config space.json --nvme_dir drive {args}"))
    };
    sweep("typo").run().exits(2).stderr_has("cannot sweep typo");
    sweep("other --io_size 1M --verify").run().succeeds();
    let log = site.read(&format!("{READ_LOGS}/read_block_overlap_ftd2_d1_bs4K_p1.txt"));
    assert_eq!(logged(&log, "Bytes"), f64::from(2 << 20));

    for direction in ["--no_read", "--no_write"] {
        let running = sweep(&format!("other --io_size 16M --loops 1000 {direction}")).spawn();
        let rank = await_io(&running);
        running.until("a data file in each folder", || {
            let descriptors = fs::read_dir(format!("/proc/{rank}/fd")).ok()?.flatten();
            let files = descriptors.filter_map(|descriptor| fs::read_link(descriptor.path()).ok());
            let folders: BTreeSet<_> =
                files.filter_map(|file| Some(file.parent()?.file_name()?.to_owned())).collect();
            ["drive", "other"].iter().all(|name| folders.iter().any(|f| f == name)).then_some(())
        });
    }
    site.assert_drive_untouched();
}

#[test]
fn its_logs_are_ranked_and_listed_in_its_order() {
    let site = Site::new("");
    write_logs(&site, "logs", "block_overlap_ftd2_d32_bs1M_p1", 1.5, 1.5);
    write_logs(&site, "logs", "block_overlap_ftd2_d4_bs128K_p8", 2.5, 1.0);
    let rows = site.noderun("iobench --summary --log_dir logs --json").run().succeeds().json();
    assert_eq!(rows[4]["aio"]["intra_op_parallelism"], 8);
    assert_eq!(logs(&rows)[0], "read_block_overlap_ftd2_d32_bs1M_p1.txt");
    assert_eq!(
        site.noderun("iobench --metric read_speed --log_dir logs").run().succeeds().stdout,
        "('read', 'block', 'overlap', 'ftd2', 4, 131072, 8) = 2.5\n\
         ('read', 'block', 'overlap', 'ftd2', 32, 1048576, 1) = 1.5\n"
    );
}

#[test]
fn repeats_that_overturn_its_choice_are_pointed_out() {
    let site = Site::new("");
    for (depth, first, repeat) in [(1, 3, 1), (2, 2, 2)] {
        site.write(
            &format!("{READ_LOGS}/read_block_overlap_ftd1_d{depth}_bs1M_p1.txt"),
            format!("E2E Read Speed = {first} GB/sec\nRepeat Speed = {repeat} GiB/s\n"),
        );
    }
    let outcome = site.noderun("iobench --summary").run().succeeds();
    outcome.stdout_has(r#""queue_depth": 2"#).stdout_has("would choose block_overlap_t1_p1_d1_");
}

/// Runs Python with DeepSpeed's `nvme` folder as a package of that name, without its `__init__`
/// and the rest of DeepSpeed, which would need PyTorch and a compiler.
fn deepspeed(site: &Site, code: &str) -> String {
    const PRELUDE: &str = "import sys, types, unittest.mock
sys.modules['nvme'] = types.ModuleType('nvme')
sys.modules['nvme'].__path__ = [sys.argv[1]]
sys.modules['deepspeed.ops.op_builder'] = unittest.mock.Mock()\n";
    let python = Cmd::new("python3").args(["-B", "-c", &format!("{PRELUDE}{code}")]);
    let python = python.arg(peer("deepspeed/deepspeed/nvme")).dir(site.path(""));
    python.deadline(Duration::from_secs(60)).run().succeeds().stdout
}

#[track_caller]
fn assert_same_choice(site: &Site) {
    let choice = |text: &str| {
        let (speeds, block) =
            text[text.find("Best performance").unwrap()..].split_once('\n').unwrap();
        (speeds.to_owned(), block.parse::<Value>().unwrap()["aio"].take())
    };
    let script = "from nvme.perf_generate_param import *; generate_main('_aio_bench_logs')";
    let (their_speeds, theirs) = choice(&deepspeed(site, script));
    let (speeds, ours) = choice(&site.noderun("iobench --summary").run().succeeds().stdout);
    assert_eq!(speeds, their_speeds);
    let in_its_terms = json!({
        "single_submit": ours["single_submit"].to_string(),
        "overlap_events": ours["overlap_events"].to_string(),
        "num_threads": ours["intra_op_parallelism"],
        "queue_depth": ours["queue_depth"],
        "block_size": ours["block_size"],
    });
    assert_eq!(in_its_terms, theirs);
}

#[test]
#[ignore = "needs DeepSpeed's source under PEERS"]
fn deepspeed_gives_the_same_names_and_chooses_the_same_setting() {
    let site = Site::new("");
    let sweep = "iobench --nvme_dir drive drive --io_size 1M --json";
    let rows = site.noderun(sweep).run().succeeds().json();
    let their_names = deepspeed(
        &site,
        "from nvme.perf_run_sweep import *
lines = get_sweep_cmd_lines(DEFAULT_SWEEP_CONFIG | get_ftd_map(['drive', 'drive']))
print(*(get_log_file(op, line) for op in ['read', 'write'] for line in lines))",
    );
    assert_eq!(logs(&rows), their_names.split_whitespace().collect::<Vec<_>>());
    assert_same_choice(&site);

    let mut random = ChaCha8Rng::seed_from_u64(3);
    let mut speed = || 1.0 + f64::from(random.next_u32()) / 1e9;
    for _ in 0..10 {
        for name in logs(&rows) {
            if let Some(setting) = name.strip_prefix("read_").and_then(|n| n.strip_suffix(".txt")) {
                write_logs(&site, "_aio_bench_logs", setting, speed(), speed());
            }
        }
        assert_same_choice(&site);
    }
    let script = "from nvme.parse_nvme_stats import *
keys, speeds = get_sorted_results('_aio_bench_logs/_aio_bench_read_logs', READ_SPEED)
for key in keys: print(key, '=', speeds[key])";
    let listed = site.noderun("iobench --metric read_speed").run().succeeds();
    assert_eq!(listed.stdout, deepspeed(&site, script));
}
