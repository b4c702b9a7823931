//! The `serve` command: a member of a job that holds no rank and runs no user code.

mod watch;

use std::fmt;

use anyhow::{Result, anyhow, bail};
use noderun_actors::environment::{self, Address, Dmlc, DmlcRole, Variables};
use noderun_actors::{Config, Seat, Secret, Settings};

use self::watch::Watch;
use crate::cli::{Options, SettingOptions};
use crate::launch::{BadUsage, failing_status, headline};
use crate::output;

const EXAMPLES: &str = "Examples:
  noderun serve scheduler --rendezvous hub.example.org:29400    for launchers with --scheduler
  noderun serve server --rendezvous node0:29400                 for launchers with --servers N
  noderun serve both --rendezvous hub.example.org:29400         for launchers with both options";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES, mut_args = hide_what_launchers_decide)]
pub struct Args {
    /// What this process is to the job [default: as the DMLC_* variables say]
    #[arg(requires = "rendezvous")]
    role: Option<Role>,
    /// Where the job meets, as given to its launchers. A scheduler listens on this UDP port
    #[arg(long, value_name = "HOST:PORT", env = "NODERUN_RENDEZVOUS", hide_env = true)]
    #[arg(value_delimiter = ',', value_parser = Address::parse)]
    rendezvous: Vec<Address>,
    /// The job's name, if its launchers have one
    #[arg(long, value_name = "NAME", env = environment::JOB_ID, hide_env = true)]
    job_id: Option<String>,
    /// Stay for this many fresh starts, as the launchers do
    #[arg(long, value_name = "N", default_value_t = 0)]
    max_restarts: u32,
    #[command(flatten)]
    settings: SettingOptions,
}

/// These are accepted all the same, so that one list of options serves every member.
fn hide_what_launchers_decide(option: clap::Arg) -> clap::Arg {
    let is_theirs = ["servers", "scheduler", "min_world_size"].contains(&option.get_id().as_str());
    option.hide(is_theirs)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Role {
    /// Its meeting point and coordinator, and the relay between hosts that cannot dial each other
    Scheduler,
    /// One of the servers that do its sums
    Server,
    /// Its scheduler and one of its servers
    Both,
}

impl fmt::Display for Role {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Scheduler => "scheduler",
            Self::Server => "server",
            Self::Both => "scheduler and server",
        })
    }
}

/// Serves one job to its end, and gives that job's exit status.
pub fn run(args: &Args) -> Result<u8> {
    let variables = Variables::current();
    let settings = args.settings.read(&variables).map_err(BadUsage)?;
    let (role, rendezvous) = match args.role {
        Some(role) => (role, args.rendezvous.clone()),
        None => match Dmlc::detect(&variables).map_err(|cause| BadUsage(cause.into()))? {
            Some(dmlc @ Dmlc { role: DmlcRole::Scheduler | DmlcRole::Server, .. }) => {
                place_in(&dmlc)
            }
            _ => bail!(BadUsage(anyhow!("name a role: noderun serve scheduler, server or both"))),
        },
    };
    serve(role, &rendezvous, args.job_id.as_deref(), settings, args.max_restarts)
}

/// The same for BytePS's server or scheduler role.
pub fn run_dmlc(dmlc: &Dmlc, settings: Settings, options: &Options) -> Result<u8> {
    let (role, rendezvous) = place_in(dmlc);
    let variables = Variables::current();
    let job_id = options.job_id.as_deref().or(variables.get(environment::JOB_ID));
    serve(role, &rendezvous, job_id, settings, options.max_restarts)
}

/// A sole worker's job has no rendezvous.
fn place_in(dmlc: &Dmlc) -> (Role, Vec<Address>) {
    let role = if dmlc.role == DmlcRole::Scheduler { Role::Scheduler } else { Role::Server };
    (role, dmlc.scheduler.iter().cloned().collect())
}

fn serve(
    role: Role,
    rendezvous: &[Address],
    job_id: Option<&str>,
    settings: Settings,
    max_restarts: u32,
) -> Result<u8> {
    if rendezvous.is_empty() {
        output::note(format_args!("noderun: a sole worker needs no {role}"));
        return Ok(0);
    }
    let secret = Secret::load().map_err(|cause| BadUsage(cause.into()))?;
    let seat = Seat::Server { schedules: role != Role::Server, sums: role != Role::Scheduler };
    let mut config = Config {
        job_name: environment::job_name(job_id, None),
        rendezvous: rendezvous.iter().map(Address::to_string).collect(),
        settings: Settings { min_world_size: None, ..settings },
        ..Config::new(seat, secret)
    };
    let watch = Watch::new()?;
    loop {
        let Err(failed) = watch.attempt(role, config.clone()) else {
            output::note("noderun: the job has finished");
            return Ok(0);
        };
        output::note(headline(&failed.cause));
        if !failed.may_restart || config.attempt == max_restarts {
            return Ok(failing_status(failed.status));
        }
        config.attempt += 1;
        output::note(format_args!(
            "noderun: starting again ({} of {max_restarts})",
            config.attempt
        ));
    }
}
