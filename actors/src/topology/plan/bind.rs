//! The values of `--bind`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::topology::CpuSet;

/// How ranks are pinned.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Bind {
    /// Each to its own share of one NUMA node, beside its device, where that can do no harm.
    #[default]
    Auto,
    /// Not at all.
    None,
    /// Each to one physical core.
    Core,
    /// Each to a whole NUMA node.
    Numa,
    /// To these CPUs, by local rank.
    Lists(Vec<CpuSet>),
}

/// Parses `0-3,8:4-7`.
pub fn parse_lists(text: &str) -> Result<Vec<CpuSet>, String> {
    let parse = |(rank, list): (usize, &str)| {
        list.parse().map_err(|cause| format!("the list of local rank {rank}: {cause}"))
    };
    text.split(':').enumerate().map(parse).collect()
}

impl FromStr for Bind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "none" => Ok(Self::None),
            "core" => Ok(Self::Core),
            "numa" => Ok(Self::Numa),
            word if !word.contains(|c: char| c.is_ascii_digit()) => Err(format!(
                "{text:?} is no way to bind; write auto, none, core, numa, or one CPU list per \
                 local rank, as in 0-3,8:4-7"
            )),
            _ => parse_lists(text).map(Self::Lists),
        }
    }
}

impl fmt::Display for Bind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => formatter.write_str("auto"),
            Self::None => formatter.write_str("none"),
            Self::Core => formatter.write_str("core"),
            Self::Numa => formatter.write_str("numa"),
            Self::Lists(lists) => {
                let lists: Vec<_> = lists.iter().map(CpuSet::to_string).collect();
                formatter.write_str(&lists.join(":"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::testing::{mutations, vectors};

    #[test]
    fn vectors_parse_or_are_refused() {
        for case in vectors("core_list")["cases"].as_array().unwrap() {
            let lists = parse_lists(case["text"].as_str().unwrap()).ok();
            assert_eq!(serde_json::json!(lists), case["expected"], "{}", case["name"]);
        }
    }

    #[test]
    fn errors_say_where_and_what_to_write() {
        assert!("socket".parse::<Bind>().unwrap_err().contains("auto, none, core, numa"));
        let descending = "0:9-7".parse::<Bind>().unwrap_err();
        assert!(descending.contains("local rank 1") && descending.contains("write 7-9"));
    }

    #[test]
    fn whatever_parses_survives_printing() {
        let words = ["auto", "None", " core", "NUMA"].map(str::to_owned);
        assert!(words.iter().all(|word| word.parse::<Bind>().is_ok()));
        for text in mutations("0-3,8:4-7:11").chain(words) {
            if let Ok(bind) = text.parse::<Bind>() {
                assert_eq!(bind.to_string().parse(), Ok(bind));
            }
        }
    }
}
