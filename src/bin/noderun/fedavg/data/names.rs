//! A column of class or client names.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail};
use unicode_normalization::UnicodeNormalization;

#[derive(Debug, Default, PartialEq)]
pub struct Names {
    /// Each name once. Every one is in use.
    pub names: Vec<String>,
    pub of_sample: Vec<u32>,
}

impl Names {
    /// Each name's place in `order`, where it may be spelled otherwise.
    pub(super) fn places_in(&self, order: &[String]) -> Vec<Option<u32>> {
        let exact: HashMap<&String, u32> = order.iter().zip(0..).collect();
        let alike: HashMap<String, u32> =
            order.iter().map(|name| likeness(name)).zip(0..).collect();
        let place = |name: &String| exact.get(name).or_else(|| alike.get(&likeness(name))).copied();
        self.names.iter().map(place).collect()
    }

    /// The same samples under other names, which may join several of these.
    pub(super) fn renamed(&self, rename: impl Fn(&str) -> &str) -> Self {
        let mut collector = Collector::default();
        for name in &self.names {
            collector.push_unchecked(rename(name));
        }
        let Self { names, of_sample: places } = collector.names;
        Self {
            names,
            of_sample: self.of_sample.iter().map(|&name| places[name as usize]).collect(),
        }
    }

    pub(super) fn to_sorted(&self) -> Self {
        let names = sorted(self.names.clone());
        let places = Vec::from_iter(self.places_in(&names).into_iter().flatten());
        Self {
            names,
            of_sample: self.of_sample.iter().map(|&name| places[name as usize]).collect(),
        }
    }

    pub(super) fn counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.names.len()];
        for &name in &self.of_sample {
            counts[name as usize] += 1;
        }
        counts
    }

    pub(super) fn select(&self, samples: &[usize]) -> Self {
        let (mut chosen, mut places) = (Self::default(), vec![None; self.names.len()]);
        for name in samples.iter().map(|&sample| self.of_sample[sample] as usize) {
            let place = *places[name].get_or_insert_with(|| chosen.add(self.names[name].clone()));
            chosen.of_sample.push(place);
        }
        chosen
    }

    fn add(&mut self, name: String) -> u32 {
        self.names.push(name);
        self.names.len() as u32 - 1
    }
}

/// Collects names. Spellings that surely mean the same are joined, and doubtful ones refused.
#[derive(Default)]
pub struct Collector {
    pub names: Names,
    by_spelling: HashMap<String, u32>,
    by_likeness: HashMap<String, u32>,
}

impl Collector {
    pub fn push(&mut self, spelling: &str) -> Result<()> {
        let place = match self.by_spelling.get(spelling) {
            Some(&place) => place,
            None => self.admit(spelling)?,
        };
        self.names.of_sample.push(place);
        Ok(())
    }

    /// Takes any spelling as it is, for labels that are only compared with a model's answers.
    pub fn push_unchecked(&mut self, spelling: &str) {
        let place = self.by_spelling.entry(canonical(spelling));
        let place = *place.or_insert_with_key(|name| self.names.add(name.clone()));
        self.names.of_sample.push(place);
    }

    fn admit(&mut self, spelling: &str) -> Result<u32> {
        let name = canonical(spelling);
        if name.is_empty() {
            bail!("it is empty; fill it in or remove the row");
        }
        if ["nan", "n/a", "#n/a"].contains(&name.to_lowercase().as_str()) {
            bail!("{name:?} is a missing value; fill it in or remove the row");
        }
        let place = *self
            .by_likeness
            .entry(likeness(&name))
            .or_insert_with(|| self.names.add(name.clone()));
        let known = &self.names.names[place as usize];
        if *known != name {
            bail!("{name:?} is nearly {known:?}; spell them the same, or clearly apart");
        }
        self.by_spelling.insert(spelling.to_owned(), place);
        Ok(place)
    }
}

/// What is left of a name without its letter case, a final full stop, and the kind of its
/// apostrophes and dashes.
pub fn likeness(name: &str) -> String {
    // `a` and `A` are different classes of a set of letters.
    let stem = if name.chars().count() == 1 { name } else { name.trim_end_matches('.') };
    match stem.chars().count() {
        1 => stem.to_owned(),
        _ => stem.to_lowercase().replace('’', "'").replace('–', "-"),
    }
}

/// Each name once, in the first of its alike spellings: numbers in their order, then text.
pub fn distinct(spellings: impl IntoIterator<Item = String>) -> Vec<String> {
    let mut seen = HashSet::new();
    sorted(spellings.into_iter().filter(|name| seen.insert(likeness(name))).collect())
}

fn sorted(mut names: Vec<String>) -> Vec<String> {
    let value = |name: &str| name.parse().unwrap_or(f64::INFINITY);
    names.sort_by(|a, b| value(a).total_cmp(&value(b)).then(a.cmp(b)));
    names
}

/// One spelling for each text (Unicode's NFKC) and for each number (`1`, not `1.0` or `1e0`).
pub fn canonical(spelling: &str) -> String {
    let text: String = spelling.nfkc().collect();
    let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\0');
    // Without a point it may be an identifier, such as 007, 12e3 or one too long for a double.
    let number = text.contains('.').then(|| text.parse::<f64>().ok()).flatten();
    match number {
        Some(number) if number.fract() == 0.0 && number.abs() < 1e15 => (number as i64).to_string(),
        _ => text.to_owned(),
    }
}
