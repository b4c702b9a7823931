//! The options that only torchrun's command lines have. Most are left out of the help.

use std::path::PathBuf;
use std::time::Duration;

use noderun_actors::MAX_ROLE_NAME_BYTES;
use noderun_actors::environment::Variables;
use noderun_actors::topology::Bind;
use noderun_actors::units::parse_duration;
use noderun_launcher::{Backend, LogOptions, Python, StreamChoice};

const HEADING: &str = "As in torchrun, whose other options and PET_* variables work too";
const DEFAULT_SIGNALS: &str = "SIGTERM,SIGINT,SIGHUP,SIGQUIT";
const OTHER_SIGNALS: &str = "SIGUSR1,SIGUSR2";

#[derive(Debug, clap::Args)]
pub struct TorchrunOptions {
    /// PROGRAM is a Python module
    #[arg(short, long, conflicts_with = "no_python", help_heading = HEADING)]
    module: bool,
    /// Run a .py file itself, and not through Python
    #[arg(long, help_heading = HEADING)]
    no_python: bool,
    /// One host and free ports, whatever the environment says
    #[arg(long, help_heading = HEADING)]
    pub standalone: bool,
    /// Host 0's address (--rdzv-endpoint and --rdzv-id work too)
    #[arg(long, value_name = "HOST", help_heading = HEADING)]
    pub master_addr: Option<String>,
    /// The port for MASTER_PORT, and for the rendezvous
    #[arg(long, value_name = "PORT", help_heading = HEADING)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    pub master_port: Option<u16>,
    /// With c10d, hosts need no --node-rank and meet at any host
    #[arg(long, value_name = "static|c10d", value_parser = backend, help_heading = HEADING)]
    pub rdzv_backend: Option<Backend>,
    /// Where the files of --tee and --redirects go
    #[arg(long, value_name = "DIR", help_heading = HEADING)]
    log_dir: Option<PathBuf>,
    /// Copy stdout (1), stderr (2) or both (3) to files
    #[arg(short, long, value_name = "0-3", value_parser = streams, help_heading = HEADING)]
    tee: Option<StreamChoice>,

    #[arg(short, long, hide = true, value_parser = streams)]
    redirects: Option<StreamChoice>,
    // The full paths keep clap from taking one list for an option that is repeated.
    #[arg(long, hide = true, value_parser = local_ranks)]
    local_ranks_filter: Option<::std::vec::Vec<usize>>,
    #[arg(long, hide = true, value_parser = needles)]
    duplicate_stdout_filters: Option<::std::vec::Vec<String>>,
    #[arg(long, hide = true, value_parser = needles)]
    duplicate_stderr_filters: Option<::std::vec::Vec<String>>,
    #[arg(long, hide = true, value_parser = RendezvousConf::parse, default_value = "")]
    pub rdzv_conf: RendezvousConf,
    #[arg(long, hide = true, value_parser = role)]
    pub role: Option<String>,
    #[arg(long, hide = true)]
    run_path: bool,
    #[arg(long, hide = true)]
    pub virtual_local_rank: bool,
    #[arg(long, hide = true, value_parser = ["node", "socket", "exclusive", "core-complex"])]
    numa_binding: Option<String>,
    #[arg(long, hide = true, default_value = DEFAULT_SIGNALS)]
    pub signals_to_handle: String,
    #[arg(long, hide = true, value_parser = seconds)]
    shutdown_timeout: Option<Duration>,
    #[arg(long, hide = true)]
    monitor_interval: Option<f64>,
    #[arg(long, hide = true, value_parser = ["spawn", "fork", "forkserver"])]
    start_method: Option<String>,
    #[arg(long, hide = true)]
    event_log_handler: Option<String>,
    #[arg(long, hide = true)]
    logs_specs: Option<String>,
}

impl TorchrunOptions {
    pub fn python(&self) -> Python {
        match self {
            Self { run_path: true, .. } => Python::Script,
            Self { module: true, .. } => Python::Module,
            Self { no_python: true, .. } => Python::Never,
            _ => Python::ByName,
        }
    }

    pub fn logs(&self) -> LogOptions<'_> {
        LogOptions {
            log_dir: self.log_dir.as_deref(),
            redirects: self.redirects.clone().unwrap_or_default(),
            tee: self.tee.clone().unwrap_or_default(),
            local_ranks_filter: self.local_ranks_filter.as_deref().unwrap_or_default(),
            duplicate_filters: [&self.duplicate_stdout_filters, &self.duplicate_stderr_filters]
                .map(|needles| needles.as_deref().unwrap_or_default()),
        }
    }

    /// The `--bind` that is nearest to `--numa-binding`.
    pub fn bind(&self) -> Option<Bind> {
        let shares_node = matches!(self.numa_binding.as_deref()?, "node" | "socket");
        Some(if shares_node { Bind::Numa } else { Bind::Auto })
    }

    pub fn shutdown_timeout(&self, variables: &Variables) -> anyhow::Result<Option<Duration>> {
        Ok(self.shutdown_timeout.or(variables.read("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", seconds)?))
    }

    /// A sentence for each of the given options and variables that means nothing here.
    pub fn remarks(&self, variables: &Variables) -> Vec<String> {
        let mut idle: Vec<(String, &str)> = Vec::new();
        for (is_given, name, reason) in [
            (self.monitor_interval.is_some(), "--monitor-interval", "an exit is noticed at once"),
            (self.start_method.is_some(), "--start-method", "each rank is a fresh process"),
            (self.event_log_handler.is_some(), "--event-log-handler", "no events are recorded"),
            (self.logs_specs.is_some(), "--logs-specs", "logs have torchrun's default layout"),
        ] {
            idle.extend(is_given.then(|| (name.into(), reason)));
        }
        for (name, reason) in [
            ("TORCHELASTIC_ENABLE_FILE_TIMER", "there is no timer server"),
            ("TORCHELASTIC_HEALTH_CHECK_PORT", "`noderun status` shows a job's health"),
            ("TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT", "`noderun status` shows blocked ranks"),
        ] {
            idle.extend(variables.has(name).then(|| (name.into(), reason)));
        }
        for key in &self.rdzv_conf.idle_keys {
            idle.push((format!("--rdzv-conf {key:?}"), "hosts meet without PyTorch's store"));
        }
        let handled = Vec::from_iter(DEFAULT_SIGNALS.split(',').chain(OTHER_SIGNALS.split(',')));
        for name in self.signals_to_handle.split(',').filter(|it| !handled.contains(&it.trim())) {
            idle.push((
                format!("--signals-to-handle {name:?}"),
                "only SIGUSR1 and SIGUSR2 can be added",
            ));
        }
        idle.into_iter()
            .map(|(name, reason)| format!("{name} has no effect here: {reason}"))
            .collect()
    }
}

/// `--rdzv-conf`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RendezvousConf {
    pub join_timeout: Option<Duration>,
    pub last_call: Option<Duration>,
    pub heartbeat_timeout: Option<Duration>,
    pub is_host: Option<bool>,
    idle_keys: Vec<String>,
}

impl RendezvousConf {
    fn parse(text: &str) -> Result<Self, String> {
        let (mut conf, mut interval, mut attempts) = (Self::default(), None, None);
        for pair in text.split(',').filter(|pair| !pair.trim().is_empty()) {
            let (key, value) = pair.split_once('=').ok_or("write KEY=VALUE,KEY=VALUE")?;
            let (key, value) = (key.trim(), value.trim());
            let named = |why: String| format!("{key}: {why}");
            let duration = || parse_duration(value).map_err(named);
            match key {
                "join_timeout" => conf.join_timeout = Some(duration()?),
                "timeout" => conf.join_timeout = conf.join_timeout.or(Some(duration()?)),
                "last_call_timeout" => conf.last_call = Some(seconds(value).map_err(named)?),
                "keep_alive_interval" => interval = Some(duration()?),
                "keep_alive_max_attempt" => {
                    let count = value.parse::<u8>().ok().filter(|&count| count > 0);
                    attempts = Some(count.ok_or_else(|| named("give 1 to 255".into()))?);
                }
                "is_host" => conf.is_host = Some(switch(value).map_err(named)?),
                _ => conf.idle_keys.push(key.into()),
            }
        }
        if interval.is_some() || attempts.is_some() {
            // torchrun's defaults, for the one that is missing.
            let interval = interval.unwrap_or(Duration::from_secs(5));
            conf.heartbeat_timeout = Some(interval * attempts.unwrap_or(3).into());
        }
        Ok(conf)
    }
}

pub fn switch(text: &str) -> Result<bool, String> {
    match &text.to_ascii_lowercase()[..] {
        "1" | "true" | "t" | "yes" | "y" => Ok(true),
        "0" | "false" | "f" | "no" | "n" => Ok(false),
        _ => Err(format!("{text:?} is neither 1 nor 0")),
    }
}

/// A duration that may be 0.
fn seconds(text: &str) -> Result<Duration, String> {
    if text == "0" { Ok(Duration::ZERO) } else { parse_duration(text) }
}

fn backend(text: &str) -> Result<Backend, &'static str> {
    match text {
        "static" => Ok(Backend::Static),
        "c10d" => Ok(Backend::C10d),
        _ => Err("launchers meet without a service such as etcd; give c10d, with one of the \
                  job's hosts as --rdzv-endpoint"),
    }
}

fn role(text: &str) -> Result<String, String> {
    let fits = text.len() <= MAX_ROLE_NAME_BYTES;
    fits.then(|| text.into())
        .ok_or_else(|| format!("a name has at most {MAX_ROLE_NAME_BYTES} bytes"))
}

/// `3`, or by local rank `0:1,1:2`.
fn streams(text: &str) -> Result<StreamChoice, &'static str> {
    let read = |mask: &str| match mask.parse::<u8>() {
        Ok(mask @ 0..=3) => Some([mask & 1 != 0, mask & 2 != 0]),
        _ => None,
    };
    let pair = |pair: &str| {
        let (local_rank, mask) = pair.split_once(':')?;
        Some((local_rank.parse().ok()?, read(mask)?))
    };
    let by_local_rank = || text.split(',').map(pair).collect::<Option<_>>();
    match read(text) {
        Some(all) => Ok(StreamChoice { all, ..StreamChoice::default() }),
        None => by_local_rank()
            .map(|by_local_rank| StreamChoice { by_local_rank, ..StreamChoice::default() })
            .ok_or("give 1 for standard output, 2 for standard error or 3 for both; by local rank, as 0:1,1:3"),
    }
}

fn local_ranks(text: &str) -> Result<Vec<usize>, &'static str> {
    let numbers = text.split(',').map(str::trim).filter(|number| !number.is_empty());
    numbers.map(|number| number.parse().map_err(|_| "give local ranks, as 0,1")).collect()
}

/// Texts between commas, in which `,,` stands for a comma. No argument can hold a NUL.
fn needles(text: &str) -> Result<Vec<String>, std::convert::Infallible> {
    Ok(text.replace(",,", "\0").split(',').map(|needle| needle.replace('\0', ",")).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rendezvous_configuration_is_read_by_key() {
        let text =
            "timeout=9, join_timeout = 7,last_call_timeout=0,keep_alive_interval=2,is_host=T,a=b";
        let expected = RendezvousConf {
            join_timeout: Some(Duration::from_secs(7)),
            last_call: Some(Duration::ZERO),
            heartbeat_timeout: Some(Duration::from_secs(6)),
            is_host: Some(true),
            idle_keys: vec!["a".into()],
        };
        assert_eq!(RendezvousConf::parse(text), Ok(expected));
        for bad in ["timeout", "join_timeout=soon", "is_host=maybe", "keep_alive_max_attempt=0"] {
            assert!(RendezvousConf::parse(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn streams_are_named_for_all_ranks_or_for_each() {
        assert_eq!(streams("2").unwrap().all, [false, true]);
        let each = streams("0:1,12:3").unwrap().by_local_rank;
        assert_eq!(Vec::from_iter(each), [(0, [true, false]), (12, [true, true])]);
        assert!(["", "4", "0:4", "0:1,", "a:1"].into_iter().all(|bad| streams(bad).is_err()));
    }
}
