//! Samples from the columns of a CSV file.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};

use super::names::Collector;
use super::numbers::Reader;
use super::sheet::Sheet;
use super::{Features, Options, Part, Shape};

const LABEL_NAMES: [&str; 5] = ["label", "labels", "class", "target", "y"];
const TOTALS: [&str; 4] = ["total", "totals", "grand total", "sum"];

/// Reads a table. If it names its columns, the features are put in the `order` given, if any.
pub fn read(
    text: &str,
    options: &Options,
    order: &[String],
    remarks: &mut Vec<String>,
) -> Result<Part> {
    let sheet = Sheet::new(text, options.header)?;
    if sheet.skipped > 0 {
        remarks.push(format!("skipped {} row(s) above the column names", sheet.skipped));
    }
    let columns =
        Columns { names: sheet.header.as_deref().unwrap_or_default(), count: sheet.width };
    let Roles { features, label, owner } = columns.roles(options, order, remarks)?;
    let numbers = match options.decimal {
        Some(decimal) => Reader::with_mark(decimal),
        None => {
            let cells = sheet.rows().map_while(Result::ok).flat_map(|row| {
                let cells = features.iter().map(|&column| row.cell(column));
                let marked = cells.filter(|cell| cell.contains(['.', ',']));
                marked.map(|cell| (row.line, cell.to_owned())).collect::<Vec<_>>()
            });
            Reader::for_cells(cells, sheet.separator)?
        }
    };

    let (mut values, mut labels, mut owners) = (vec![], Collector::default(), Collector::default());
    let mut rows = sheet.rows().peekable();
    while let Some(row) = rows.next().transpose()? {
        let place = |column| format!("line {}, {}", row.line, columns.describe(column));
        let classes_before = labels.names.names.len();
        for &column in &features {
            values.push(numbers.number(row.cell(column)).with_context(|| place(column))?);
        }
        labels.push(row.cell(label)).with_context(|| place(label))?;
        if let Some(owner) = owner {
            owners.push(row.cell(owner)).with_context(|| place(owner))?;
        }
        let says_total = |column| TOTALS.contains(&row.cell(column).to_lowercase().as_str());
        if rows.peek().is_none() && labels.names.names.len() > classes_before {
            let totals = (0..columns.count).any(says_total);
            ensure!(!totals, "line {} looks like a row of totals; remove it", row.line);
        }
    }
    Ok(Part {
        shape: Shape::Row(features.len()),
        features: Features::Numbers(values),
        columns: features.iter().filter_map(|&column| columns.names.get(column).cloned()).collect(),
        labels: labels.names,
        owners: owner.map(|_| owners.names),
    })
}

struct Roles {
    features: Vec<usize>,
    label: usize,
    owner: Option<usize>,
}

struct Columns<'a> {
    /// Empty if the file has no header.
    names: &'a [String],
    count: usize,
}

impl Columns<'_> {
    fn roles(
        &self,
        options: &Options,
        order: &[String],
        remarks: &mut Vec<String>,
    ) -> Result<Roles> {
        let find = |option: &str, name| self.find(name).with_context(|| option.to_owned());
        let owner = options.client_column.as_ref().map(|name| find("--client-column", name));
        let owner = owner.transpose()?;
        let mut features: Vec<usize> = (0..self.count).filter(|&c| Some(c) != owner).collect();
        for name in &options.ignore_columns {
            // The second file of a pair need not have what the first one ignores.
            match find("--ignore-columns", name) {
                Ok(ignored) => features.retain(|&column| column != ignored),
                Err(error) => ensure!(!order.is_empty(), error),
            }
        }
        if self.names.first().is_some_and(String::is_empty) && features.first() == Some(&0) {
            remarks.push("left out column 1, which has no name and may be row numbers".to_owned());
            features.remove(0);
        }
        let label = match &options.label {
            Some(name) => find("--label", name)?,
            None => self.guess_label(&features, order, remarks)?,
        };
        ensure!(Some(label) != owner, "--label and --client-column name the same column");
        features.retain(|&column| column != label);
        ensure!(!features.is_empty(), "no column is left for the features");
        if !order.is_empty() && !self.names.is_empty() {
            features = self.in_order(&features, order)?;
        }
        Ok(Roles { features, label, owner })
    }

    fn guess_label(
        &self,
        free: &[usize],
        order: &[String],
        remarks: &mut Vec<String>,
    ) -> Result<usize> {
        let lowered: Vec<String> = self.names.iter().map(|name| name.to_lowercase()).collect();
        let known: HashSet<String> = order.iter().map(|name| name.to_lowercase()).collect();
        let is_known = |column: usize| lowered.get(column).is_some_and(|name| known.contains(name));
        let mut free = free.iter().copied().filter(|&column| !is_known(column));
        let called =
            |name: &str| free.clone().find(|&c| lowered.get(c).is_some_and(|own| own == name));
        // Beside an `x`, a `y` is a coordinate.
        let has_x = lowered.iter().any(|name| name == "x");
        let named = LABEL_NAMES.into_iter().filter(|&name| name != "y" || !has_x).find_map(called);
        let label = named.or(free.next_back()).context("no column is left for the labels")?;
        if named.is_none() {
            let column = self.describe(label);
            remarks.push(format!("took the labels from {column}; --label names another"));
        }
        Ok(label)
    }

    /// The `features` that have the names in `order`.
    fn in_order(&self, features: &[usize], order: &[String]) -> Result<Vec<usize>> {
        let mut unused: HashMap<String, Vec<usize>> = HashMap::new();
        for &column in features.iter().rev() {
            unused.entry(self.names[column].to_lowercase()).or_default().push(column);
        }
        let mut take = |name: &String| unused.get_mut(&name.to_lowercase()).and_then(Vec::pop);
        let missing = |name| format!("it lacks the other file's column {name:?}");
        order.iter().map(|name| take(name).with_context(|| missing(name))).collect()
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
            _ => {
                let more = if self.count > 20 { " and more" } else { "" };
                bail!(
                    "no column is {wanted:?}; there are {:?}{more}",
                    &self.names[..self.count.min(20)]
                )
            }
        }
    }

    fn describe(&self, column: usize) -> String {
        match self.names.get(column).filter(|name| !name.is_empty()) {
            Some(name) => format!("column {} ({name:?})", column + 1),
            None => format!("column {}", column + 1),
        }
    }
}
