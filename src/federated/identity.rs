//! What tells one strategy, with its settings, from every other.

use std::fmt::{self, Debug, Display};

/// A [`Strategy`](super::Strategy)'s name and settings. Ranks compare it, checkpoints store it, and
/// a run resumes only under the same one.
///
/// It reads as a derived `Debug` does, and a setting that was added later is left out at its
/// default. So a strategy can gain settings and still resume the runs that it stored before:
///
/// ```
/// use noderun::federated::Identity;
///
/// let clipped = |decay: f64| {
///     Identity::new("Clipped").setting("norm", 0.5).added_setting("decay", decay, 1.0)
/// };
/// assert_eq!(clipped(1.0).to_string(), "Clipped { norm: 0.5 }");
/// assert_eq!(clipped(0.9).to_string(), "Clipped { norm: 0.5, decay: 0.9 }");
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Identity {
    name: String,
    settings: Vec<String>,
}

impl Identity {
    /// A strategy with no settings so far.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), settings: Vec::new() }
    }

    /// Adds a setting that the strategy has always had.
    pub fn setting(mut self, name: &str, value: impl Debug) -> Self {
        self.settings.push(format!("{name}: {value:?}"));
        self
    }

    /// Adds a setting that stored runs may lack. `default` is the value that does what they did.
    pub fn added_setting<T: Debug + PartialEq>(self, name: &str, value: T, default: T) -> Self {
        if value == default { self } else { self.setting(name, value) }
    }
}

impl Display for Identity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.name)?;
        if !self.settings.is_empty() {
            write!(formatter, " {{ {} }}", self.settings.join(", "))?;
        }
        Ok(())
    }
}
