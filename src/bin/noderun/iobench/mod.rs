//! The `iobench` job: a storage sweep on every host, or a summary of the logs of an earlier one.

mod args;
mod live;
mod logs;
mod report;
mod results;
mod tables;
mod terminal;

use std::path::Path;

use anyhow::{Context, ensure};
use nix::unistd::{AccessFlags, access};
use noderun::Node;
use noderun::iobench::Plan;
use noderun_actors::iobench::Dialect;
use noderun_actors::units::show_size;

pub use args::Args;

use crate::output::{self, RunFolder};
use logs::Archive;
use results::HostResults;

/// Refuses bad input on the launcher, before any rank starts.
pub fn check(args: &Args) -> anyhow::Result<()> {
    let Some((plan, _)) = args.plan()? else {
        return read_archive(args).map(drop);
    };
    noderun_actors::iobench::inspect(&plan)?;
    check_writable(&args.log_dir)
}

/// Runs as one rank.
pub fn run(args: &Args) -> anyhow::Result<()> {
    let plan = args.plan()?;
    let node = Node::from_env()?;
    match (plan, node.world().rank()) {
        (Some((plan, dialect)), 0) => sweep(&node, &plan, dialect, args)?,
        (Some(_), _) => live::stand_by(&node.world())?,
        (None, 0) => summarise(args)?,
        (None, _) => {}
    }
    Ok(node.finish()?)
}

fn sweep(node: &Node, plan: &Plan, dialect: Dialect, args: &Args) -> anyhow::Result<()> {
    if args.gpu {
        output::warn("--gpu changes nothing: the speeds leave out the copy to or from a GPU");
    }
    let hosts = live::lead(node, plan, dialect, args)?;
    let loops = if plan.loops > 1 { format!(", {} times", plan.loops) } else { String::new() };
    let mut dirs = Vec::new();
    for dir in [&plan.dir].into_iter().chain(&plan.more_dirs) {
        dirs.push(std::path::absolute(dir)?.display().to_string());
    }
    let (dirs, size) = (dirs.join(", "), show_size(plan.io_size));
    present(hosts, &format!("{dirs}: each worker moves {size} in a run{loops}"), args)?;
    if dialect == Dialect::AioBench && args.dialect.is_none() {
        output::note(
            "For logs that today's DeepSpeed can read, sweep with --dialect ds_nvme_tune.",
        );
    }
    Ok(())
}

fn summarise(args: &Args) -> anyhow::Result<()> {
    let archive = read_archive(args)?;
    archive.warn();
    if args.json {
        for host in &archive.hosts {
            host.entries.iter().try_for_each(|entry| output::print_json(&entry.row(&host.name)))?;
        }
    }
    match args.metric {
        Some(_) if args.json => Ok(()),
        Some(_) => terminal::print_metric(&archive.hosts),
        None => {
            let subject = format!("From the logs in {}", args.log_dir.display());
            present(archive.hosts, &subject, args)
        }
    }
}

fn read_archive(args: &Args) -> anyhow::Result<Archive> {
    let mut archive = Archive::read(&args.log_dir)?;
    if let Some(direction) = args.metric.map(args::Metric::direction) {
        archive.hosts.retain_mut(|host| {
            host.entries.retain(|entry| entry.direction == direction);
            !host.entries.is_empty()
        });
        let folder = args.log_dir.display();
        let is_empty = archive.hosts.is_empty();
        ensure!(!is_empty, "{folder} holds no {direction} log; try the other --metric");
    }
    Ok(archive)
}

fn present(mut hosts: Vec<HostResults>, subject: &str, args: &Args) -> anyhow::Result<()> {
    results::flag_slow_hosts(&mut hosts);
    // Neither a full disk nor a closed pipe may cost the other's copy of the results.
    let page = RunFolder::from_env().and_then(|folder| report::write(&folder, subject, &hosts));
    if args.json {
        hosts.iter().try_for_each(|host| output::print_json(&host.verdict()))?;
    } else {
        terminal::print_results(&hosts)?;
    }
    output::note(format_args!("Logs: {}\nReport: {}", args.log_dir.display(), page?.display()));
    Ok(())
}

/// Whether `folder` could be made and written to, without making it.
fn check_writable(folder: &Path) -> anyhow::Result<()> {
    let existing = folder.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    // The dot makes a plain file fail as what it is.
    access(&existing.join("."), AccessFlags::W_OK | AccessFlags::X_OK).with_context(|| {
        format!("cannot write logs in {}; choose another --log-dir", folder.display())
    })
}
