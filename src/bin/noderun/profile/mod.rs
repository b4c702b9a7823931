//! `noderun profile`, and the launcher's part in `--profile`.
//!
//! Each trace is read twice as a stream: once for its figures, and once to copy its events into the
//! merged trace, since the time that they count from may come last in the file.

mod analysis;
mod courier;
mod inputs;
mod json;
mod report;
mod show;
mod summary;
mod tables;
#[cfg(test)]
mod tests;
mod trace;

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Context, ensure};
use noderun_actors::environment::new_run_dir;
use noderun_actors::profiling::clock;
use noderun_actors::profiling::format::{Kind, Stamp};
use noderun_actors::units::show_size;
use noderun_transport::random_u64;

use self::analysis::Analysis;
pub use self::courier::Courier;
use self::inputs::Inputs;
use self::trace::merge::{self, Part, TrackGroup};
use crate::output::{self, RunFolder, printable};

const TRACE_FILE: &str = "trace.json";
const REPORT_FILE: &str = "report.html";
const SUMMARY_FILE: &str = "summary.json";
const FUSED_FILE: &str = "fused.json";
/// The terminal shows this many warnings, and the report all.
const MAX_WARNINGS: usize = 20;
const MAX_THREADS: usize = 8;
const AFTER_HELP: &str = "\
To record a job and get the same report, launch it with --profile.

Example:
  noderun profile traces/ --out merged";

/// The arguments of `noderun profile`.
#[derive(clap::Args, Debug)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// Chrome-format traces (plain or gzipped), node records, or folders of them
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    /// Where trace.json and report.html go [default: a new folder under noderun-runs/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Print one JSON row per rank, and a last one that names the straggler
    #[arg(long)]
    json: bool,
}

/// The paths hold nothing to work on.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadInput(String);

/// Checks the variables that ranks will read, before any has started.
pub fn check() -> anyhow::Result<()> {
    noderun_actors::profiling::Settings::from_env().map(drop).map_err(anyhow::Error::msg)
}

/// Runs `noderun profile`.
pub fn run(args: &Args) -> anyhow::Result<()> {
    let inputs = Inputs::read(&args.paths)?;
    if inputs.is_empty() {
        warn(&inputs.warnings);
        let paths: Vec<_> = args.paths.iter().map(|path| path.display().to_string()).collect();
        let advice = "give Chrome-format traces, or the profile folder of a run with --profile";
        return Err(
            BadInput(format!("no trace or node record in {}; {advice}", paths.join(", "))).into()
        );
    }
    let now_s = (clock::wall_ns() / 1_000_000_000) as u64;
    let folder = args.out.clone().unwrap_or_else(|| new_run_dir("profile", now_s, random_u64()));
    check_overwrites(&inputs, &folder)?;
    let folder = RunFolder::create(folder).map_err(|error| BadInput(format!("{error:#}")))?;

    let analysis = Analysis::of(inputs);
    warn(&analysis.warnings);
    let written = write(&analysis, &folder);
    if args.json {
        let mut rows = analysis.ranks.iter().map(json::rank).chain([json::job(&analysis)]);
        rows.try_for_each(|row| output::print_json(&row))?;
    } else {
        output::print(summary::text(&analysis))?;
    }
    output::note(written?);
    Ok(())
}

/// Refuses a folder in which an output would replace one of the traces.
fn check_overwrites(inputs: &Inputs, folder: &Path) -> Result<(), BadInput> {
    for name in [TRACE_FILE, SUMMARY_FILE, FUSED_FILE] {
        let Ok(output) = folder.join(name).canonicalize() else { continue };
        if inputs.traces.iter().any(|trace| trace.path.canonicalize().is_ok_and(|p| p == output)) {
            let output = output.display();
            return Err(BadInput(format!("{output} would be overwritten; choose another --out")));
        }
    }
    Ok(())
}

fn warn(warnings: &[String]) {
    warnings.iter().take(MAX_WARNINGS).for_each(|warning| output::warn(printable(warning)));
    if warnings.len() > MAX_WARNINGS {
        output::warn(format_args!("and {} more", warnings.len() - MAX_WARNINGS));
    }
}

/// Writes the outputs, the small ones first in case the disk fills. Returns where to look.
fn write(analysis: &Analysis, folder: &RunFolder) -> anyhow::Result<String> {
    let ranks: Vec<_> = analysis.ranks.iter().map(json::rank).collect();
    let stamp = Stamp::new(Kind::Summary);
    let figures =
        serde_json::json!({ "noderun": stamp, "job": json::job(analysis), "ranks": ranks });
    folder.write_json(SUMMARY_FILE, &figures)?;
    if let Some(records) = &analysis.records {
        records.save_fused(folder.path().join(FUSED_FILE))?;
    }
    let report = folder.write(REPORT_FILE, report::render(analysis)?)?;
    if analysis.ranks.is_empty() {
        return Ok(format!("Report: {}", report.display()));
    }
    let trace = folder.path().join(TRACE_FILE);
    write_trace(analysis, &trace).with_context(|| {
        format!("wrote {}, but cannot write {}", report.display(), trace.display())
    })?;
    Ok(format!(
        "Report: {}\nTrace:  {} (open it at ui.perfetto.dev)",
        report.display(),
        trace.display()
    ))
}

fn write_trace(analysis: &Analysis, path: &Path) -> anyhow::Result<()> {
    let files = analysis.ranks.iter().flat_map(|rank| &rank.source.files);
    // Dropping the indentation saves at most about half; a write that runs out is caught too.
    let needed = files.map(|file| file.bytes).sum::<u64>() / 2;
    let disk = nix::sys::statvfs::statvfs(path.parent().unwrap_or(path))?;
    let free = disk.blocks_available().saturating_mul(disk.fragment_size());
    ensure!(
        needed <= free || disk.blocks() == 0,
        "it needs over {} and the disk has {} free; run `noderun profile` with --out on another",
        show_size(needed),
        show_size(free)
    );
    let (base_ns, _) = analysis.extent();
    let groups = analysis.ranks.iter().map(|rank| TrackGroup {
        title: rank.source.title(),
        parts: (rank.source.files.iter())
            .map(|file| Part {
                path: &file.path,
                tracks: &file.tracks,
                place: Box::new(move |ns| file.placement.at(ns) - base_ns),
            })
            .collect(),
    });
    Ok(merge::write(path, &groups.collect::<Vec<_>>(), base_ns, &json::trace_notes(analysis))?)
}

/// Does `work` for each item on a few threads, and returns the results in order.
fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let threads = std::thread::available_parallelism().map_or(1, NonZero::get).min(MAX_THREADS);
    let (next, results) = (AtomicUsize::new(0), parking_lot::Mutex::new(Vec::new()));
    let take_turns = || {
        let mut index = next.fetch_add(1, Relaxed);
        while let Some(item) = items.get(index) {
            let result = work(item);
            results.lock().push((index, result));
            index = next.fetch_add(1, Relaxed);
        }
    };
    std::thread::scope(|scope| {
        (0..threads.min(items.len())).for_each(|_| drop(scope.spawn(take_turns)))
    });
    let mut results = results.into_inner();
    results.sort_unstable_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
