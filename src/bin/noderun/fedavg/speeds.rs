//! `--speeds`: how fast each client would be on its own device.

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use noderun::federated::Speeds;

use super::data::read_text;

#[derive(Clone, Debug)]
pub enum Source {
    LogNormal { median: f64, sigma: f64 },
    Uniform { low: f64, high: f64 },
    File(PathBuf),
}

impl FromStr for Source {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (kind, numbers) = text.split_once(':').unwrap_or((text, ""));
        let pair =
            numbers.split_once(',').and_then(|(a, b)| Some((a.parse().ok()?, b.parse().ok()?)));
        match (kind, pair) {
            ("lognormal", Some((median, sigma))) => Ok(Self::LogNormal { median, sigma }),
            ("uniform", Some((low, high))) => Ok(Self::Uniform { low, high }),
            ("lognormal" | "uniform", None) => Err("write lognormal:1000,0.5 or uniform:100,1000"),
            _ => Ok(Self::File(text.into())),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::LogNormal { median, sigma } => write!(formatter, "lognormal:{median},{sigma}"),
            Self::Uniform { low, high } => write!(formatter, "uniform:{low},{high}"),
            Self::File(path) => path.file_name().unwrap_or_default().display().fmt(formatter),
        }
    }
}

impl Source {
    pub fn file(&self) -> Option<&Path> {
        if let Self::File(path) = self { Some(path) } else { None }
    }

    pub fn speeds(&self, ids: &[String]) -> Result<Speeds> {
        Ok(match *self {
            Self::LogNormal { median, sigma } => Speeds::LogNormal { median, sigma },
            Self::Uniform { low, high } => Speeds::Uniform { low, high },
            Self::File(ref path) => {
                let listed = read_text(path).and_then(|text| parse(&text, ids));
                Speeds::Listed(listed.with_context(|| format!("--speeds {}", path.display()))?)
            }
        })
    }
}

/// A line for each client: its id and its speed, or the speed alone and in the order of `ids`.
fn parse(text: &str, ids: &[String]) -> Result<Vec<f64>> {
    const SEPARATORS: [char; 3] = [',', ';', '\t'];
    let bare = |cell: &str| cell.trim().trim_matches('"').trim().to_owned();
    let place: HashMap<&String, usize> = ids.iter().zip(0..).collect();
    let (mut speeds, mut listed) = (vec![None; ids.len()], 0);
    let lines = text.lines().map(|line| line.trim().trim_end_matches(SEPARATORS)).zip(1..);
    for (line, number) in lines.filter(|(line, _)| !line.is_empty()) {
        let split = line.rsplit_once([';', '\t']).or_else(|| line.rsplit_once(','));
        let (id, speed) =
            split.map_or((None, bare(line)), |(id, cell)| (Some(bare(id)), bare(cell)));
        let client = id.as_ref().map_or(Some(listed), |id| place.get(id).copied());
        let is_heading = listed == 0
            && (id.is_none() || client.is_none())
            && !speed.starts_with(|c: char| c.is_ascii_digit() || "-+.".contains(c));
        if is_heading {
            continue;
        }
        let Some(speed) =
            speed.parse().ok().filter(|&speed: &f64| speed > 0.0 && speed.is_finite())
        else {
            bail!("line {number}: {speed:?} is not a speed; write samples a second, as 120.5");
        };
        let Some(slot) = client.and_then(|client| speeds.get_mut(client)) else {
            bail!("line {number}: {line:?} is for none of the {} clients", ids.len());
        };
        ensure!(slot.replace(speed).is_none(), "line {number}: this client is listed twice");
        listed += 1;
    }
    let found =
        |(speed, id): (Option<f64>, _)| speed.with_context(|| format!("client {id:?} has no line"));
    speeds.into_iter().zip(ids).map(found).collect()
}

#[cfg(test)]
mod tests {
    use super::super::random::{Purpose, Random};
    use super::*;

    fn parse(text: &str) -> Result<Vec<f64>> {
        super::parse(text, &["north".into(), "south".into()])
    }

    #[test]
    fn speeds_come_in_order_or_by_id() {
        for text in ["10\n2.5", "speed\n10\n\n2.5\n", "Client;Speed\n\"south\"; 2.5\nnorth;10;\n"] {
            assert_eq!(parse(text).unwrap(), [10.0, 2.5], "{text}");
        }
    }

    #[test]
    fn a_missing_extra_or_bad_line_is_named() {
        for (text, cause) in [
            ("10", "\"south\" has no line"),
            ("1\n2\n3", "line 3"),
            ("north,1\nnorth,2", "twice"),
            ("north,1\nwest,2", "line 2"),
            ("north,fast\nsouth,2", "line 1: \"fast\""),
            ("1\n0", "line 2: \"0\""),
        ] {
            assert!(parse(text).unwrap_err().to_string().contains(cause), "{text}");
        }
    }

    #[test]
    fn no_mutation_panics() {
        let mut random = Random::new(1, Purpose::Batches);
        for _ in 0..2000 {
            let bytes = random.mutated(b"id,speed\nnorth,10\nsouth,2.5\n");
            assert!(parse(&String::from_utf8_lossy(&bytes)).map_or(true, |all| all.len() == 2));
        }
    }
}
