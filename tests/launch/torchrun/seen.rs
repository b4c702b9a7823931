//! What a run shows to its ranks and leaves behind, without what is random or listed as different.

use std::collections::BTreeMap;
use std::path::Path;

/// Writes down its variables, and prints lines that all hold the word "said".
pub const RANK_SH: &str = r#"env >seen-$RANK.$TORCHELASTIC_RESTART_COUNT
echo "$RANK said: $*"; echo "$RANK said: apple, pear"; echo "$RANK said: error" >&2
[ "$1$TORCHELASTIC_RESTART_COUNT" != fail-once0 ]"#;
pub const RANK_PY: &str = "import os, subprocess, sys
subprocess.run([os.path.dirname(__file__) + '/rank.sh', *sys.argv[1:]], check=True)";

/// The variables that may differ, each unless the case holds the text beside it. docs/moving.md must
/// name them all. A final `*` stands for any ending.
pub const DIFFERENCES: [(&str, Option<&str>); 9] = [
    ("MASTER_ADDR", Some("--master-addr")),
    ("MASTER_PORT", Some("--master-port")),
    ("NODERUN_*", None),
    ("OMP_NUM_THREADS", Some("OMP_NUM_THREADS=")),
    ("PYTHONUNBUFFERED", Some("PYTHONUNBUFFERED=")),
    ("RAYON_NUM_THREADS", None),
    ("TORCHELASTIC_ERROR_FILE", Some("--log-dir logs")),
    ("TORCHELASTIC_RUN_ID", Some("--rdzv-id")),
    ("TORCHELASTIC_USE_AGENT_STORE", None),
];
/// What the test, the shell and Python set, and the launchers only pass on.
const NOT_THE_LAUNCHERS: [&str; 6] =
    ["HOME", "LC_CTYPE", "PET_*", "PWD", "STARTED_BY_TEST", "TMPDIR"];

/// One host's facts by name: each variable of each rank, each file, and both streams.
pub type Facts = BTreeMap<String, String>;

/// One host's part in a run.
pub struct HostRun<'a> {
    pub folder: &'a Path,
    pub stdout: String,
    pub stderr: String,
}

/// The hosts' facts in the order of their ranks, since c10d does not say which host comes first.
pub fn facts(case: &str, port: u16, hosts: &[HostRun]) -> Vec<Facts> {
    let first = hosts.iter().position(|host| host.folder.join("seen-0.0").exists()).unwrap();
    let mut masters = vec![format!("host{first}"), format!("10.77.0.{}", first + 1)];
    if hosts.len() == 1 {
        masters.extend(["localhost".into(), "127.0.0.1".into()]);
    }
    let mut all: Vec<Facts> = hosts.iter().map(|host| host.facts(case, port, &masters)).collect();
    all.swap(0, first);
    all
}

impl HostRun<'_> {
    fn facts(&self, case: &str, port: u16, masters: &[String]) -> Facts {
        let mut facts = Facts::from([
            ("stdout".into(), said(&self.stdout)),
            ("stderr".into(), said(&self.stderr)),
        ]);
        let mut folders = vec![self.folder.to_owned()];
        while let Some(folder) = folders.pop() {
            for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
                if path.is_dir() {
                    folders.push(path);
                    continue;
                }
                let name = self.without_random(case, path.to_str().unwrap());
                let text = std::fs::read_to_string(&path).unwrap();
                if !name.starts_with("seen-") {
                    // Ranks write to a filtered log in any order.
                    let text = if name.contains("filtered_") { said(&text) } else { text };
                    facts.insert(name, text);
                    continue;
                }
                for (variable, value) in text.lines().filter_map(|line| line.split_once('=')) {
                    let value = match variable {
                        "MASTER_ADDR" if may_differ(variable, case) => {
                            assert!(
                                masters.iter().any(|it| it == value),
                                "{case}: MASTER_ADDR={value}"
                            );
                            "rank 0's host".into()
                        }
                        // torchrun sets these too, if to other values.
                        _ if may_differ(variable, case) && variable.starts_with(['M', 'T']) => {
                            "set".into()
                        }
                        _ if may_differ(variable, case) => continue,
                        _ if NOT_THE_LAUNCHERS.iter().any(|it| is_named(it, variable)) => continue,
                        "MASTER_PORT" => value.replace(&port.to_string(), "{port}"),
                        "TORCHELASTIC_ERROR_FILE" => self.without_random(case, value),
                        _ => value.into(),
                    };
                    facts.insert(format!("{name} {variable}"), value);
                }
            }
        }
        facts
    }

    /// A path from the host's folder, with `*` for the random parts of the log folders' names.
    fn without_random(&self, case: &str, path: &str) -> String {
        let path = Path::new(path);
        let path = path.strip_prefix(self.folder).unwrap_or(path).to_str().unwrap();
        let mut parts: Vec<String> = path.split('/').map(String::from).collect();
        if let Some(attempt) = parts.iter().position(|part| part.starts_with("attempt_")) {
            let run = &mut parts[attempt - 1];
            run.replace_range(if case.contains("--rdzv-id") { run.len() - 8 } else { 0 }.., "*");
        }
        if parts[0].starts_with("torchelastic_") {
            parts[0] = "torchelastic_*".into();
        }
        parts.join("/")
    }
}

/// The ranks' lines in sorted order. A launcher's summary of a failure repeats some, indented.
fn said(text: &str) -> String {
    let mut lines =
        Vec::from_iter(text.lines().filter(|it| it.contains("said") && !it.starts_with(' ')));
    lines.sort_unstable();
    lines.join("\n")
}

fn may_differ(variable: &str, case: &str) -> bool {
    let is_given = |text: &str| {
        let as_variable = text.trim_start_matches('-').to_uppercase().replace('-', "_");
        case.contains(text) || case.contains(&format!("PET_{as_variable}="))
    };
    DIFFERENCES
        .iter()
        .any(|&(name, unless)| is_named(name, variable) && !unless.is_some_and(is_given))
}

fn is_named(pattern: &str, variable: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == variable, |start| variable.starts_with(start))
}
