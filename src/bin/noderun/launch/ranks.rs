//! What each of this host's ranks starts with: its variables, CPUs, input and log.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::PipeReader;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result};
use noderun_actors::topology::{HostPlan, PlanRequest};
use noderun_actors::worker::children::{Console, Spec};
use noderun_actors::{Member, Role, Roster, System, environment};

use super::ports;
use super::setup::Setup;
use crate::cli::Job;

/// What lasts from one attempt to the next.
#[derive(Default)]
pub struct Ranks {
    /// It holds the claim that keeps other jobs off these CPUs.
    placement: Option<Placement>,
    pub run_dir: Option<PathBuf>,
    /// Rank 0's standard input, if not the launcher's own.
    pub input: Option<PipeReader>,
    /// The ranks of this host.
    pub range: Range<usize>,
    /// The variables that all of them get.
    shared: Vec<(OsString, OsString)>,
}

/// A plan for the host, of which this launcher's ranks take the part from `first` on.
pub struct Placement {
    pub plan: HostPlan,
    pub first: usize,
}

impl Placement {
    pub fn new(setup: &Setup, count: usize) -> Result<Self> {
        let (survey, bind) = (&setup.survey, setup.options.bind.clone().unwrap_or_default());
        let (plan, first) = match setup.layout.neighbours() {
            // Launchers that share their CPUs each work out the same plan for all of them.
            (place, launchers @ 2..) if !survey.is_bound() => (
                survey.plan(PlanRequest {
                    bind,
                    ranks: launchers.saturating_mul(count),
                    is_shared: true,
                }),
                place * count,
            ),
            _ if setup.options.dry_run => (survey.preview(&bind, count), 0),
            _ => (survey.plan(PlanRequest { bind, ranks: count, is_shared: false }), 0),
        };
        Ok(Self { plan: plan.map_err(anyhow::Error::msg)?, first })
    }
}

impl Ranks {
    /// Does before the rendezvous all that could fail.
    pub fn prepare(setup: &Setup) -> Result<Self> {
        let placement =
            setup.layout.local_size().map(|count| Placement::new(setup, count)).transpose()?;
        if let Some(logs) = setup.options.run_dir.as_deref().map(logs_in) {
            std::fs::create_dir_all(&logs)
                .with_context(|| format!("--run-dir: cannot make {}", logs.display()))?;
        }
        Ok(Self { placement, run_dir: setup.run_dir.clone(), ..Self::default() })
    }

    /// Takes up the place that the rendezvous gave this launcher.
    pub fn seat(
        &mut self,
        setup: &Setup,
        system: &System,
        roster: &Roster,
        console: &Console,
    ) -> Result<()> {
        let Some(Member { role: Role::Launcher { node_rank, ranks }, .. }) =
            roster.member(system.id())
        else {
            anyhow::bail!("this launcher is missing from the job that it joined");
        };
        if self.range != *ranks {
            if setup.layout.local_size() != Some(ranks.len()) || self.placement.is_none() {
                self.placement = None;
                self.placement = Some(Placement::new(setup, ranks.len())?);
            }
            if let Some(Placement { plan, first: 0 }) = &self.placement {
                plan.warning
                    .iter()
                    .for_each(|warning| console.say(format!("noderun: warning: {warning}")));
                plan.summary(ranks.start)
                    .iter()
                    .for_each(|line| console.say(format!("noderun: {line}")));
            }
        }
        self.range = ranks.clone();
        if setup.options.profile || setup.job.is_some_and(Job::has_results) {
            self.run_dir.get_or_insert_with(|| {
                environment::new_run_dir(&setup.name, roster.founded_unix_s, roster.job)
            });
        }

        let (master_addr, master_port) = master(setup, system, roster)?;
        let (_, neighbours) = setup.layout.neighbours();
        let (group_rank, groups) = match setup.layout.outer {
            Some(_) => host_among_hosts(roster, system),
            None => (*node_rank, roster.seats.len()),
        };
        let run_id = Some(setup.config.job_name.clone()).filter(|name| !name.is_empty());
        let torchruns = [
            ("WORLD_SIZE", roster.world_size.to_string()),
            ("ROLE_WORLD_SIZE", roster.world_size.to_string()),
            ("LOCAL_WORLD_SIZE", (neighbours * ranks.len()).to_string()),
            ("GROUP_RANK", group_rank.to_string()),
            ("GROUP_WORLD_SIZE", groups.to_string()),
            ("MASTER_ADDR", master_addr),
            ("MASTER_PORT", master_port.to_string()),
            ("TORCHELASTIC_MAX_RESTARTS", setup.options.max_restarts.to_string()),
            ("TORCHELASTIC_RUN_ID", run_id.unwrap_or_else(|| format!("{:016x}", roster.job))),
        ];
        let own = environment::for_child(&setup.config, system.address());
        self.shared.clear();
        // Python holds back what it writes to a pipe.
        if setup.layout.dmlc.is_some() || std::env::var_os("PYTHONUNBUFFERED").is_none() {
            self.shared.push(("PYTHONUNBUFFERED".into(), "1".into()));
        }
        self.shared.extend(setup.exported.iter().cloned());
        self.shared.extend(torchruns.map(|(name, value)| (name.into(), value.into())));
        self.shared.extend(own.into_iter().map(|(name, value)| (name.into(), value.into())));
        self.shared.extend(
            setup.options.bind.iter().map(|bind| ("NODERUN_BIND".into(), bind.to_string().into())),
        );
        if let Some(folder) = &self.run_dir {
            // A user's program may change its directory.
            let folder =
                if setup.job.is_some() { folder.clone() } else { std::path::absolute(folder)? };
            self.shared.push(("NODERUN_RUN_DIR".into(), folder.into()));
        }
        Ok(())
    }

    /// How to start `rank`, which has been restarted this often.
    pub fn spec(&self, setup: &Setup, rank: usize, restarts: u32) -> Result<Spec> {
        let (index, (place, neighbours)) = (rank - self.range.start, setup.layout.neighbours());
        let local_rank = place * self.range.len() + index;
        let mut command = setup.program.command();
        command.envs(self.shared.iter().cloned());
        let numbers = [("RANK", rank), ("ROLE_RANK", rank), ("LOCAL_RANK", local_rank)];
        command.envs(numbers.map(|(name, number)| (name, number.to_string())));
        command.env("TORCHELASTIC_RESTART_COUNT", restarts.to_string());
        if setup.layout.dmlc.is_some() {
            command.env("BYTEPS_LOCAL_RANK", local_rank.to_string());
            command.env("BYTEPS_LOCAL_SIZE", (neighbours * self.range.len()).to_string());
        }
        command.stdin(match &self.input {
            _ if rank != 0 => Stdio::null(),
            Some(input) => input.try_clone()?.into(),
            None => Stdio::inherit(),
        });
        self.placement
            .iter()
            .for_each(|placed| placed.plan.apply(placed.first + index, &mut command));
        let tag = if setup.options.tag_output { format!("[{rank}] ") } else { String::new() };
        Ok(Spec { id: rank, command, tag, log: log(setup, rank) })
    }
}

/// A rank's log, if the user named a run folder.
pub fn log(setup: &Setup, rank: usize) -> Option<PathBuf> {
    let logs = logs_in(setup.run_dir.as_deref()?);
    logs.is_dir().then(|| logs.join(format!("rank-{rank}.log")))
}

fn logs_in(run_dir: &Path) -> PathBuf {
    run_dir.join("logs")
}

/// This host's place among the job's hosts, and their number, where each may have several launchers.
fn host_among_hosts(roster: &Roster, system: &System) -> (usize, usize) {
    let (mut places, mut own) = (HashMap::new(), 0);
    for launcher in roster.launchers() {
        let next = places.len();
        let place = *places.entry(launcher.contact.host).or_insert(next);
        if launcher.id == system.id() {
            own = place;
        }
    }
    (own, places.len())
}

/// Where a PyTorch program's rank 0 may listen, and the others reach it.
fn master(setup: &Setup, system: &System, roster: &Roster) -> Result<(String, u16)> {
    // A starter lists guesses at host 0's address, and a scheduler need not be on host 0 at all.
    let is_guessed = setup.assignment.is_some() && setup.options.rendezvous.is_empty();
    let first_host = || Some(roster.launchers().next()?.contact.ips.first()?.to_string());
    let host = match setup.layout.rendezvous.first() {
        None => None,
        Some(_) if roster.members[0].ranks().is_empty() => first_host(),
        Some(_) if is_guessed => system
            .view()
            .rendezvous
            .map(|at| at.ip().to_canonical().to_string())
            .or_else(first_host),
        Some(address) => Some(address.host.clone()),
    };
    let host = setup
        .options
        .master_addr
        .clone()
        .or(host)
        .unwrap_or_else(|| system.address().ip().to_string());
    // No other job can pick the launcher's own number, which it holds over UDP.
    let own = system.address().port();
    let port = setup.master_port().or_else(|| ports::check_tcp(own).is_ok().then_some(own));
    Ok((host, port.map_or_else(|| ports::free_for_both(&setup.config.settings), Ok)?))
}
