//! Follows the sweeps of all hosts from rank 0, and logs each run as it arrives.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use noderun::iobench::{Plan, Report, Sweep};
use noderun::{Group, Node};
use noderun_actors::iobench::Dialect;

use super::results::{Entry, HostResults};
use super::{Args, logs};
use crate::output::{self, Progress};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Runs `plan` on every host. All other ranks must be in [`stand_by`].
pub fn lead(
    node: &Node,
    plan: &Plan,
    dialect: Dialect,
    args: &Args,
) -> anyhow::Result<Vec<HostResults>> {
    let hosts = follow_all(node, plan, dialect, args);
    // After an error too, or the others would fail first and hide it.
    let released = node.world().broadcast_value(&mut true, 0);
    let hosts = hosts?;
    released?;
    Ok(hosts)
}

fn follow_all(
    node: &Node,
    plan: &Plan,
    dialect: Dialect,
    args: &Args,
) -> anyhow::Result<Vec<HostResults>> {
    let sweeps = node.sweep_hosts(plan)?;
    let names = folder_names(sweeps.iter().map(|sweep| (sweep.host(), sweep.rank())));
    let alone = sweeps.len() == 1;
    let follow = |(sweep, name): (_, String)| {
        let log_dir = if alone { args.log_dir.clone() } else { args.log_dir.join(&name) };
        Follower { sweep, name, log_dir, dialect, logged: Vec::new() }
    };
    let mut followers: Vec<_> = sweeps.into_iter().zip(names).map(follow).collect();
    for follower in &followers {
        follower.announce(plan);
    }

    let progress = Progress::new("run", plan.total_runs() as u64);
    let mut ended = false;
    while !ended {
        std::thread::sleep(POLL_INTERVAL);
        ended = true;
        for follower in &mut followers {
            ended &= follower.catch_up(args)?;
        }
        let reports = followers.iter().map(|follower| follower.sweep.report());
        if let Some(last) = reports.min_by_key(|report| report.runs_done()) {
            progress.set(last.runs_done() as u64, &latest(last));
        }
        node.world().broadcast_value(&mut false, 0)?;
    }
    Ok(followers.into_iter().map(Follower::into_host).collect())
}

/// Keeps this rank's actor alive until the sweeps end. They may outlast the timeout of any one
/// call, so this makes many.
pub fn stand_by(world: &Group) -> noderun::Result<()> {
    let mut ended = false;
    while !ended {
        world.broadcast_value(&mut ended, 0)?;
    }
    Ok(())
}

struct Follower<'node> {
    sweep: Sweep<'node>,
    name: String,
    log_dir: PathBuf,
    dialect: Dialect,
    /// For each run that has a log, the number of repeats in it.
    logged: Vec<usize>,
}

impl Follower<'_> {
    fn announce(&self, plan: &Plan) {
        let (name, storage) = (&self.name, &self.sweep.report().storage);
        if let Some(reason) = &storage.fallback {
            output::warn(format_args!("{name} uses the engine {}: {reason}", storage.engine));
        }
        if let Some(reason) = &storage.cached {
            output::warn(format_args!("{name} measures a cache, not a drive: {reason}"));
        }
        if storage.underfilled > 0 {
            let (count, all) = (storage.underfilled, plan.settings.len());
            output::warn(format_args!(
                "on {name}, --io-size is too small to fill the queue in {count} of {all} settings"
            ));
        }
        if let count @ 1.. = logs::count_leftovers(&self.log_dir, plan, self.dialect) {
            let (folder, logs) = (self.log_dir.display(), output::counted(count, "log"));
            output::warn(format_args!(
                "{folder} also holds {logs} of an earlier sweep, which a summary would mix in"
            ));
        }
        if !storage.cpus.is_empty() {
            let cpus: noderun_actors::topology::CpuSet = storage.cpus.iter().copied().collect();
            output::note(format_args!("{name} sweeps on {}, nearest the drive", cpus.phrase()));
        }
    }

    /// Logs what is new, even if the sweep has since failed, and says whether it has ended.
    fn catch_up(&mut self, args: &Args) -> anyhow::Result<bool> {
        let ended = self.sweep.poll();
        let Report { storage, runs, .. } = self.sweep.report();
        for (index, run) in runs.iter().enumerate() {
            let logged = self.logged.get(index).copied();
            if logged != Some(run.repeats.len()) {
                logs::write(&self.log_dir, self.dialect, &self.name, run, storage)?;
            }
            if logged.is_none() && args.json {
                output::print_json(&Entry::new(run, storage, self.dialect).row(&self.name))?;
            }
            if logged.is_none() && args.verbose {
                let log = self.dialect.log_name(run.direction, &run.setting);
                output::note(format_args!("{}: {:.2} GiB/s, {log}", self.name, run.gib_per_s()));
            }
        }
        self.logged = runs.iter().map(|run| run.repeats.len()).collect();
        Ok(ended?)
    }

    fn into_host(self) -> HostResults {
        let Report { storage, runs, .. } = self.sweep.report();
        let entries = runs.iter().map(|run| Entry::new(run, storage, self.dialect));
        HostResults::new(self.name, entries.collect())
    }
}

fn latest(report: &Report) -> String {
    match report.runs.last() {
        None => String::new(),
        Some(_) if report.runs_done() > report.runs.len() => {
            "measuring the leaders again".to_owned()
        }
        Some(run) => format!("{:.2} GiB/s {} {}", run.gib_per_s(), run.direction, run.setting),
    }
}

/// Host names made distinct, and safe to use as the names of folders.
fn folder_names<'a>(hosts: impl Iterator<Item = (&'a str, usize)>) -> Vec<String> {
    let mut taken = BTreeSet::new();
    let name = |(host, rank): (&str, usize)| {
        let host = host.replace(|c: char| !c.is_alphanumeric() && !"-._".contains(c), "_");
        let mut name = if host.trim_matches('.').is_empty() { "host".to_owned() } else { host };
        while !taken.insert(name.clone()) {
            name = format!("{name}-rank{rank}");
        }
        name
    };
    hosts.map(name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_host_name_can_clash_or_leave_the_log_folder() {
        let hosts = [("a", 0), ("a", 2), ("a-rank2", 4), ("..", 6), ("../b", 8)];
        assert_eq!(
            folder_names(hosts.into_iter()),
            ["a", "a-rank2", "a-rank2-rank4", "host", ".._b"]
        );
    }
}
