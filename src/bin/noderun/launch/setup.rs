//! One host's part of a job, with every check done that can be before the rendezvous.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use noderun_actors::environment::{Address, Kind, Variables};
use noderun_actors::topology::{Source, Survey};
use noderun_actors::{Config, Seat, Secret, Settings};

use super::layout::Layout;
use super::ports;
use super::program::{GDB_SWITCH, Program};
use super::ssh::Assignment;
use crate::cli::{Cli, Command, Job, Options, Words};

pub struct Setup<'a> {
    pub options: &'a Options,
    /// The built-in job, if it is one.
    pub job: Option<&'a Job>,
    /// The job's or the program's name, for that of a new run folder.
    pub name: String,
    pub program: Program,
    pub layout: Layout,
    pub config: Config,
    pub survey: Survey,
    /// Set if this launcher was started over ssh.
    pub assignment: Option<Assignment>,
    /// The run folder, if the user named one.
    pub run_dir: Option<PathBuf>,
    pub exported: Vec<(OsString, OsString)>,
}

impl<'a> Setup<'a> {
    pub fn new(
        cli: &'a Cli,
        words: &Words,
        variables: &Variables,
        mut settings: Settings,
    ) -> Result<Self> {
        let options = &cli.options;
        let job = if let Some(Command::Job(job)) = &cli.command { Some(job) } else { None };
        let source =
            if let Some(Job::Topology(args)) = job { args.source() } else { Source::default() };
        let survey = Survey::new(&source).map_err(anyhow::Error::msg)?;
        let assignment = options.assignment.as_deref().map(serde_json::from_str).transpose()?;
        let layout = Layout::new(options, assignment, variables, &settings, &survey)?;
        if let Some(dmlc) = &layout.dmlc {
            (settings.servers, settings.scheduler) = (dmlc.servers, dmlc.scheduler.is_some());
        }

        // The starter has already put the variables to export into a remote launcher's own.
        let exported = if assignment.is_some() { Vec::new() } else { exported(options)? };
        let exported_path =
            exported.iter().rfind(|(name, _)| name == "PATH").map(|(_, path)| path.clone());
        let path =
            exported_path.or_else(|| std::env::var_os("PATH")).unwrap_or("/usr/bin:/bin".into());
        let (name, mut program) = match job {
            Some(_) => (words.target[0].display().to_string(), Program::noderun(&words.target)?),
            None => ("run".into(), Program::find(&cli.program, options, &path)?),
        };
        if options.gdb || variables.is_on(GDB_SWITCH) {
            program = program.under_gdb(&path)?;
        }
        let run_dir = options.run_dir.clone().or_else(|| Some(job?.resumed_folder()?.to_owned()));
        crate::profile::check()?;
        job.map_or(Ok(()), |job| {
            job.check(run_dir.as_deref(), layout.node_rank.unwrap_or(0), layout.nnodes)
        })?;

        let Layout { node_rank, nnodes, world_size, slots, .. } = layout;
        let is_private = nnodes == 1 && layout.rendezvous.is_empty();
        let secret =
            if is_private || options.dry_run { Secret::generate() } else { Secret::load()? };
        let config = Config {
            job_name: layout.job_name.clone(),
            rendezvous: layout.rendezvous.iter().map(Address::to_string).collect(),
            master_port: options.master_port,
            settings,
            ..Config::new(Seat::Launcher { node_rank, nnodes, world_size, slots }, secret)
        };
        let setup = Self {
            options,
            job,
            name,
            program,
            layout,
            config,
            survey,
            assignment,
            run_dir,
            exported,
        };
        setup.check_master_port()?;
        Ok(setup)
    }

    /// Takes the starter's choice of rendezvous, unless the user made one.
    pub fn meet_at(&mut self, rendezvous: Vec<Address>) {
        if self.layout.rendezvous.is_empty() && self.layout.nnodes > 1 {
            self.config.rendezvous = rendezvous.iter().map(Address::to_string).collect();
            self.layout.rendezvous = rendezvous;
        }
    }

    /// Whether the whole job is one process.
    pub fn is_one_rank(&self) -> bool {
        self.layout.nnodes == 1 && self.layout.local_size() == Some(1)
    }

    /// Whether all the job's launchers print to one place, where one of them should speak for all.
    pub fn shares_output(&self) -> bool {
        // mpirun and torchrun kill the rest when one exits, perhaps before the speaker has spoken.
        let under_srun = self.layout.outer.as_ref().is_some_and(|outer| outer.kind == Kind::Slurm);
        under_srun || self.assignment.is_some()
    }

    /// `MASTER_PORT`, if it is not the launcher's to pick.
    pub fn master_port(&self) -> Option<u16> {
        self.options.master_port.or(self.layout.rendezvous.first().map(|address| address.port))
    }

    /// A program that finds the port taken says so late, and in its own words.
    fn check_master_port(&self) -> Result<()> {
        // torchrun listens there itself, on its workers' behalf.
        let is_torchruns =
            self.layout.outer.as_ref().is_some_and(|outer| outer.kind == Kind::Torchrun);
        let is_used_here = self.job.is_none() && self.layout.node_rank == Some(0) && !is_torchruns;
        match self.master_port().filter(|_| is_used_here && !self.config.settings.scheduler) {
            Some(port) => ports::check_tcp(port).with_context(|| {
                format!("TCP port {port} is to be MASTER_PORT; choose another, or stop what holds this one")
            }),
            None => Ok(()),
        }
    }
}

/// The variables that `--export` names, with their values.
pub fn exported(options: &Options) -> Result<Vec<(OsString, OsString)>> {
    let read = |word: &OsString| {
        let mut parts = word
            .as_bytes()
            .splitn(2, |&byte| byte == b'=')
            .map(|part| OsString::from_vec(part.into()));
        let name = parts.next().unwrap_or_default();
        ensure!(!name.is_empty(), "--export needs NAME or NAME=VALUE");
        let value = parts.next().or_else(|| std::env::var_os(&name));
        let value =
            value.with_context(|| format!("--export {}: it is not set here", name.display()))?;
        Ok((name, value))
    };
    options.export.iter().map(read).collect()
}
