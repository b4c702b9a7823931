//! The variables that control profiling.

use std::ops::RangeInclusive;
use std::path::PathBuf;

/// Names the folder in which a rank leaves traces.
pub const DIR_VARIABLE: &str = "NODERUN_PROFILE_DIR";
const DEFAULT_MAX_EVENTS: u64 = 250_000;

/// What to record, and where it goes.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// Whether to record from the start, and to gather at the end.
    pub on: bool,
    /// The steps to record; all of the run if absent.
    pub steps: Option<RangeInclusive<u64>>,
    /// The most timeline events that one rank keeps.
    pub max_events: u64,
    /// The number of pipeline stages, for ranks that do not state their own stage.
    pub stages: Option<u64>,
    /// Where this rank leaves traces.
    pub dir: Option<PathBuf>,
    /// The job's run folder.
    pub run_dir: Option<PathBuf>,
    /// BytePS's timeline, if it was asked for.
    pub byteps: Option<BytePs>,
}

/// The `BYTEPS_TRACE_*` variables.
#[derive(Clone, Debug, PartialEq)]
pub struct BytePs {
    /// Holds one folder per local rank.
    pub dir: PathBuf,
    /// The steps to record.
    pub steps: RangeInclusive<u64>,
}

impl Settings {
    /// Reads this process's variables.
    pub fn from_env() -> Result<Self, String> {
        Self::read(|name| std::env::var(name).ok())
    }

    /// Reads variables through `lookup`. A blank one counts as unset.
    fn read(lookup: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let text = |name: &str| lookup(name).filter(|value| !value.trim().is_empty());
        let switch = |name: &str| text(name).map_or(Ok(false), |value| parse_switch(name, &value));
        let count = |name: &str| text(name).map(|value| parse_count(name, &value)).transpose();

        let mut byteps = None;
        if switch("BYTEPS_TRACE_ON")? {
            let first = count("BYTEPS_TRACE_START_STEP")?.unwrap_or(10);
            let last = count("BYTEPS_TRACE_END_STEP")?.unwrap_or(20);
            if last <= first {
                return Err(format!(
                    "BYTEPS_TRACE_END_STEP is {last}; set it above BYTEPS_TRACE_START_STEP, \
                     which is {first}"
                ));
            }
            let dir = text("BYTEPS_TRACE_DIR").unwrap_or_else(|| "./trace".into());
            byteps = Some(BytePs { dir: dir.into(), steps: first..=last });
        }
        Ok(Self {
            on: switch("NODERUN_PROFILE")? || switch("OOTB_OPTIMIZER_PROFILING")?,
            steps: text("NODERUN_PROFILE_STEPS").map(|value| parse_steps(&value)).transpose()?,
            max_events: count("NODERUN_PROFILE_EVENTS")?.unwrap_or(DEFAULT_MAX_EVENTS),
            stages: count("NODERUN_PROFILE_STAGES")?,
            dir: text(DIR_VARIABLE).map(PathBuf::from),
            run_dir: text("NODERUN_RUN_DIR").map(PathBuf::from),
            byteps,
        })
    }
}

fn parse_switch(name: &str, value: &str) -> Result<bool, String> {
    match value.trim().to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err(format!("{name} is {value:?}; set it to 1 or 0")),
    }
}

fn parse_count(name: &str, value: &str) -> Result<u64, String> {
    let count = value.trim().parse().ok().filter(|&count| count > 0);
    count.ok_or_else(|| format!("{name} is {value:?}; set it to a whole number, at least 1"))
}

fn parse_steps(value: &str) -> Result<RangeInclusive<u64>, String> {
    let (first, last) = value.split_once('-').unwrap_or((value, value));
    let last = if last.trim().is_empty() { Ok(u64::MAX) } else { last.trim().parse() };
    match (first.trim().parse(), last) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err(format!(
            "NODERUN_PROFILE_STEPS is {value:?}; give the first and last step, as in 10-20 or 10-"
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &[(&str, &str)]) -> Result<Settings, String> {
        Settings::read(|name| variables.iter().find(|v| v.0 == name).map(|v| v.1.to_owned()))
    }

    impl Default for Settings {
        fn default() -> Self {
            read(&[("NODERUN_PROFILE", " ")]).expect("a blank variable counts as unset")
        }
    }

    #[test]
    fn a_window_may_be_one_step_or_open_ended() {
        let steps = |value| read(&[("NODERUN_PROFILE_STEPS", value)]).unwrap().steps;
        assert_eq!(steps("10-20"), Some(10..=20));
        assert_eq!(steps("7"), Some(7..=7));
        assert_eq!(steps("7-"), Some(7..=u64::MAX));
    }

    #[test]
    fn byteps_has_its_own_defaults() {
        let byteps = read(&[("BYTEPS_TRACE_ON", "1")]).unwrap().byteps;
        assert_eq!(byteps, Some(BytePs { dir: "./trace".into(), steps: 10..=20 }));
    }

    #[test]
    fn a_bad_value_names_its_variable() {
        for (name, value) in [
            ("NODERUN_PROFILE", "maybe"),
            ("NODERUN_PROFILE_STEPS", "20-10"),
            ("NODERUN_PROFILE_STEPS", "-3"),
            ("NODERUN_PROFILE_EVENTS", "0"),
            ("NODERUN_PROFILE_STAGES", "two"),
            ("BYTEPS_TRACE_START_STEP", "0"),
            ("BYTEPS_TRACE_END_STEP", "10"),
        ] {
            let error = read(&[("BYTEPS_TRACE_ON", "1"), (name, value)]).unwrap_err();
            assert!(error.starts_with(name), "{error}");
        }
    }
}
