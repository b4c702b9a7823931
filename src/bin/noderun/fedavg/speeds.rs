//! `--speeds`: how fast each client would be on its own device.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result};
use noderun::federated::Speeds;

use super::data;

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

    pub fn speeds(&self, ids: &[String], options: &data::Options) -> Result<Speeds> {
        Ok(match *self {
            Self::LogNormal { median, sigma } => Speeds::LogNormal { median, sigma },
            Self::Uniform { low, high } => Speeds::Uniform { low, high },
            Self::File(ref path) => {
                let listed = data::read_speeds(path, ids, options);
                Speeds::Listed(listed.with_context(|| format!("--speeds {}", path.display()))?)
            }
        })
    }
}
