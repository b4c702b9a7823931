//! What each column of a table is for: a feature, the label, the client, or nothing.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};

use super::layout::{Heading, pair};
use super::notes::{Notes, listed};
use super::{Options, Usage};

const LABEL_NAMES: [&str; 5] = ["label", "labels", "class", "target", "y"];

/// A table's columns by their places.
pub struct Roles {
    pub features: Vec<usize>,
    /// Rows to predict need none.
    pub label: Option<usize>,
    pub owner: Option<usize>,
    /// The features that are categories, whatever they look like.
    pub categorical: HashSet<usize>,
}

pub struct Columns<'a> {
    pub file: &'a str,
    /// Empty if the file has no header.
    pub names: &'a [String],
    pub count: usize,
}

impl Columns<'_> {
    pub fn describe(&self, column: usize) -> String {
        match self.names.get(column).filter(|name| !name.is_empty()) {
            Some(name) => format!("column {} ({name:?})", column + 1),
            None => format!("column {}", column + 1),
        }
    }

    /// The roles that `options` give.
    pub fn chosen(&self, options: &Options, notes: &mut Notes) -> Result<Roles> {
        let find = |option: &str, name| self.find(name).with_context(|| option.to_owned());
        let owner = options.client_column.as_ref().map(|name| find("--client-column", name));
        let owner = owner.transpose()?;
        let mut features: Vec<usize> = (0..self.count).filter(|&c| Some(c) != owner).collect();
        for name in &options.ignore_columns {
            let ignored = find("--ignore-columns", name)?;
            features.retain(|&column| column != ignored);
        }
        if self.names.first().is_some_and(String::is_empty) && features.first() == Some(&0) {
            notes.remark(self.file, "left out column 1, which has no name and may be row numbers");
            features.remove(0);
        }
        let label = match &options.label {
            Some(name) => find("--label", name)?,
            None => self.guess_label(&features, notes)?,
        };
        ensure!(Some(label) != owner, "--label and --client-column name the same column");
        features.retain(|&column| column != label);
        ensure!(!features.is_empty(), "no column is left for the features");
        let categorical = options.categorical.iter().map(|name| find("--categorical", name));
        Ok(Roles {
            features,
            label: Some(label),
            owner,
            categorical: categorical.collect::<Result<_>>()?,
        })
    }

    fn guess_label(&self, free: &[usize], notes: &mut Notes) -> Result<usize> {
        let is_called = |column: usize, name: &str| {
            self.names.get(column).is_some_and(|own| own.eq_ignore_ascii_case(name))
        };
        // Beside an `x`, a `y` is a coordinate.
        let has_x = (0..self.count).any(|column| is_called(column, "x"));
        let mut names = LABEL_NAMES.into_iter().filter(|&name| name != "y" || !has_x);
        if let Some(&named) = names.find_map(|name| free.iter().find(|&&c| is_called(c, name))) {
            return Ok(named);
        }
        let last = *free.last().context("no column is left for the labels")?;
        let column = self.describe(last);
        notes.remark(
            self.file,
            format_args!("took the labels from {column}; --label names another"),
        );
        Ok(last)
    }

    /// The roles that the columns called `keys` have in `like`, less the features that this file
    /// lacks. The options play no part, since a column's number means nothing in a second file.
    pub fn matched(
        &self,
        keys: &[String],
        like: &Heading,
        usage: Usage,
        notes: &mut Notes,
    ) -> Result<Roles> {
        let wanted = [std::slice::from_ref(&like.layout.label), &like.features].concat();
        let places = pair(&wanted, keys);
        let is_known = pair(keys, &like.layout.columns);
        let used: HashSet<usize> = places.iter().flatten().copied().collect();
        let used_names: HashSet<&String> = used.iter().filter_map(|&c| self.names.get(c)).collect();
        let is_new = |column: &usize| !used.contains(column) && is_known[*column].is_none();
        let new = Vec::from_iter((0..self.names.len()).filter(is_new).map(|c| &self.names[c]));
        if let Some(name) = new.iter().find(|name| used_names.contains(*name)) {
            bail!("several columns are called {name:?}; give each a name of its own");
        }
        if !new.is_empty() {
            let new = listed(new);
            notes.remark(self.file, format_args!("left out {new}, which the other file lacks"));
        }
        ensure!(
            places[0].is_some() || usage == Usage::Prediction,
            "it lacks the other file's column {:?} (it has {}); add it",
            like.layout.label,
            listed(keys)
        );
        let features = like.features.iter().zip(&places[1..]);
        let categorical = features.filter(|(name, _)| like.categorical.contains(name));
        Ok(Roles {
            features: places[1..].iter().flatten().copied().collect(),
            label: places[0],
            owner: None,
            categorical: categorical.filter_map(|(_, &place)| place).collect(),
        })
    }

    /// A column by its name, in any letter case, or by its number from 1.
    fn find(&self, wanted: &str) -> Result<usize> {
        let wanted = wanted.trim();
        let named = |same: &dyn Fn(&String) -> bool| -> Vec<usize> {
            (0..self.names.len()).filter(|&column| same(&self.names[column])).collect()
        };
        let mut found = named(&|name| name == wanted);
        if found.is_empty() {
            found = named(&|name| name.to_lowercase() == wanted.to_lowercase());
        }
        match (&found[..], wanted.parse::<usize>()) {
            (&[column], _) => Ok(column),
            ([_, _, ..], _) => bail!("several columns are called {wanted:?}; give its number"),
            (_, Ok(number)) if (1..=self.count).contains(&number) => Ok(number - 1),
            _ if self.names.is_empty() => {
                bail!("the columns have no names; give a number from 1 to {}", self.count)
            }
            _ => bail!("no column is {wanted:?}; there are {}", listed(self.names)),
        }
    }
}
