//! DeepSpeed's sweep configuration: a JSON object that maps keys to lists of values.

use std::collections::BTreeSet;
use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::Value;

use super::plan::MAX_SETTINGS;
use super::{Dialect, Setting, SweepError, refuse};

const DEFAULT_SPACE: &str = r#"{
    "block_size": ["128K", "256K"],
    "queue_depth": [4, 16, 32],
    "overlap_events": [true, false],
    "io_parallel": [2, 8],
    "single_submit": [false]
}"#;

const NVME_TUNE_SPACE: &str = r#"{
    "block_size": ["1M", "8M"],
    "queue_depth": [32, 128],
    "sequential_requests": [true, false],
    "single_submit": [false, true],
    "io_parallel": [1, 2, 4, 8]
}"#;

/// What `ds_nvme_tune` has in place of `overlap_events`, with the opposite meaning.
const SEQUENTIAL: &str = "sequential_requests";

/// DeepSpeed hands any key to `ds_io` as a flag. Each value of these would overwrite the same log.
const FLAG_KEYS: [(&str, &str); 5] = [
    ("io_size", "--io-size"),
    ("loops", "--loops"),
    ("validate", "--verify"),
    ("folder_to_device_mapping", "--nvme-dir"),
    ("multi_process", "the key threads"),
];

type Assign = fn(&mut Setting, &Value) -> Result<(), String>;

const KEYS: [(&str, Assign); 7] = [
    ("block_size", |setting, value| size(value).map(|size| setting.block_size = size)),
    ("queue_depth", |setting, value| count(value).map(|count| setting.queue_depth = count)),
    ("overlap_events", |setting, value| switch(value).map(|on| setting.overlap_events = on)),
    (SEQUENTIAL, |setting, value| switch(value).map(|on| setting.overlap_events = !on)),
    ("io_parallel", |setting, value| count(value).map(|count| setting.io_parallel = count)),
    ("single_submit", |setting, value| switch(value).map(|on| setting.single_submit = on)),
    ("threads", |setting, value| count(value).map(|count| setting.threads = count)),
];

impl Setting {
    /// Every combination of the values in a sweep configuration, such as
    /// `{"block_size": ["128K", "1M"], "queue_depth": [4, 32]}`. The last key changes fastest, and
    /// an absent key keeps its default. `sequential_requests` is the opposite of `overlap_events`.
    pub fn combinations(json: &str) -> Result<Vec<Self>, SweepError> {
        Dialect::AioBench.combinations(json)
    }

    pub(super) fn default_space() -> Vec<Self> {
        Dialect::AioBench.default_space()
    }
}

impl Dialect {
    /// The dialect that a sweep configuration is written in, if it shows.
    pub fn of_configuration(json: &str) -> Option<Self> {
        let Entries(entries) = Entries::parse(json).ok()?;
        entries.iter().find_map(|(key, _)| match &**key {
            SEQUENTIAL => Some(Self::NvmeTune),
            "overlap_events" => Some(Self::AioBench),
            _ => None,
        })
    }

    /// What the script tries without a configuration.
    pub fn default_space(self) -> Vec<Setting> {
        let json = if self == Self::NvmeTune { NVME_TUNE_SPACE } else { DEFAULT_SPACE };
        self.combinations(json).expect("the default spaces are valid")
    }

    /// As [`Setting::combinations`], but `ds_nvme_tune` overlaps unless it is told not to.
    pub fn combinations(self, json: &str) -> Result<Vec<Setting>, SweepError> {
        let Entries(entries) = Entries::parse(json)?;
        let overlap_events = self == Self::NvmeTune;
        let mut settings = vec![Setting { overlap_events, ..Setting::default() }];
        let mut seen = BTreeSet::new();
        for (typed, values) in &entries {
            if let Some((key, instead)) = FLAG_KEYS.iter().find(|(key, _)| key == typed) {
                refuse!("{key} is not a key of a sweep; use {instead}");
            }
            let Some(&(key, assign)) = KEYS.iter().find(|(key, _)| key == typed) else {
                let keys = KEYS.map(|(key, _)| key).join(", ");
                refuse!("{typed:?} is not a key of a sweep; the keys are {keys}");
            };
            if !seen.insert(key) {
                refuse!("{key} appears twice; put all its values in one list");
            }
            if seen.contains(SEQUENTIAL) && seen.contains("overlap_events") {
                refuse!("{SEQUENTIAL} is the opposite of overlap_events; give only one of them");
            }
            settings = multiply(&settings, values, assign)
                .map_err(|problem| SweepError::Refused(format!("{key}: {problem}")))?;
        }
        Ok(settings)
    }
}

/// Each of `settings` with each of `values`.
fn multiply(settings: &[Setting], values: &Value, assign: Assign) -> Result<Vec<Setting>, String> {
    let Value::Array(values) = values else {
        return Err(format!("{values} is not a list; write [{values}]"));
    };
    if values.is_empty() {
        return Err("the list is empty; give a value, or leave the key out".to_owned());
    }
    if settings.len() * values.len() > MAX_SETTINGS {
        return Err(format!("the lists make more than {MAX_SETTINGS} combinations; shorten them"));
    }
    let mut product = Vec::new();
    let mut seen = BTreeSet::new();
    for setting in settings {
        for value in values {
            let mut setting = setting.clone();
            assign(&mut setting, value)?;
            if !seen.insert(setting.key()) {
                return Err(format!("{value} repeats an earlier value; list each once"));
            }
            product.push(setting);
        }
    }
    Ok(product)
}

fn size(value: &Value) -> Result<super::Size, String> {
    let text = match (value, whole(value)) {
        (Value::String(text), _) => text.clone(),
        (_, Some(bytes)) => bytes.to_string(),
        _ => value.to_string(),
    };
    text.parse().map_err(|error: SweepError| error.to_string())
}

fn count(value: &Value) -> Result<u32, String> {
    let count = whole(value).and_then(|count| u32::try_from(count).ok());
    count.filter(|&count| count > 0).ok_or_else(|| {
        format!("{value} is not a count; write a whole number from 1, without quotes")
    })
}

/// Some programs write every number with a decimal point.
fn whole(value: &Value) -> Option<u64> {
    let exact = |number: &f64| number.fract() == 0.0 && (0.0..1e15).contains(number);
    value.as_u64().or_else(|| value.as_f64().filter(exact).map(|number| number as u64))
}

fn switch(value: &Value) -> Result<bool, String> {
    value
        .as_bool()
        .ok_or_else(|| format!("{value} is not a switch; write true or false, without quotes"))
}

/// An object's entries in file order, with keys in lower case. A map would hide a key that appears
/// twice.
struct Entries(Vec<(String, Value)>);

impl Entries {
    fn parse(json: &str) -> Result<Self, SweepError> {
        serde_json::from_str(json.trim_start_matches('\u{feff}'))
            .map_err(|error| SweepError::Refused(format!("not a sweep configuration: {error}")))
    }
}

impl<'de> Deserialize<'de> for Entries {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Entries(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Entries {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(r#"an object of lists, such as {"queue_depth": [4, 32]}"#)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((key, values)) = map.next_entry::<String, _>()? {
            self.0.push((key.trim().to_ascii_lowercase(), values));
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::{Direction, Size};
    use super::*;

    fn cases(vectors: &str) -> Vec<Value> {
        let cases = serde_json::from_str::<Value>(vectors).unwrap()["cases"].take();
        serde_json::from_value(cases).unwrap()
    }

    #[test]
    fn every_vector_of_log_names() {
        for case in cases(include_str!("../../tests/vectors/sweep_names.json")) {
            let direction: Direction = serde_json::from_value(case["op"].clone()).unwrap();
            let settings = match &case["config"] {
                Value::Null => Some(Setting::default_space()),
                config => Setting::combinations(&config.to_string()).ok(),
            };
            let names: Option<Vec<_>> = settings
                .as_ref()
                .map(|all| all.iter().map(|setting| setting.log_name(direction)).collect());
            assert_eq!(Value::from(names), case["expected"], "{}", case["name"]);
            for setting in settings.into_iter().flatten() {
                let name = setting.log_name(direction);
                assert_eq!(Setting::from_log_name(&name), Some((direction, setting)));
            }
        }
    }

    #[test]
    fn every_vector_of_sizes() {
        for case in cases(include_str!("../../tests/vectors/sizes.json")) {
            let size = case["text"].as_str().unwrap().parse::<Size>().ok();
            assert_eq!(
                size.map(|size| size.bytes()),
                case["expected"].as_u64(),
                "{}",
                case["name"]
            );
        }
    }

    #[test]
    fn a_refusal_names_the_key_and_the_fix() {
        let many: Vec<_> = (1..=65).collect();
        for (json, expected) in [
            (r#"{"threads": [1], "Threads": [2]}"#, "threads appears twice"),
            (r#"{"block_size": ["1M", "1024K"]}"#, r#"block_size: "1024K" repeats"#),
            (r#"{"queue_depth": 4}"#, "write [4]"),
            (r#"{"queue_depth": [4294967296]}"#, "queue_depth: 4294967296 is not a count"),
            (r#"{"queue_depth": [2.0, 2.5]}"#, "queue_depth: 2.5 is not a count"),
            (r#"{"overlap_events": [true], "sequential_requests": [true]}"#, "give only one"),
            (r#"{"loops": [3]}"#, "use --loops"),
            ("[]", "an object of lists"),
            (&format!(r#"{{"threads": {many:?}, "queue_depth": {many:?}}}"#), "more than 4096"),
        ] {
            let message = Setting::combinations(json).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), ..Default::default() })]

        #[test]
        fn mutated_text_never_panics(at: prop::sample::Index, cut in 0..4usize, new in r#"[\[\]{}",:_0-9KGé-]{0,3}"#) {
            let mutate = |text: &str| {
                let at = at.index(text.len() - cut);
                format!("{}{new}{}", &text[..at], &text[at + cut..])
            };
            if let Ok(settings) = Setting::combinations(&mutate(DEFAULT_SPACE)) {
                prop_assert!(settings.iter().all(|s| s.queue_depth > 0 && s.block_size.bytes() > 0));
            }
            if let Some((_, setting)) = Setting::from_log_name(&mutate("read_block_overlap_t1_p2_d4_bs1M.txt")) {
                prop_assert!(setting.block_size.bytes() > 0);
            }
        }
    }
}
