//! torchrun's other ways to give an option: as a `PET_*` variable, and cut short.

use std::ffi::OsString;

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command};
use noderun_actors::environment::{self, Variables};

use super::torchrun::switch;

/// A list of hosts, or the word that there is only one, leaves nothing for the variables to place.
const PLACED: &[&str] = &["standalone", "hosts", "hostfile"];
const MET: &[&str] = &["standalone", "hosts", "hostfile", "rendezvous"];

/// torchrun's flags that have a variable. Each comes with the ids of the other options that, when
/// typed, override the variable.
const FLAGS: [(&str, &[&str]); 28] = [
    ("nnodes", PLACED),
    ("node-rank", PLACED),
    ("nproc-per-node", &["world_size"]),
    ("rdzv-backend", PLACED),
    ("rdzv-endpoint", PLACED),
    ("rdzv-id", &[]),
    ("rdzv-conf", &[]),
    ("master-addr", MET),
    ("master-port", MET),
    ("local-addr", &["hosts", "hostfile"]),
    ("standalone", &["hosts", "hostfile"]),
    ("max-restarts", &[]),
    ("monitor-interval", &[]),
    ("start-method", &[]),
    ("event-log-handler", &[]),
    ("role", &[]),
    ("module", &["no_python"]),
    ("no-python", &["module"]),
    ("run-path", &[]),
    ("log-dir", &[]),
    ("redirects", &[]),
    ("tee", &[]),
    ("local-ranks-filter", &[]),
    ("duplicate-stdout-filters", &[]),
    ("duplicate-stderr-filters", &[]),
    ("signals-to-handle", &[]),
    ("shutdown-timeout", &[]),
    ("virtual-local-rank", &[]),
];
const FLAGS_WITHOUT_VARIABLE: [&str; 2] = ["logs-specs", "numa-binding"];

/// The option that has this long name or alias.
pub fn long_option<'a>(grammar: &'a Command, name: &str) -> Option<&'a Arg> {
    grammar.get_arguments().find(|option| {
        option.get_long() == Some(name)
            || option.get_all_aliases().is_some_and(|aliases| aliases.contains(&name))
    })
}

/// The flag of torchrun's that alone begins with `start`.
pub fn completed(start: &str) -> Option<&'static str> {
    let flags = FLAGS.iter().map(|&(flag, _)| flag).chain(FLAGS_WITHOUT_VARIABLE);
    let mut candidates = flags.filter(|flag| flag.starts_with(start));
    candidates.next().filter(|_| candidates.next().is_none())
}

/// The options that `PET_*` variables add to the `typed` ones.
pub fn from_variables(
    grammar: &Command,
    typed: &ArgMatches,
    variables: &Variables,
) -> Result<Vec<OsString>, clap::Error> {
    // A worker inherits the variables, which its own launcher has already acted on.
    if variables.has(environment::LAUNCHER) || variables.has("TORCHELASTIC_RESTART_COUNT") {
        return Ok(Vec::new());
    }
    let is_typed = |id: &str| typed.value_source(id) == Some(ValueSource::CommandLine);
    let mut words = Vec::new();
    for (flag, overriders) in FLAGS {
        let name = format!("PET_{}", flag.to_ascii_uppercase().replace('-', "_"));
        let (Some(value), Some(option)) = (variables.get(&name), long_option(grammar, flag)) else {
            continue;
        };
        let is_overridden = is_typed(option.get_id().as_str())
            || overriders.iter().any(|id| is_typed(id))
            || overriding_variables(flag).iter().any(|other| variables.has(other));
        if is_overridden {
            continue;
        }
        let refuse = |why: &dyn std::fmt::Display| {
            clap::Error::raw(ErrorKind::InvalidValue, format!("{name}: {why}\n"))
        };
        if option.get_action().takes_values() {
            let word = format!("--{flag}={value}");
            if let Err(error) = grammar.clone().try_get_matches_from(["noderun", &word]) {
                let message = error.to_string();
                let first_line = message.lines().next().unwrap_or_default();
                return Err(refuse(&first_line.trim_start_matches("error: ")));
            }
            words.push(word.into());
        } else if switch(value).map_err(|why| refuse(&why))? {
            words.push(format!("--{flag}").into());
        }
    }
    Ok(words)
}

fn overriding_variables(flag: &str) -> &'static [&'static str] {
    match flag {
        "rdzv-endpoint" => &[environment::RENDEZVOUS],
        "master-addr" | "master-port" => &[environment::RENDEZVOUS, "PET_RDZV_ENDPOINT"],
        "rdzv-id" => &[environment::JOB_ID],
        _ => &[],
    }
}
