//! The JSON files of the LEAF benchmarks, in which each user is a client.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::names::Collector;
use super::notes::quoted;
use super::numbers::is_usable;
use super::part::{Part, Parts};
use super::{Features, Shape, file};
use crate::output::file_name;

#[derive(Deserialize)]
struct Users {
    user_data: BTreeMap<String, User>,
}

#[derive(Deserialize)]
struct User {
    x: Vec<Vec<f64>>,
    y: Vec<Value>,
}

/// The samples of the files so far.
#[derive(Default)]
struct Gathered {
    values: Vec<f64>,
    width: Option<usize>,
    labels: Collector,
    owners: Collector,
}

/// Whether a text is a JSON object, and not a table whose first cell begins with a brace.
pub fn is_json(text: &str) -> bool {
    text.trim_start().strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"'))
}

pub fn read(text: &str) -> Result<Part> {
    let mut gathered = Gathered::default();
    gathered.add(text)?;
    Ok(gathered.into_part())
}

/// The JSON files in `train` and `test` below `folder`, or else in `folder` itself. `None` if there
/// are none.
pub fn read_folder(folder: &Path) -> Result<Option<Parts>> {
    if let Some(train) = read_files(&folder.join("train"))? {
        return Ok(Some((train, read_files(&folder.join("test"))?)));
    }
    Ok(read_files(folder)?.map(|all| (all, None)))
}

fn read_files(folder: &Path) -> Result<Option<Part>> {
    let mut files: Vec<PathBuf> = if folder.is_dir() { file::list(folder)? } else { Vec::new() };
    files.retain(|path| path.extension().is_some_and(|extension| extension == "json"));
    let mut gathered = Gathered::default();
    for path in &files {
        let added = file::read(path).and_then(file::decode).and_then(|text| gathered.add(&text));
        added.with_context(|| file_name(path))?;
    }
    Ok((!files.is_empty()).then(|| gathered.into_part()))
}

impl Gathered {
    fn add(&mut self, text: &str) -> Result<()> {
        let Users { user_data } = serde_json::from_str(text).context(
            "JSON must be in LEAF's format, with \"x\" as rows of numbers and \"y\" for each user \
             of \"user_data\"",
        )?;
        for (name, user) in user_data {
            self.add_user(&name, user).with_context(|| format!("user {}", quoted(&name)))?;
        }
        Ok(())
    }

    fn add_user(&mut self, name: &str, User { x, y }: User) -> Result<()> {
        ensure!(x.len() == y.len(), "x has {} samples, and y has {}", x.len(), y.len());
        for (index, (row, label)) in x.into_iter().zip(y).enumerate() {
            let width = *self.width.get_or_insert(row.len());
            ensure!(row.len() == width, "x[{index}] has {} values, and others {width}", row.len());
            ensure!(row.iter().all(|&value| is_usable(value)), "x[{index}] has too large a value");
            ensure!(
                label.is_string() || label.is_number() || label.is_boolean(),
                "y[{index}] is not one label"
            );
            let label = label.as_str().map_or_else(|| label.to_string(), str::to_owned);
            self.labels.push(&label).with_context(|| format!("y[{index}]"))?;
            self.owners.push(name)?;
            self.values.extend(row);
        }
        Ok(())
    }

    fn into_part(self) -> Part {
        let (shape, features) =
            (Shape::Row(self.width.unwrap_or(0)), Features::Numbers(self.values));
        Part::of_array(shape, features, self.labels.names, Some(self.owners.names))
    }
}
