//! The `topology` job.

use std::path::PathBuf;

use noderun_actors::topology::{Source, Survey};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Read a copy of another machine's /sys and /proc in this folder
    #[arg(long, value_name = "DIR")]
    sysroot: Option<PathBuf>,
    /// Read the devices from a saved `nvidia-smi topo -m` or `xpu-smi topology -m`
    #[arg(long, value_name = "FILE")]
    smi: Option<PathBuf>,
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
pub fn run(_: &Args) -> anyhow::Result<()> {
    anyhow::bail!("not built yet")
}
