//! The `iobench` job.

#[derive(Debug, clap::Args)]
pub struct Args {}

/// Refuses bad input on the launcher, before any rank starts.
pub fn check(_: &Args) -> anyhow::Result<()> {
    anyhow::bail!("not built yet")
}

/// Runs as one rank.
pub fn run(_: &Args) -> anyhow::Result<()> {
    anyhow::bail!("not built yet")
}
