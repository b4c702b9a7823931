//! Turns the command line into what the launcher takes.

use anyhow::{Result, anyhow, bail};
use noderun_actors::Settings;
use noderun_actors::environment::{self, Address, Dmlc, DmlcRole, Variables};
use noderun_actors::topology::Source;
use noderun_launcher::{
    BadUsage, BuiltInJob, GDB_SWITCH, LaunchConfig, Section, ServerConfig, Workload,
};

use crate::cli::{Backend, Cli, Command, Job, ServeArgs, ServeRole, Words};
use crate::output::{self, Table};
use crate::profile;

/// Runs the job that the command line describes, and gives the exit status.
pub fn run(cli: &Cli, words: &Words) -> Result<u8> {
    let variables = Variables::current();
    let settings = cli.options.settings.read(&variables).map_err(BadUsage)?;
    let config = configure(cli, words, settings, &variables);
    if !variables.has(environment::LAUNCHER)
        && let Some((role, scheduler)) = dmlc_server(&variables)?
    {
        // BytePS starts these roles with a worker's command line, whose program they ignore.
        if let Some(scheduler) = &scheduler {
            let role = output::name_of(&role);
            if cli.options.dry_run {
                let plan = format!("{role} of the job that meets at {scheduler}, over UDP");
                return output::print(plan).map(|()| 0);
            }
            if config.gdb {
                let others = words.launch.iter().filter(|word| *word != "--gdb").cloned();
                match noderun_launcher::exec_under_gdb(&Vec::from_iter(others))? {}
            }
            output::note(format_args!("BytePS launching {role}"));
        }
        let job_id = config.job_id.or(variables.get(environment::JOB_ID));
        return serve_as(role, scheduler.as_slice(), job_id, config.max_restarts, config.settings);
    }
    if cli.command.is_none() && cli.program.is_empty() {
        let advice = "try `noderun -n 2 fedavg`, or see `noderun --help`";
        bail!(BadUsage(anyhow!("name a program or a command; {advice}")));
    }
    if !cli.options.dry_run {
        return noderun_launcher::launch(&config);
    }
    let sections = noderun_launcher::dry_run(&config).map_err(BadUsage)?;
    let plan = Vec::from_iter(sections.into_iter().map(draw)).join("\n\n");
    // The plan is text, so it keeps off a standard output that was promised to JSON.
    if cli.command.is_some() && words.target.iter().any(|word| word == "--json") {
        output::note(plan);
    } else {
        output::print(plan)?;
    }
    Ok(0)
}

fn configure<'a>(
    cli: &'a Cli,
    words: &'a Words,
    settings: Settings,
    variables: &Variables,
) -> LaunchConfig<'a> {
    let options = &cli.options;
    let workload = match &cli.command {
        Some(Command::Job(job)) => Workload::BuiltIn(BuiltInJob {
            words: &words.target,
            source: if let Job::Topology(args) = job { args.source() } else { Source::default() },
            has_results: matches!(job, Job::Fedavg(_) | Job::Iobench(_)),
            resumed_folder: if let Job::Fedavg(args) = job { args.resumed_folder() } else { None },
            check: Box::new(|run_dir, host, hosts| job.check(run_dir, host, hosts)),
        }),
        _ => Workload::Program {
            words: &cli.program,
            is_module: options.module,
            no_python: options.no_python,
        },
    };
    LaunchConfig {
        workload,
        command_line: words.in_order().collect(),
        settings,
        world_size: options.world_size,
        nproc_per_node: options.nproc_per_node,
        bind: options.bind.clone(),
        export: &options.export,
        hosts: options.hosts.as_deref(),
        hostfile: options.hostfile.as_deref(),
        remote_shell: options.remote_shell.as_deref(),
        remote_noderun: options.remote_noderun.as_deref(),
        assignment: options.assignment.as_deref(),
        nnodes: options.nnodes,
        node_rank: options.node_rank,
        numbers_hosts: options.rdzv_backend == Some(Backend::C10d),
        rendezvous: &options.rendezvous,
        master_addr: options.master_addr.as_deref(),
        master_port: options.master_port,
        standalone: options.standalone,
        job_id: options.job_id.as_deref(),
        max_restarts: options.max_restarts,
        grace_period: options.grace_period,
        gdb: options.gdb || variables.is_on(GDB_SWITCH),
        run_dir: options.run_dir.as_deref(),
        tag_output: options.tag_output,
        profile: options.profile.then_some(profile::conclude),
    }
}

fn draw(section: Section) -> String {
    match section {
        Section::Text(text) => text,
        Section::Table(header, rows) => {
            let mut table = Table::new(header);
            for row in rows {
                table.row(row);
            }
            table.to_string()
        }
    }
}

/// Runs `noderun serve`.
pub fn serve(args: &ServeArgs) -> Result<u8> {
    let variables = Variables::current();
    let settings = args.settings.read(&variables).map_err(BadUsage)?;
    let (role, rendezvous) = if let Some(role) = args.role {
        (role, args.rendezvous.clone())
    } else if let Some((role, scheduler)) = dmlc_server(&variables)? {
        (role, Vec::from_iter(scheduler))
    } else {
        bail!(BadUsage(anyhow!("name a role: noderun serve scheduler, server or both")));
    };
    serve_as(role, &rendezvous, args.job_id.as_deref(), args.max_restarts, settings)
}

fn serve_as(
    role: ServeRole,
    rendezvous: &[Address],
    job_id: Option<&str>,
    max_restarts: u32,
    settings: Settings,
) -> Result<u8> {
    let schedules = role != ServeRole::Server;
    let sum = (role != ServeRole::Scheduler).then_some(noderun::internal::serve as _);
    let config = ServerConfig { schedules, sum, rendezvous, job_id, max_restarts, settings };
    noderun_launcher::serve(config)
}

/// This process's role and its job's scheduler, if BytePS's variables make it other than a worker.
fn dmlc_server(variables: &Variables) -> Result<Option<(ServeRole, Option<Address>)>, BadUsage> {
    let dmlc = Dmlc::detect(variables).map_err(|cause| BadUsage(cause.into()))?;
    Ok(dmlc.and_then(|dmlc| match dmlc.role {
        DmlcRole::Scheduler => Some((ServeRole::Scheduler, dmlc.scheduler)),
        DmlcRole::Server => Some((ServeRole::Server, dmlc.scheduler)),
        DmlcRole::Worker { .. } => None,
    }))
}
