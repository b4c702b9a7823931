//! What each of this host's ranks starts with: its variables, CPUs, input and log.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::PipeReader;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;

use anyhow::{Context, Result};
use noderun_actors::topology::HostPlan;
use noderun_actors::{Member, Role, Roster, System, environment};

use super::setup::{LOGS, Setup};
use crate::children::{Console, Spec};
use crate::ports;

/// What lasts from one attempt to the next.
#[derive(Default)]
pub struct Ranks {
    /// It holds the claim that keeps other jobs off these CPUs.
    plan: Option<Arc<HostPlan>>,
    /// Where this launcher's ranks begin in the plan.
    first_place: usize,
    pub run_dir: Option<PathBuf>,
    /// Rank 0's standard input, if not the launcher's own.
    pub input: Option<PipeReader>,
    /// The ranks of this host.
    pub range: Range<usize>,
    /// The variables that all of them get.
    shared: Vec<(OsString, OsString)>,
}

impl Ranks {
    /// Does before the rendezvous all that could fail.
    pub fn prepare(setup: &Setup) -> Result<Self> {
        let plan = |count| setup.survey.plan(setup.plan_request(count).0).map(Arc::new);
        let plan = setup.position.local_size().map(plan).transpose().map_err(anyhow::Error::msg)?;
        if let Some(logs) = setup.config.run_dir.map(|folder| folder.join(LOGS)) {
            std::fs::create_dir_all(&logs)
                .with_context(|| format!("--run-dir: cannot make {}", logs.display()))?;
        }
        Ok(Self { plan, run_dir: setup.run_dir.map(Path::to_owned), ..Self::default() })
    }

    /// Takes up the place that the rendezvous gave this launcher.
    pub fn assign(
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
        let (request, first_place) = setup.plan_request(ranks.len());
        system
            .topology()
            .adopt(setup.survey.clone(), self.plan.take())
            .map_err(anyhow::Error::msg)?;
        let plan = system.topology().plan(request).map_err(anyhow::Error::msg)?;
        if self.range != *ranks && first_place == 0 {
            if let Some(warning) = &plan.warning {
                console.say(format_args!("noderun: warning: {warning}"));
            }
            if let Some(summary) = plan.summary(ranks.start) {
                console.say(format_args!("noderun: {summary}"));
            }
        }
        (self.plan, self.first_place, self.range) = (Some(plan), first_place, ranks.clone());
        let job = setup.config.built_in();
        if self.run_dir.is_none()
            && (setup.config.profile.is_some() || job.is_some_and(|job| job.has_results))
        {
            let name = job.map_or("run".into(), |job| job.words[0].to_string_lossy());
            self.run_dir = Some(environment::new_run_dir(&name, roster.founded_unix_s, roster.job));
        }

        let (master_addr, master_port) = master(setup, system, roster)?;
        let (_, neighbours) = setup.position.neighbours();
        let (group_rank, groups) = match setup.position.outer {
            Some(_) => host_among_hosts(roster, system),
            None => (*node_rank, roster.seats.len()),
        };
        let run_id = Some(setup.node.job_name.clone()).filter(|name| !name.is_empty());
        let torchruns = [
            ("WORLD_SIZE", roster.world_size.to_string()),
            ("ROLE_WORLD_SIZE", roster.world_size.to_string()),
            ("LOCAL_WORLD_SIZE", (neighbours * ranks.len()).to_string()),
            ("GROUP_RANK", group_rank.to_string()),
            ("GROUP_WORLD_SIZE", groups.to_string()),
            ("MASTER_ADDR", master_addr),
            ("MASTER_PORT", master_port.to_string()),
            ("TORCHELASTIC_MAX_RESTARTS", setup.config.max_restarts.to_string()),
            ("TORCHELASTIC_RUN_ID", run_id.unwrap_or_else(|| format!("{:016x}", roster.job))),
        ];
        let own = environment::for_child(&setup.node, system.address());
        self.shared.clear();
        // Python holds back what it writes to a pipe.
        if setup.position.dmlc.is_some() || std::env::var_os("PYTHONUNBUFFERED").is_none() {
            self.shared.push(("PYTHONUNBUFFERED".into(), "1".into()));
        }
        self.shared.extend(setup.exported.iter().cloned());
        self.shared.extend(torchruns.map(|(name, value)| (name.into(), value.into())));
        self.shared.extend(own.into_iter().map(|(name, value)| (name.into(), value.into())));
        self.shared.extend(
            setup.config.bind.iter().map(|bind| ("NODERUN_BIND".into(), bind.to_string().into())),
        );
        if let Some(folder) = &self.run_dir {
            // A user's program may change its directory.
            let folder = if job.is_some() { folder.clone() } else { std::path::absolute(folder)? };
            self.shared.push(("NODERUN_RUN_DIR".into(), folder.into()));
        }
        Ok(())
    }

    /// How to start `rank`, which has been restarted this often.
    pub fn spec(&self, setup: &Setup, rank: usize, restarts: u32) -> Result<Spec> {
        let (index, (place, neighbours)) = (rank - self.range.start, setup.position.neighbours());
        let local_rank = place * self.range.len() + index;
        let mut command = setup.program.command();
        command.envs(self.shared.iter().cloned());
        let numbers = [("RANK", rank), ("ROLE_RANK", rank), ("LOCAL_RANK", local_rank)];
        command.envs(numbers.map(|(name, number)| (name, number.to_string())));
        command.env("TORCHELASTIC_RESTART_COUNT", restarts.to_string());
        if setup.position.dmlc.is_some() {
            command.env("BYTEPS_LOCAL_RANK", local_rank.to_string());
            command.env("BYTEPS_LOCAL_SIZE", (neighbours * self.range.len()).to_string());
        }
        command.stdin(match &self.input {
            _ if rank != 0 => Stdio::null(),
            Some(input) => input.try_clone()?.into(),
            None => Stdio::inherit(),
        });
        if let Some(plan) = &self.plan {
            plan.apply(self.first_place + index, &mut command);
        }
        let tag = if setup.config.tag_output { format!("[{rank}] ") } else { String::new() };
        Ok(Spec { id: rank, command, tag, log: setup.log(rank) })
    }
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
    let is_guessed = setup.assignment.is_some() && setup.config.rendezvous.is_empty();
    let first_host = || Some(roster.launchers().next()?.contact.ips.first()?.to_string());
    let host = match setup.position.rendezvous.first() {
        None => None,
        Some(_) if roster.members[0].ranks().is_empty() => first_host(),
        Some(_) if is_guessed => system
            .view()
            .rendezvous
            .map(|at| at.ip().to_canonical().to_string())
            .or_else(first_host),
        Some(address) => Some(address.host.clone()),
    };
    let host = setup.config.master_addr.map(String::from).or(host);
    let host = host.unwrap_or_else(|| system.address().ip().to_string());
    // No other job can pick the launcher's own number, which it holds over UDP.
    let own = system.address().port();
    let port = setup.master_port().or_else(|| ports::check_tcp(own).is_ok().then_some(own));
    Ok((host, port.map_or_else(|| ports::free_for_both(&setup.node.settings), Ok)?))
}
