//! A table's columns by name, which is how a second file is matched with it.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::dates::DateOrder;
use super::names::canonical;
use super::numbers::Decimal;

/// How a table's file is written.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub has_header: bool,
    /// All columns, each under a name of its own. Without a header they are `column 1` and so on.
    pub columns: Vec<String>,
    pub label: String,
    pub separator: char,
    /// Absent if no number shows it.
    pub decimal: Option<Decimal>,
    /// Absent if no date shows it.
    pub date_order: Option<DateOrder>,
}

/// What to look for in a second file.
#[derive(Clone, Debug)]
pub struct Heading {
    pub layout: Layout,
    pub features: Vec<String>,
    pub categorical: Vec<String>,
}

impl Heading {
    /// The names of a file's `count` columns, where only their places tell. It may have all of the
    /// layout's columns, all but the label, or the features alone.
    pub fn names_by_place(&self, count: usize) -> Result<Vec<String>> {
        let Layout { columns, label, .. } = &self.layout;
        let features: HashSet<&String> = self.features.iter().collect();
        let choices = [
            Vec::from_iter(columns),
            columns.iter().filter(|&name| name != label).collect(),
            columns.iter().filter(|name| features.contains(name)).collect(),
        ];
        let names = choices.into_iter().find(|names| names.len() == count).with_context(|| {
            format!(
                "it has {count} columns, and the training file had {}; give it the same columns, \
                 with or without the label{}",
                columns.len(),
                if self.layout.has_header { ", or a line with their names" } else { "" }
            )
        })?;
        Ok(names.into_iter().cloned().collect())
    }
}

/// The names of columns that have none.
pub fn numbered(count: usize) -> Vec<String> {
    (1..=count).map(|number| format!("column {number}")).collect()
}

/// `names`, with a second `x` turned into `x (2)`.
pub fn told_apart(names: &[String]) -> Vec<String> {
    let mut counts: HashMap<&String, usize> = HashMap::new();
    let apart = |name| match *counts.entry(name).and_modify(|count| *count += 1).or_insert(1) {
        1 => String::clone(name),
        count => format!("{name} ({count})"),
    };
    names.iter().map(apart).collect()
}

/// What is left of a column's name without its letter case.
pub fn folded(name: &str) -> String {
    canonical(name).to_lowercase()
}

/// The place in `present` of each `wanted` name: that of the very name, or else of the only one
/// left that differs from it in letter case. No place is given twice.
pub fn pair(wanted: &[String], present: &[String]) -> Vec<Option<usize>> {
    let mut unused: HashMap<&String, usize> = present.iter().zip(0..).collect();
    let exact = Vec::from_iter(wanted.iter().map(|name| unused.remove(name)));
    let mut alike: HashMap<String, Option<usize>> = HashMap::new();
    for (name, place) in unused {
        alike.entry(folded(name)).and_modify(|only| *only = None).or_insert(Some(place));
    }
    let places = exact.into_iter().zip(wanted);
    places.map(|(place, name)| place.or_else(|| alike.remove(&folded(name))?)).collect()
}
