//! noderun beside the real torchrun: the same command line gives the same variables and files.
//!
//! torchrun runs each line of `cases.txt` as it is written. noderun runs it in each [`Spelling`]
//! that torchrun's own parser allows.

mod seen;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use self::seen::{DIFFERENCES, Facts, HostRun, RANK_PY, RANK_SH};
use crate::script;
use crate::support::{Cmd, DEADLINE, Hosts, NODERUN, SECRET, noderun, peer};

const CASES: &str = include_str!("cases.txt");
/// torchrun fails on these without a GPU, so noderun only has to accept them.
const NEEDS_GPU: [(&str, &str); 1] = [("--numa-binding", "exclusive")];

/// An option of torchrun's parser.
#[derive(Deserialize)]
struct TorchrunOption {
    flag: String,
    other_spelling: String,
    abbreviation: String,
    variable: Option<String>,
    takes_value: bool,
}

#[derive(Clone, Copy, Debug)]
enum Spelling {
    AsWritten,
    Other,
    Abbreviated,
    Variables,
}

/// One host's command in one run of a case.
#[derive(Serialize)]
struct Invocation {
    folder: PathBuf,
    variables: Vec<(String, String)>,
    words: Vec<String>,
}

/// One run of a case, with a port and folders of its own.
struct Run {
    port: u16,
    hosts: Vec<Invocation>,
}

impl Run {
    fn new(case: &str, port: u16, root: &Path) -> Self {
        let (count, line) = case.split_once(' ').unwrap();
        let invocation = |host: usize| {
            let folder = root.join(format!("{port}-{host}/work"));
            std::fs::create_dir_all(&folder).unwrap();
            let line = (line.replace("{host}", &host.to_string()))
                .replace("{other}", &(1 - host).to_string())
                .replace("{port}", &port.to_string())
                .replace("{programs}", root.to_str().unwrap());
            let mut words = line.split(' ').map(String::from).peekable();
            let mut variables = vec![("TMPDIR".into(), folder.to_str().unwrap().into())];
            while let Some(word) = words.next_if(|word| word.starts_with(char::is_uppercase)) {
                let (name, value) = word.split_once('=').unwrap();
                variables.push((name.into(), value.into()));
            }
            Invocation { folder, variables, words: words.collect() }
        };
        Self { port, hosts: (0..count.parse().unwrap()).map(invocation).collect() }
    }

    fn facts(&self, case: &str, streams: impl IntoIterator<Item = [String; 2]>) -> Vec<Facts> {
        let hosts = self.hosts.iter().zip(streams);
        let hosts =
            hosts.map(|(host, [stdout, stderr])| HostRun { folder: &host.folder, stdout, stderr });
        seen::facts(case, self.port, &Vec::from_iter(hosts))
    }
}

impl Invocation {
    fn for_noderun(&self, spelling: Spelling, options: &[TorchrunOption]) -> Cmd {
        let mut command = Cmd::new(NODERUN).dir(&self.folder).env("NODERUN_SECRET", SECRET);
        for (name, value) in &self.variables {
            command = command.env(name, value);
        }
        let mut words = &self.words[..];
        while let Some(option) = options.iter().find(|option| option.flag == words[0]) {
            let (value, rest) = words[1..].split_at(option.takes_value.into());
            command = match (spelling, &option.variable) {
                (Spelling::Variables, Some(name)) => {
                    command.env(name, value.first().map_or("1", |it| it))
                }
                (Spelling::Other, _) => command.arg(&option.other_spelling).args(value),
                (Spelling::Abbreviated, _) => command.arg(&option.abbreviation).args(value),
                _ => command.arg(&option.flag).args(value),
            };
            words = rest;
        }
        command.args(words).env("PYTHON_EXEC", peer("torch/bin/python"))
    }
}

/// Runs all of `runs` under torchrun, and gives its options.
fn run_torchrun(hosts: &Hosts, runs: &[Run]) -> Vec<TorchrunOption> {
    let runners = [0, 1].map(|host| {
        let own = Vec::from_iter(runs.iter().filter_map(|run| run.hosts.get(host)));
        let python = peer("torch/bin/python");
        let runner =
            Cmd::new(&python).args(["-c", include_str!("runner.py")]).env("PYTHON_EXEC", python);
        runner
            .stdin(serde_json::to_vec(&own).unwrap())
            .deadline(3 * DEADLINE)
            .on(&hosts[host])
            .spawn()
    });
    let [first, _] = runners.map(|runner| runner.wait().succeeds());
    first.json().into_iter().map(|row| serde_json::from_value(row).unwrap()).collect()
}

fn differences(theirs: &[Facts], ours: &[Facts]) -> Vec<String> {
    let mut found = Vec::new();
    for (theirs, ours) in theirs.iter().zip(ours) {
        for name in theirs.keys().chain(ours.keys().filter(|name| !theirs.contains_key(*name))) {
            let (theirs, ours) = (theirs.get(name), ours.get(name));
            if theirs != ours {
                found.push(format!("{name}: torchrun {theirs:?}, noderun {ours:?}"));
            }
        }
    }
    found
}

#[test]
#[ignore = "needs root and PyTorch"]
fn ranks_see_the_same_as_under_torchrun() {
    let (hosts, root) = (Hosts::up(2), tempfile::tempdir().unwrap());
    script(root.path(), "rank.sh", RANK_SH);
    std::fs::write(root.path().join("rank.py"), RANK_PY).unwrap();
    let cases = Vec::from_iter(CASES.lines().filter(|line| !line.starts_with('#')));
    let mut ports = 20_000..;
    let mut new_run = |case: &str| Run::new(case, ports.next().unwrap(), root.path());
    let references = Vec::from_iter(cases.iter().map(|case| new_run(case)));
    let options = run_torchrun(&hosts, &references);

    assert!(options.len() >= 30);
    for TorchrunOption { flag, other_spelling, abbreviation, .. } in &options {
        let Some((_, value)) = NEEDS_GPU.iter().find(|(name, _)| name == flag) else {
            assert!(
                cases.iter().any(|case| case.contains(&format!(" {flag} "))),
                "no case has {flag}"
            );
            continue;
        };
        for spelling in [flag, other_spelling, abbreviation] {
            noderun(&format!("{spelling} {value} true")).run().succeeds();
        }
    }

    let mut report = String::new();
    for (case, reference) in cases.iter().zip(&references) {
        let streams = reference.hosts.iter().map(|host| {
            ["../stdout", "../stderr"]
                .map(|name| std::fs::read_to_string(host.folder.join(name)).unwrap())
        });
        let theirs = reference.facts(case, streams);
        let spellings =
            [Spelling::AsWritten, Spelling::Other, Spelling::Abbreviated, Spelling::Variables];
        let started = spellings.map(|spelling| {
            let run = new_run(case);
            let launchers = run.hosts.iter().zip(hosts.iter());
            let launchers =
                launchers.map(|(it, host)| it.for_noderun(spelling, &options).on(host).spawn());
            (spelling, Vec::from_iter(launchers), run)
        });
        for (spelling, launchers, run) in started {
            let outcomes = Vec::from_iter(launchers.into_iter().map(|it| it.wait().succeeds()));
            let ours =
                run.facts(case, outcomes.iter().map(|it| [it.stdout.clone(), it.stderr.clone()]));
            let found = differences(&theirs, &ours);
            if !found.is_empty() {
                report += &format!("{case} ({spelling:?})\n  {}\n", found.join("\n  "));
                break;
            }
        }
    }
    assert!(report.is_empty(), "{report}");
}

#[test]
fn the_manual_names_every_variable_that_may_differ() {
    let manual = include_str!("../../../docs/moving.md");
    for (name, _) in DIFFERENCES {
        assert!(manual.contains(&format!("`{name}`")), "{name}");
    }
}
