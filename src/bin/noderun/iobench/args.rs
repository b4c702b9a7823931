//! The job's options. DeepSpeed's are also taken with `_`, as it spells them.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use noderun::iobench::{Direction, Engine, Plan, Setting, Size};
use noderun_actors::files::{Fallback, decode_text};

const MAX_CONFIG_BYTES: u64 = 1 << 20;
const AFTER_HELP: &str = "\
Launch options apply too: --hosts A,B sweeps each host, and --run-dir says where the report goes.

Example:
  noderun iobench --nvme-dir /mnt/nvme --io-size 1G";

/// The arguments of `noderun iobench`.
#[derive(Debug, clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// A folder on the drive to measure
    #[arg(long, alias = "nvme_dir", value_name = "DIR", conflicts_with_all = ["summary", "metric"])]
    nvme_dir: Option<PathBuf>,
    /// JSON lists of block_size, queue_depth, overlap_events, io_parallel, single_submit and
    /// threads [default: 24 combinations]
    #[arg(long, alias = "sweep_config", value_name = "FILE")]
    sweep_config: Option<PathBuf>,
    /// Bytes that each worker moves in one loop
    #[arg(long, alias = "io_size", value_name = "SIZE", default_value = "400M")]
    io_size: Size,
    /// Transfers in each run
    #[arg(long, value_name = "N", default_value_t = 1)]
    loops: u32,
    /// Where the log of each run goes, or comes from
    #[arg(long, alias = "log_dir", value_name = "DIR", default_value = "_aio_bench_logs")]
    pub log_dir: PathBuf,
    /// Time no reads
    #[arg(long, alias = "no_read")]
    no_read: bool,
    /// Time no writes
    #[arg(long, alias = "no_write")]
    no_write: bool,
    /// Leave the data file in the page cache before each read [DeepSpeed: --no_sudo]
    #[arg(long, aliases = ["no_evict", "no-sudo", "no_sudo"])]
    no_evict: bool,
    /// Go through the page cache instead of using direct I/O
    #[arg(long, alias = "no_direct")]
    no_direct: bool,
    /// io_uring, tokio_uring or pread [default: io_uring, or pread where it is forbidden]
    #[arg(long, value_name = "NAME")]
    engine: Option<Engine>,
    /// Check every byte after each run, outside its timing
    #[arg(long)]
    verify: bool,
    /// How many more times the four best settings are measured
    #[arg(long, value_name = "N", default_value_t = 3)]
    repeats: u32,
    /// Measure nothing: rank the logs in --log-dir, which may be DeepSpeed's
    #[arg(long)]
    summary: bool,
    /// Measure nothing: list one speed of each log in --log-dir, as DeepSpeed does
    #[arg(long, value_name = "NAME")]
    pub metric: Option<Metric>,
    /// Print a JSON line for each run, then one for each host
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub enum Metric {
    #[value(name = "read_speed", alias = "read-speed")]
    ReadSpeed,
    #[value(name = "write_speed", alias = "write-speed")]
    WriteSpeed,
}

impl Metric {
    pub fn direction(self) -> Direction {
        match self {
            Self::ReadSpeed => Direction::Read,
            Self::WriteSpeed => Direction::Write,
        }
    }
}

impl Args {
    /// The sweep to run, or `None` if old logs are to be read instead.
    pub fn plan(&self) -> anyhow::Result<Option<Plan>> {
        if self.summary || self.metric.is_some() {
            return Ok(None);
        }
        let dir = self.nvme_dir.as_ref().context(
            "name a folder on the drive to measure with --nvme-dir, or rank old logs with --summary",
        )?;
        let mut plan = Plan::new(dir);
        if let Some(path) = &self.sweep_config {
            plan.settings = read_settings(path).with_context(|| path.display().to_string())?;
        }
        plan.io_size = self.io_size.bytes();
        plan.loops = self.loops;
        plan.read = !self.no_read;
        plan.write = !self.no_write;
        plan.engine = self.engine;
        plan.direct = !self.no_direct;
        plan.evict = !self.no_evict;
        plan.verify = self.verify;
        plan.repeats = self.repeats;
        Ok(Some(plan))
    }
}

fn read_settings(path: &Path) -> anyhow::Result<Vec<Setting>> {
    // The launcher reads it to check it, and a rank again to run it.
    ensure!(path.metadata()?.is_file(), "not a regular file; save the configuration as one");
    Ok(Setting::combinations(&read_text(path, MAX_CONFIG_BYTES)?)?)
}

/// A text file in UTF-8, or in UTF-16 with a byte order mark, as Windows saves it.
pub fn read_text(path: &Path, max_bytes: u64) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(max_bytes + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= max_bytes, "the file is larger than {} MiB", max_bytes >> 20);
    Ok(decode_text(bytes, Fallback::None))
}
