//! The environment as a value, so that planning can be tested without changing the process's.

use std::collections::HashMap;

/// A copy of a process's environment variables.
#[derive(Clone, Default)]
pub struct Variables(HashMap<String, String>);

impl Variables {
    /// This process's variables.
    pub fn from_env() -> Self {
        std::env::vars_os()
            .map(|(name, value)| (name.display().to_string(), value.display().to_string()))
            .collect()
    }

    /// A variable's trimmed value, even if it is blank.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.trim())
    }

    /// A variable's trimmed value, unless it is blank.
    pub fn filled(&self, name: &str) -> Option<&str> {
        self.get(name).filter(|value| !value.is_empty())
    }
}

impl<Name: Into<String>, Value: Into<String>> FromIterator<(Name, Value)> for Variables {
    fn from_iter<I: IntoIterator<Item = (Name, Value)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}
