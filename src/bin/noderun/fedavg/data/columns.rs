//! What each column of a table is for: a feature, the label, the client, or nothing.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};

use super::Options;

const LABEL_NAMES: [&str; 5] = ["label", "labels", "class", "target", "y"];
/// Columns that a message lists.
const MOST_LISTED: usize = 20;

/// A table's columns by their names, which is how a second file is matched with it.
#[derive(Clone, Debug)]
pub struct Heading {
    pub features: Vec<String>,
    pub label: String,
    /// The clients' column and those that are left out, in lower case.
    others: HashSet<String>,
}

/// A table's columns by their places.
pub struct Roles {
    pub features: Vec<usize>,
    pub label: usize,
    pub owner: Option<usize>,
}

pub struct Columns<'a> {
    /// Empty if the file has no header.
    pub names: &'a [String],
    pub count: usize,
}

impl Columns<'_> {
    /// The roles that the columns of these names have in `like`, or else that `options` give them.
    pub fn roles(
        &self,
        options: &Options,
        like: Option<&Heading>,
        remarks: &mut Vec<String>,
    ) -> Result<Roles> {
        match like {
            Some(like) if !self.names.is_empty() => self.matched(like, remarks),
            _ => self.chosen(options, remarks),
        }
    }

    /// `None` if the columns have no names.
    pub fn heading(&self, roles: &Roles) -> Option<Heading> {
        Some(Heading {
            label: self.names.get(roles.label)?.clone(),
            features: roles.features.iter().map(|&column| self.names[column].clone()).collect(),
            others: self.others(roles).map(|name| name.to_lowercase()).collect(),
        })
    }

    pub fn describe(&self, column: usize) -> String {
        match self.names.get(column).filter(|name| !name.is_empty()) {
            Some(name) => format!("column {} ({name:?})", column + 1),
            None => format!("column {}", column + 1),
        }
    }

    fn chosen(&self, options: &Options, remarks: &mut Vec<String>) -> Result<Roles> {
        let find = |option: &str, name| self.find(name).with_context(|| option.to_owned());
        let owner = options.client_column.as_ref().map(|name| find("--client-column", name));
        let owner = owner.transpose()?;
        let mut features: Vec<usize> = (0..self.count).filter(|&c| Some(c) != owner).collect();
        for name in &options.ignore_columns {
            let ignored = find("--ignore-columns", name)?;
            features.retain(|&column| column != ignored);
        }
        if self.names.first().is_some_and(String::is_empty) && features.first() == Some(&0) {
            remarks.push("left out column 1, which has no name and may be row numbers".to_owned());
            features.remove(0);
        }
        let label = match &options.label {
            Some(name) => find("--label", name)?,
            None => self.guess_label(&features, remarks)?,
        };
        ensure!(Some(label) != owner, "--label and --client-column name the same column");
        features.retain(|&column| column != label);
        ensure!(!features.is_empty(), "no column is left for the features");
        // In a file that is sorted by class, an identifier gives the answer away.
        let is_identifier = |&&column: &&usize| self.names.get(column).is_some_and(|n| says_id(n));
        if let Some(&column) = features.iter().find(is_identifier) {
            let column = self.describe(column);
            remarks.push(format!(
                "took {column} as a feature; if it is an identifier, name it with --ignore-columns"
            ));
        }
        Ok(Roles { features, label, owner })
    }

    fn guess_label(&self, free: &[usize], remarks: &mut Vec<String>) -> Result<usize> {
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
        remarks.push(format!("took the labels from {column}; --label names another"));
        Ok(last)
    }

    /// The options play no part here, since a column's number means nothing in a second file.
    fn matched(&self, like: &Heading, remarks: &mut Vec<String>) -> Result<Roles> {
        let mut unused: HashMap<String, Vec<usize>> = HashMap::new();
        for (column, name) in self.names.iter().enumerate() {
            unused.entry(name.to_lowercase()).or_default().push(column);
        }
        let mut take = |name: &String| {
            let alike = unused.entry(name.to_lowercase()).or_default();
            let exact = Vec::from_iter((0..alike.len()).filter(|&i| self.names[alike[i]] == *name));
            match (alike.len(), &exact[..]) {
                (0, _) => bail!(
                    "it lacks the other file's column {name:?} (it has {}); add it, or leave it out \
                     with --ignore-columns",
                    listed(self.names.iter())
                ),
                (1, _) => Ok(alike.remove(0)),
                (_, &[index]) => Ok(alike.remove(index)),
                _ => bail!("several columns are called {name:?}; give each a name of its own"),
            }
        };
        let label = take(&like.label)?;
        let features = like.features.iter().map(take).collect::<Result<_>>()?;
        let roles = Roles { features, label, owner: None };
        let is_new = |name: &&String| !like.others.contains(&name.to_lowercase());
        let new = Vec::from_iter(self.others(&roles).filter(is_new));
        if !new.is_empty() {
            remarks.push(format!("left out {}, which the other file lacks", listed(new)));
        }
        Ok(roles)
    }

    /// The names of the columns that are neither features nor the label.
    fn others(&self, roles: &Roles) -> impl Iterator<Item = &String> {
        let mut is_used = vec![false; self.count];
        for &column in roles.features.iter().chain([&roles.label]) {
            is_used[column] = true;
        }
        self.names.iter().zip(is_used).filter_map(|(name, is_used)| (!is_used).then_some(name))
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

/// Whether a name is like `id`, `patient_id` or `PassengerId`.
fn says_id(name: &str) -> bool {
    let mut words = name.rsplit(|c: char| !c.is_alphanumeric());
    words.next().is_some_and(|last| last.eq_ignore_ascii_case("id") || last.ends_with("Id"))
}

fn listed<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    let mut names = names.into_iter().map(|name| format!("{name:?}"));
    let first = Vec::from_iter(names.by_ref().take(MOST_LISTED)).join(", ");
    if names.next().is_some() { first + " and more" } else { first }
}
