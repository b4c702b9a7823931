//! A column of class or client names.

use std::collections::HashMap;

use anyhow::{Result, bail};
use unicode_normalization::UnicodeNormalization;

#[derive(Debug, Default, PartialEq)]
pub struct Names {
    /// Each name once. Every one is in use.
    pub names: Vec<String>,
    pub of_sample: Vec<u32>,
}

impl Names {
    /// All names of several columns: numbers in their order, then text.
    pub(super) fn sorted_union(columns: &[&Self]) -> Vec<String> {
        let mut names: Vec<_> = columns.iter().flat_map(|column| column.names.clone()).collect();
        let value = |name: &str| name.parse().unwrap_or(f64::INFINITY);
        names.sort_by(|a, b| value(a).total_cmp(&value(b)).then(a.cmp(b)));
        names.dedup();
        names
    }

    /// Each sample's place in `order`, which has all of these names.
    pub(super) fn numbered_as(&self, order: &[String]) -> Vec<u32> {
        let place: HashMap<&String, u32> = order.iter().zip(0..).collect();
        let places: Vec<u32> = self.names.iter().map(|name| place[name]).collect();
        self.of_sample.iter().map(|&name| places[name as usize]).collect()
    }

    pub(super) fn into_sorted(self) -> Self {
        let names = Self::sorted_union(&[&self]);
        Self { of_sample: self.numbered_as(&names), names }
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

    fn admit(&mut self, spelling: &str) -> Result<u32> {
        let name = canonical(spelling);
        if name.is_empty() {
            bail!("it is empty; fill it in or remove the row");
        }
        if ["nan", "n/a", "#n/a"].contains(&name.to_lowercase().as_str()) {
            bail!("{name:?} is a missing value; fill it in or remove the row");
        }
        // `a` and `A` are different classes of a set of letters.
        let likeness = match name.chars().count() {
            1 => name.clone(),
            _ => name.trim_end_matches('.').to_lowercase().replace('’', "'").replace('–', "-"),
        };
        let place =
            *self.by_likeness.entry(likeness).or_insert_with(|| self.names.add(name.clone()));
        let known = &self.names.names[place as usize];
        if *known != name {
            bail!("{name:?} is nearly {known:?}; spell them the same, or clearly apart");
        }
        self.by_spelling.insert(spelling.to_owned(), place);
        Ok(place)
    }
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
