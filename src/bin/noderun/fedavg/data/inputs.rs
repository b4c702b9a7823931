//! `inputs.json`: what feeds a run's model, and what its answers stand for.
//!
//! Folders outlive the version that wrote them, so a field that is added here needs a default.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::layout::{Heading, Layout, numbered, pair, told_apart};
use super::schema::{Column, Kind, Schema, names_of};
use super::sheet::{Header, Sheet};
use super::table::Table;
use super::{Options, Scaling, Shape, file};
use crate::fedavg::record::{INPUTS, read_versioned};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Inputs {
    pub(super) version: u32,
    pub shape: Shape,
    /// Each input's name. Empty unless the data are a table that names its columns.
    pub(super) feature_columns: Vec<String>,
    pub(super) label_column: Option<String>,
    pub(super) scaling: Scaling,
    pub classes: Vec<String>,
    /// Where the test samples come from, in words.
    pub(super) test_split: String,
    /// The labels that make up the positive class.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) positive: Vec<String>,
    /// A table's features, in the order of the inputs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) columns: Vec<Column>,
    /// The columns that were found unfit to be features.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) left_out: Vec<String>,
    /// That of the training file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) layout: Option<Layout>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) silos: Option<Silos>,
}

/// What a run on the sites' own files knows of them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Silos {
    pub have_own_tests: bool,
    /// The sum of the digests of their samples. Absent if they never met before the first round.
    pub checksum: Option<u32>,
}

impl Inputs {
    /// `None` if the folder has none.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(INPUTS);
        let Some(mut inputs) = read_versioned::<Self>(&path)? else { return Ok(None) };
        // The first release knew only columns of numbers, and listed only their names.
        if inputs.columns.is_empty() {
            let names = told_apart(&inputs.feature_columns);
            inputs.columns = names.iter().map(|name| Column::new(name, Kind::Number)).collect();
            if let Scaling::Standard { mean, deviation } = &inputs.scaling {
                for (column, (mean, deviation)) in
                    inputs.columns.iter_mut().zip(mean.iter().zip(deviation))
                {
                    (column.mean, column.deviation) = (Some(*mean), Some(*deviation));
                }
            }
        }
        inputs.check().with_context(|| format!("{} is damaged", path.display()))?;
        Ok(Some(inputs))
    }

    pub(super) fn check(&self) -> Result<()> {
        let size = self.shape.size();
        let width: usize = self.columns.iter().map(Column::width).sum();
        ensure!(self.columns.is_empty() || width == size, "its columns do not fill its shape");
        if let Scaling::Standard { mean, deviation } = &self.scaling {
            ensure!([mean.len(), deviation.len()] == [size; 2], "its scaling is of another shape");
        }
        ensure!(self.classes.len() > 1, "it has fewer than two classes");
        self.columns.iter().try_for_each(Column::check)
    }

    pub(super) fn has_header(&self) -> bool {
        self.label_column.is_some()
    }

    pub(super) fn schema(&self) -> Schema {
        let Self { version, label_column, classes, columns, .. } = self.clone();
        Schema { version, label_column, classes, columns }
    }

    /// Refuses a table whose features are not this run's, in their order.
    pub(super) fn require_columns_of(&self, table: &Table) -> Result<()> {
        let mut names = table.names();
        let mut is_left_out = pair(&names, &self.left_out).into_iter().map(|place| place.is_some());
        names.retain(|_| is_left_out.next() == Some(false));
        if self.columns.is_empty() && !table.layout.has_header {
            return Ok(());
        }
        require_same_names("feature", &names, &names_of(&self.columns))
    }

    /// What to look for in a table of new rows. `options` are the run's.
    pub(super) fn heading(&self, options: &Options) -> Heading {
        let (layout, features) = match (&self.layout, &self.label_column) {
            (Some(layout), _) if !self.columns.is_empty() => {
                (layout.clone(), names_of(&self.columns))
            }
            (_, Some(label)) => (self.named_layout(label, options), names_of(&self.columns)),
            (_, None) => numbered_layout(self.shape.size(), options),
        };
        Heading { layout, features, categorical: Vec::new() }
    }

    /// For a folder that records no layout, the training file itself tells, if it is still there.
    fn named_layout(&self, label: &str, options: &Options) -> Layout {
        let features = names_of(&self.columns);
        let text = file::read(&options.data).and_then(file::decode).unwrap_or_default();
        let header = Sheet::of_table(&text, Header::Present).ok().and_then(|sheet| sheet.header);
        let is_complete = |names: &Vec<String>| pair(&features, names).iter().all(Option::is_some);
        let columns = header.map(|names| told_apart(&names)).filter(is_complete);
        let columns = columns.unwrap_or(features);
        Layout { has_header: true, columns, label: label.to_owned(), ..Layout::default() }
    }
}

/// The layout and the features that the options give to a table without a header.
fn numbered_layout(features: usize, options: &Options) -> (Layout, Vec<String>) {
    let name = |number: &String| Some(format!("column {}", number.trim().parse::<usize>().ok()?));
    let label = options.label.as_ref().and_then(name);
    let unused = options.ignore_columns.iter().chain(&options.client_column).filter_map(name);
    let mut unused: Vec<String> = unused.filter(|name| Some(name) != label.as_ref()).collect();
    unused.sort();
    unused.dedup();
    let columns = numbered(features + 1 + unused.len());
    let mut features = columns.clone();
    features.retain(|name| !unused.contains(name));
    let label = label.or_else(|| features.last().cloned()).unwrap_or_default();
    features.retain(|name| *name != label);
    (Layout { columns, label, ..Layout::default() }, features)
}

pub(super) fn require_same_names(what: &str, now: &[String], then: &[String]) -> Result<()> {
    let Some(index) = (0..now.len().max(then.len())).find(|&i| now.get(i) != then.get(i)) else {
        return Ok(());
    };
    let [now, then] = [now, then]
        .map(|names| names.get(index).map_or("not named".to_owned(), |name| format!("{name:?}")));
    bail!(
        "{what} {} is {now}, but was {then} in that run; keep the names and their order",
        index + 1
    )
}
