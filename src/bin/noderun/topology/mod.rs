//! The `topology` job: draws every host, with the places of its ranks.

mod host;
mod report;
mod tree;

use std::path::PathBuf;

use noderun::Node;
use noderun_actors::topology::{Source, Survey};

use crate::output;
use report::RankLocation;

#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  noderun --nproc-per-node gpu topology")]
pub struct Args {
    /// Read a copy of another machine's /sys and /proc in this folder
    #[arg(long, value_name = "DIR")]
    sysroot: Option<PathBuf>,
    /// Read the devices from a saved `nvidia-smi topo -m` or `xpu-smi topology -m`
    #[arg(long, value_name = "FILE")]
    smi: Option<PathBuf>,
    /// Print one row of JSON per host
    #[arg(long)]
    json: bool,
}

impl Args {
    /// The machine to describe, and to plan for.
    pub fn source(&self) -> Source {
        Source { sysroot: self.sysroot.clone(), smi: self.smi.clone() }
    }
}

/// Refuses bad input on the launcher, before any rank starts.
pub fn check(args: &Args) -> anyhow::Result<()> {
    Survey::new(&args.source()).map(drop).map_err(anyhow::Error::msg)
}

/// Runs as one rank.
pub fn run(args: &Args) -> anyhow::Result<()> {
    let node = Node::from_env()?;
    let reports = node.world().gather_value(&RankLocation::new(&node, args.source())?, 0)?;
    node.finish()?;
    for (position, host) in report::into_hosts(reports.unwrap_or_default())?.iter().enumerate() {
        if args.json {
            output::print(output::json_row(&host.row())?)?;
        } else {
            let gap = if position == 0 { "" } else { "\n" };
            output::print(format_args!("{gap}{}", tree::of(host)))?;
        }
    }
    Ok(())
}
