//! `--dry-run`: what would start where, and which ports it needs.

use anyhow::Result;
use noderun_actors::environment::Address;
use noderun_actors::{Settings, Transport};

use super::program::quoted;
use super::ranks::Placement;
use super::setup::Setup;
use super::ssh::Fleet;
use crate::cli::{Cli, Options, Words};
use crate::output::{Table, note, print, warn};

/// Prints the plan. It is text, so it keeps off a standard output that was promised to JSON.
pub fn show(plan: &str, cli: &Cli, words: &Words) -> Result<()> {
    if cli.command.is_some() && words.target.iter().any(|word| word == "--json") {
        note(plan);
        return Ok(());
    }
    print(plan)
}

/// The plan of one launcher.
pub fn host(setup: &Setup) -> Result<String> {
    let layout = &setup.layout;
    let node_rank = layout.node_rank.map_or("any".into(), |rank| rank.to_string());
    let count =
        layout.local_size().map_or("decided at the rendezvous".into(), |count| count.to_string());
    let mut parts = vec![format!(
        "Command: {}\nLauncher: node rank {node_rank} of {}\nRanks here: {count}",
        setup.program, layout.nnodes
    )];
    if let Some(count) = layout.local_size() {
        let Placement { plan, first } = Placement::new(setup, count)?;
        plan.warning.iter().for_each(warn);
        let mut table = Table::new(["local rank", "runs on"]);
        for (local_rank, place) in plan.ranks.iter().enumerate().skip(first).take(count) {
            table.row([local_rank.to_string(), place.to_string()]);
        }
        parts.push(table.to_string());
    }
    parts.push(if layout.nnodes == 1 && layout.rendezvous.is_empty() {
        let master = setup.master_port().map_or("a free port".into(), |port| port.to_string());
        format!(
            "Ports: noderun takes free ones, on loopback only.\n\
             MASTER_PORT, which a PyTorch program opens over TCP: {master}"
        )
    } else {
        ports(&layout.rendezvous, setup.options, &setup.config.settings).to_string()
    });
    Ok(parts.join("\n\n"))
}

/// The plan of a starter. It connects to no host.
pub fn fleet(
    fleet: &Fleet,
    options: &Options,
    settings: &Settings,
    words: &Words,
) -> Result<String> {
    let command = quoted(words.target.strip_prefix(&["--".into()]).unwrap_or(&words.target));
    let directory = std::env::current_dir()?;
    let mut hosts = Table::new(["node rank", "host", "ranks", "started by"]);
    let mut next = 0;
    for (node_rank, host) in fleet.hosts.iter().enumerate() {
        let first = next;
        next += host.slots.unwrap_or(0);
        let ranks =
            host.slots.map_or("counted there".into(), |_| noderun_actors::show_ranks(first..next));
        hosts.row([node_rank.to_string(), host.name.clone(), ranks, fleet.describe(host)]);
    }
    let ports = ports(&options.rendezvous, options, settings);
    Ok(format!("Command: {command}\nDirectory: {}\n\n{hosts}\n\n{ports}", directory.display()))
}

fn ports(rendezvous: &[Address], options: &Options, settings: &Settings) -> Table {
    let range =
        settings.port_range.as_ref().map(|ports| format!("{}-{}", ports.start(), ports.end()));
    let free = range.unwrap_or_else(|| "any free".into());
    let (host, port) = match rendezvous.first() {
        Some(address) => (address.host.clone(), address.port.to_string()),
        None => ("host 0".into(), free.clone()),
    };
    let mut table = Table::new(["protocol", "port", "on", "for"]);
    table.row(["UDP", &port, &host, "the rendezvous"]);
    table.row(["UDP", &free, "every host", "one for the launcher, and one for each rank"]);
    if matches!(settings.transport, Transport::Tcp | Transport::TcpPlain) {
        table.row(["TCP", &free, "every host", "one for each rank"]);
    }
    table.row([
        "TCP",
        &free,
        "every host",
        "optional: one for the launcher, to notice a kill soon",
    ]);
    let master = options.master_port.map_or(port, |port| port.to_string());
    table.row(["TCP", &master, &host, "MASTER_PORT, only if the program itself uses it"]);
    table
}
