//! Runs that differ only in their seed.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::fedavg::record::{DATA_DIGEST, Manifest, Outcome, Row, Settings};
use crate::fedavg::{STRATEGY_SETTINGS, default_settings};
use crate::output::{self, printable};

/// A finished run.
pub struct Run {
    pub seed: u64,
    pub rows: Vec<Row>,
    pub outcome: Outcome,
    pub folder: PathBuf,
}

/// The runs of one experiment, by seed.
pub struct Group {
    /// The settings that set it apart from the other groups.
    pub name: String,
    pub settings: Settings,
    pub runs: Vec<Run>,
}

/// Groups the finished runs among `folders`, in the order of their first runs.
pub fn read(folders: &[PathBuf]) -> Result<Vec<Group>> {
    let mut groups: Vec<Group> = Vec::new();
    for folder in folders {
        let Some((settings, run)) = read_run(folder)? else { continue };
        let Some(group) =
            groups.iter_mut().find(|group| same_experiment(&group.settings, &settings))
        else {
            groups.push(Group { name: String::new(), settings, runs: vec![run] });
            continue;
        };
        // Counting a seed twice would shrink the deviation.
        match group.runs.iter().find(|other| other.seed == run.seed) {
            Some(other) => leave_out(folder, &format!("it repeats {}", other.folder.display())),
            None => group.runs.push(run),
        }
    }
    ensure!(
        !groups.is_empty(),
        "none of these is a finished fedavg run; name the runs' own folders"
    );
    let names = names(&Vec::from_iter(groups.iter().map(|group| &group.settings)));
    for (group, name) in groups.iter_mut().zip(names) {
        group.name = name;
        group.runs.sort_by_key(|run| run.seed);
    }
    Ok(groups)
}

fn read_run(folder: &Path) -> Result<Option<(Settings, Run)>> {
    let shown = folder.display();
    folder.metadata().with_context(|| format!("cannot read {shown}"))?;
    let Some(Manifest { settings: stored, result, .. }) = Manifest::read(folder)? else {
        leave_out(folder, "it is not a fedavg run");
        return Ok(None);
    };
    let Some(outcome) = result else {
        leave_out(folder, "it is not finished; fedavg --resume continues it");
        return Ok(None);
    };
    let seed = stored.get("seed").and_then(|seed| seed.parse().ok());
    let seed = seed.with_context(|| format!("the settings of {shown} have no seed"))?;
    // A strategy of a later release has no defaults here, and its runs are still compared.
    let defaults = stored.get("strategy").and_then(|name| default_settings(name).ok());
    let mut settings = defaults.unwrap_or_default();
    settings.extend(stored);
    settings.remove("seed");
    let rows = Row::read_all(folder)?;
    ensure!(
        rows.iter().map(|row| row.round).eq(1..=outcome.rounds),
        "the metrics.csv of {shown} does not have rounds 1 to {}; fedavg --resume writes it again",
        outcome.rounds
    );
    Ok(Some((settings, Run { seed, rows, outcome, folder: folder.to_owned() })))
}

fn leave_out(folder: &Path, why: &str) {
    output::warn(printable(&format!("left out {}: {why}", folder.display())));
}

/// The data count by their contents, not by the name of their file.
fn same_experiment(a: &Settings, b: &Settings) -> bool {
    let matters = |(name, _): &(&String, &String)| *name != "data";
    a.iter().filter(matters).eq(b.iter().filter(matters))
}

/// Names each group by the settings that set it apart, its strategy first.
fn names(groups: &[&Settings]) -> Vec<String> {
    let name = |own: &&Settings| {
        let differs = |name: &str, alike_in: Option<&str>| {
            let is_alike =
                |other: &Settings| alike_in.is_none_or(|key| other.get(key) == own.get(key));
            groups.iter().any(|other| is_alike(other) && other.get(name) != own.get(name))
        };
        let part = |(name, value): (&String, &String)| match name.as_str() {
            "data" => differs(DATA_DIGEST, None).then(|| format!("data={value}")),
            DATA_DIGEST => differs(DATA_DIGEST, Some("data")).then(|| format!("sha256={value:.8}")),
            "strategy" => differs(name, None).then(|| value.clone()),
            "hidden" => differs(name, Some("model")).then(|| format!("{name}={value}")),
            _ => {
                let alike_in = STRATEGY_SETTINGS.contains(&name.as_str()).then_some("strategy");
                differs(name, alike_in).then(|| format!("{name}={value}"))
            }
        };
        let mut parts = Vec::from_iter(own.iter().filter_map(part));
        parts.sort_by_key(|part| part.contains('='));
        let get = |name| own.get(name).map_or("", String::as_str);
        if parts.is_empty() {
            format!("{} {} on {}", get("strategy"), get("model"), get("data"))
        } else {
            parts.join(" ")
        }
    };
    groups.iter().map(name).collect()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    pub mean: f64,
    /// The sample standard deviation, which takes two values.
    pub deviation: Option<f64>,
}

impl Spread {
    pub fn of(values: &[f64]) -> Option<Self> {
        let count = values.len() as f64;
        let mean = values.iter().sum::<f64>() / count;
        let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
        let deviation = (count > 1.0).then(|| (squares / (count - 1.0)).sqrt());
        mean.is_finite().then_some(Self { mean, deviation })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names_of(groups: &[&str]) -> Vec<String> {
        let pair = |pair: &str| pair.split_once('=').map(|(a, b)| (a.to_owned(), b.to_owned()));
        let groups = groups.iter().map(|group| group.split(' ').filter_map(pair).collect());
        names(&Vec::from_iter(&Vec::<Settings>::from_iter(groups)))
    }

    #[test]
    fn a_name_has_only_what_sets_its_group_apart() {
        let groups = ["lr=1 strategy=fedavg", "lr=1 mu=2 strategy=fedprox"];
        assert_eq!(names_of(&groups), ["fedavg", "fedprox"]);
        let groups = ["mu=1 strategy=fedprox", "mu=2 strategy=fedprox", "mu=3 strategy=other"];
        assert_eq!(names_of(&groups), ["fedprox mu=1", "fedprox mu=2", "other"]);
        let groups = ["data=a data-sha256=1", "data=a data-sha256=2", "data=b data-sha256=3"];
        assert_eq!(names_of(&groups), ["data=a sha256=1", "data=a sha256=2", "data=b"]);
        assert_eq!(names_of(&["hidden=1 model=a", "hidden=2 model=b"]), ["model=a", "model=b"]);
        assert_eq!(names_of(&["data=a model=mlp strategy=median"]), ["median mlp on a"]);
    }

    #[test]
    fn the_deviation_is_of_a_sample() {
        assert_eq!(Spread::of(&[1.0, 3.0, 5.0]), Some(Spread { mean: 3.0, deviation: Some(2.0) }));
        assert_eq!(Spread::of(&[1.0]), Some(Spread { mean: 1.0, deviation: None }));
        assert_eq!(Spread::of(&[]), None);
    }
}
