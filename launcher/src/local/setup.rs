//! One host's part of a job, with every check done that can be before the rendezvous.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use noderun_actors::environment::{Address, Kind, Variables};
use noderun_actors::topology::{PlanRequest, Source, Survey};
use noderun_actors::{Config, Seat, Secret, profiling};

use super::position::HostPosition;
use crate::program::Program;
use crate::ssh::protocol::Assignment;
use crate::{LaunchConfig, Workload, ports};

/// The ranks' logs, within the run folder.
pub const LOGS: &str = "logs";

pub struct Setup<'a> {
    pub config: &'a LaunchConfig<'a>,
    pub program: Program,
    pub position: HostPosition,
    /// How the launcher's node joins the present attempt.
    pub node: Config,
    pub survey: Survey,
    /// Set if this launcher was started over ssh.
    pub assignment: Option<Assignment>,
    /// The run folder, if the user named one.
    pub run_dir: Option<&'a Path>,
    pub exported: Vec<(OsString, OsString)>,
}

impl<'a> Setup<'a> {
    /// Checks `config` on this host. `shared_secret` is called only if others must find the job.
    pub fn new(
        config: &'a LaunchConfig<'a>,
        shared_secret: fn() -> Result<Secret>,
    ) -> Result<Self> {
        let job = config.built_in();
        let source = job.map_or_else(Source::default, |job| job.source.clone());
        let survey = Survey::new(&source).map_err(anyhow::Error::msg)?;
        let assignment = config.assignment.map(serde_json::from_str).transpose()?;
        let position = HostPosition::new(config, assignment, &Variables::current(), &survey)?;
        let HostPosition { node_rank, nnodes, world_size, slots, .. } = position;
        let mut settings = config.settings.clone();
        if let Some(dmlc) = &position.dmlc {
            (settings.servers, settings.scheduler) = (dmlc.servers, dmlc.scheduler.is_some());
        }

        // The starter has already put the variables to export into a remote launcher's own.
        let exported = if assignment.is_some() { Vec::new() } else { config.exported()? };
        let exported_path =
            exported.iter().rfind(|(name, _)| name == "PATH").map(|(_, path)| path.clone());
        let path =
            exported_path.or_else(|| std::env::var_os("PATH")).unwrap_or("/usr/bin:/bin".into());
        let mut program = match &config.workload {
            Workload::BuiltIn(job) => Program::noderun(job.words)?,
            &Workload::Program { words, is_module, no_python } => {
                Program::find(words, is_module, no_python, &path)?
            }
        };
        if config.gdb {
            program = program.under_gdb(&path)?;
        }
        let run_dir = config.run_dir.or_else(|| job?.resumed_folder);
        // Every rank will read these variables.
        profiling::Settings::from_env().map_err(anyhow::Error::msg)?;
        if let Some(job) = job {
            (job.check)(run_dir, node_rank.unwrap_or(0), nnodes)?;
        }

        let secret = if position.is_private() { Secret::generate() } else { shared_secret()? };
        let node = Config {
            job_name: position.job_name.clone(),
            rendezvous: position.rendezvous.iter().map(Address::to_string).collect(),
            master_port: config.master_port,
            settings,
            ..Config::new(Seat::Launcher { node_rank, nnodes, world_size, slots }, secret)
        };
        let setup = Self { config, program, position, node, survey, assignment, run_dir, exported };
        setup.check_master_port()?;
        Ok(setup)
    }

    /// The plan to ask for with `count` ranks here, and the first of its places that they take.
    pub fn plan_request(&self, count: usize) -> (PlanRequest, usize) {
        // Launchers that share their CPUs each work out the same plan for all of them.
        let (place, launchers) = match self.position.neighbours() {
            (place, launchers @ 2..) if !self.survey.is_bound() => (place, launchers),
            _ => (0, 1),
        };
        let (bind, ranks) =
            (self.config.bind.clone().unwrap_or_default(), launchers.saturating_mul(count));
        (PlanRequest { bind, ranks, is_shared: launchers > 1 }, place * count)
    }

    /// A rank's log, if the user named a run folder.
    pub fn log(&self, rank: usize) -> Option<PathBuf> {
        let logs = self.run_dir?.join(LOGS);
        logs.is_dir().then(|| logs.join(format!("rank-{rank}.log")))
    }

    /// Takes the starter's choice of rendezvous, unless the user made one.
    pub fn meet_at(&mut self, rendezvous: Vec<Address>) {
        if self.position.rendezvous.is_empty() && self.position.nnodes > 1 {
            self.node.rendezvous = rendezvous.iter().map(Address::to_string).collect();
            self.position.rendezvous = rendezvous;
        }
    }

    /// Whether the whole job is one process.
    pub fn is_one_rank(&self) -> bool {
        self.position.nnodes == 1 && self.position.local_size() == Some(1)
    }

    /// Whether all the job's launchers print to one place, where one of them should speak for all.
    pub fn shares_output(&self) -> bool {
        // mpirun and torchrun kill the rest when one exits, perhaps before the speaker has spoken.
        self.position.is_under(Kind::Slurm) || self.assignment.is_some()
    }

    /// `MASTER_PORT`, if it is not the launcher's to pick.
    pub fn master_port(&self) -> Option<u16> {
        self.config.master_port.or(self.position.rendezvous.first().map(|address| address.port))
    }

    /// A program that finds the port taken says so late, and in its own words.
    fn check_master_port(&self) -> Result<()> {
        // torchrun listens there itself, on its workers' behalf.
        let is_torchruns = self.position.is_under(Kind::Torchrun);
        let is_used_here =
            self.config.built_in().is_none() && self.position.node_rank == Some(0) && !is_torchruns;
        match self.master_port().filter(|_| is_used_here && !self.node.settings.scheduler) {
            Some(port) => ports::check_tcp(port).with_context(|| {
                format!("TCP port {port} is to be MASTER_PORT; choose another, or stop what holds this one")
            }),
            None => Ok(()),
        }
    }
}
