//! What to launch, and how.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use noderun_actors::Settings;
use noderun_actors::environment::Address;
use noderun_actors::topology::{Bind, Source};

/// A job as the user asked for it. The launcher checks the fields against each other and against
/// the environment. A field without a comment is the launch option of the same name.
#[allow(missing_docs)]
pub struct LaunchConfig<'a> {
    pub workload: Workload<'a>,
    /// The arguments that make this program launch the same job on another host.
    pub command_line: Vec<OsString>,
    /// What every member of the job needs.
    pub settings: Settings,
    pub world_size: Option<usize>,
    pub nproc_per_node: Option<PerNode>,
    pub bind: Option<Bind>,
    pub export: &'a [OsString],
    pub hosts: Option<&'a str>,
    pub hostfile: Option<&'a Path>,
    pub remote_shell: Option<&'a str>,
    pub remote_noderun: Option<&'a str>,
    /// This launcher's part in a job that was started over ssh, as its starter wrote it.
    pub assignment: Option<&'a str>,
    pub nnodes: Option<usize>,
    pub node_rank: Option<usize>,
    /// The rendezvous numbers the hosts that have no node rank, as torchrun's c10d does.
    pub numbers_hosts: bool,
    pub rendezvous: &'a [Address],
    pub master_addr: Option<&'a str>,
    pub master_port: Option<u16>,
    pub standalone: bool,
    pub job_id: Option<&'a str>,
    pub max_restarts: u32,
    pub grace_period: Duration,
    pub gdb: bool,
    pub run_dir: Option<&'a Path>,
    pub tag_output: bool,
    /// With `--profile`: what reports on the folder in which the job's traces were gathered.
    pub profile: Option<fn(&Path) -> Result<()>>,
}

/// What each rank runs.
pub enum Workload<'a> {
    /// The user's program.
    Program {
        /// Its name and its arguments.
        words: &'a [OsString],
        /// The name is that of a Python module.
        is_module: bool,
        /// A `.py` file runs by itself, and not through Python.
        no_python: bool,
    },
    /// This same program.
    BuiltIn(BuiltInJob<'a>),
}

/// A job whose ranks are this same program, and end with a [`RankError`](crate::RankError).
pub struct BuiltInJob<'a> {
    /// Its name and its own options.
    pub words: &'a [OsString],
    /// The machine to plan for.
    pub source: Source,
    /// Whether it writes to a run folder.
    pub has_results: bool,
    /// The run folder that it was told to continue in.
    pub resumed_folder: Option<&'a Path>,
    /// Refuses bad input, given the run folder, this host's node rank and the number of hosts.
    #[allow(clippy::type_complexity)]
    pub check: Box<dyn Fn(Option<&Path>, usize, usize) -> Result<()> + 'a>,
}

/// How many ranks run on a host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PerNode {
    /// This many.
    Count(usize),
    /// One per GPU.
    Gpu,
    /// One per CPU.
    Cpu,
    /// One per GPU if there are any, else one per CPU.
    Auto,
}

impl LaunchConfig<'_> {
    pub(crate) fn built_in(&self) -> Option<&BuiltInJob<'_>> {
        if let Workload::BuiltIn(job) = &self.workload { Some(job) } else { None }
    }

    /// Whether any option says where the launchers meet.
    pub(crate) fn has_rendezvous(&self) -> bool {
        !self.rendezvous.is_empty() || self.master_addr.is_some() || self.master_port.is_some()
    }

    pub(crate) fn is_elastic(&self) -> bool {
        self.settings.min_world_size.is_some()
    }

    /// The variables that `--export` names, with their values.
    pub(crate) fn exported(&self) -> Result<Vec<(OsString, OsString)>> {
        let read = |word: &OsString| {
            let parts = word.as_bytes().splitn(2, |&byte| byte == b'=');
            let mut parts = parts.map(|part| OsString::from_vec(part.into()));
            let name = parts.next().unwrap_or_default();
            ensure!(!name.is_empty(), "--export needs NAME or NAME=VALUE");
            let value = parts.next().or_else(|| std::env::var_os(&name));
            let unset = || format!("--export {}: it is not set here", name.display());
            let value = value.with_context(unset)?;
            Ok((name, value))
        };
        self.export.iter().map(read).collect()
    }
}
