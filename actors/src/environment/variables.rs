//! A snapshot of the environment, so that what reads it can be tested on any other.

use std::collections::HashMap;
use std::fmt::Display;
use std::str::FromStr;

/// The environment does not describe a job. The message names the variable and what to do.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct BadEnvironment(pub(super) String);

pub(super) type Result<T> = std::result::Result<T, BadEnvironment>;

/// Environment variables. A blank one counts as unset.
#[derive(Clone, Default)]
pub struct Variables(HashMap<String, String>);

impl Variables {
    /// Those of this process.
    pub fn current() -> Self {
        let text = |value: std::ffi::OsString| value.to_string_lossy().into_owned();
        std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect()
    }

    /// A variable's value, without the white space around it.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.even_if_blank(name).filter(|value| !value.is_empty())
    }

    /// The same for the few variables, such as `CUDA_VISIBLE_DEVICES`, where blank has a meaning.
    pub fn even_if_blank(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.trim())
    }

    /// Whether a variable is set.
    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// Whether a variable is `1` or `true`.
    pub fn is_on(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| value == "1" || value.eq_ignore_ascii_case("true"))
    }

    /// A variable's value as `parse` reads it.
    pub fn read<T, E: Display>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> std::result::Result<T, E>,
    ) -> Result<Option<T>> {
        let value = self.get(name).map(parse).transpose();
        value.map_err(|error| BadEnvironment(format!("{name}: {error}")))
    }

    /// A variable that holds a whole number.
    pub fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        self.read(name, |text| text.parse().map_err(|_| format!("{text:?} is not a valid number")))
    }

    /// A number that [`Variables::require`] has vouched for.
    pub(super) fn required_number<T: FromStr>(&self, name: &str) -> Result<T> {
        self.number(name)?.ok_or_else(|| BadEnvironment(format!("{name} is missing")))
    }

    /// Names, all at once, those of `names` that are unset although `reason`.
    pub(super) fn require(&self, names: &[&str], reason: &str) -> Result<()> {
        let missing: Vec<_> = names.iter().copied().filter(|name| !self.has(name)).collect();
        let (verb, object) = if missing.len() == 1 { ("is", "it") } else { ("are", "them") };
        match missing.join(", ") {
            names if names.is_empty() => Ok(()),
            names => {
                Err(BadEnvironment(format!("{reason}, but {names} {verb} missing; set {object}")))
            }
        }
    }

    /// Reads an index and the count that it must be below.
    pub(super) fn index_of(&self, index_name: &str, count_name: &str) -> Result<(usize, usize)> {
        let (index, count) = (self.required_number(index_name)?, self.required_number(count_name)?);
        if index >= count {
            let facts = format!("{index_name} is {index} and {count_name} is {count}");
            return Err(BadEnvironment(format!("{facts}; the first must be below the second")));
        }
        Ok((index, count))
    }

    /// A variable that holds a port.
    pub fn port(&self, name: &str) -> Result<Option<u16>> {
        self.read(name, |text| {
            let port = text.parse().ok().filter(|&port| port != 0);
            port.ok_or_else(|| format!("{text:?} is not a port from 1 to 65535"))
        })
    }
}

impl<N: Into<String>, V: Into<String>> FromIterator<(N, V)> for Variables {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

/// Variables from `A=1 B=2`.
#[cfg(test)]
pub(super) fn from_line(line: &str) -> Variables {
    line.split_whitespace().filter_map(|pair| pair.split_once('=')).collect()
}
