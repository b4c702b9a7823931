//! A table in memory, and its values under a list of columns.

use anyhow::{Result, ensure};

use super::cells::{Cells, Encoded};
use super::layout::{Heading, Layout, pair};
use super::names::Names;
use super::notes::{Notes, listed, quoted};
use super::schema::{Column, Kind, names_of};

pub struct Table {
    pub layout: Layout,
    /// The columns that may become features.
    pub cells: Vec<Cells>,
    pub rows: usize,
    /// As `column 3 ("kind")`, for messages.
    pub label_place: String,
}

/// What becomes of a column that a file lacks altogether.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lacking {
    Refused,
    Gaps,
}

impl Table {
    pub fn names(&self) -> Vec<String> {
        self.cells.iter().map(|cells| cells.name.clone()).collect()
    }

    pub fn heading(&self) -> Heading {
        let categorical = self.cells.iter().filter(|cells| cells.is_categorical);
        Heading {
            layout: self.layout.clone(),
            features: self.names(),
            categorical: categorical.map(|cells| cells.name.clone()).collect(),
        }
    }

    /// The cells of each of the columns with these names.
    pub fn find(&self, names: &[String]) -> Vec<Option<&Cells>> {
        pair(names, &self.names()).into_iter().map(|place| Some(&self.cells[place?])).collect()
    }

    /// What to try when the labels cannot be classes.
    pub fn label_advice(&self) -> String {
        let fitting = self.cells.iter().filter_map(|cells| Some((cells.class_count()?, cells)));
        let proposal = fitting.min_by_key(|&(classes, _)| classes).map(|(_, cells)| {
            let is_plain = cells.name.chars().all(|c| c.is_alphabetic() || c == '_' || c == '.');
            match self.layout.columns.iter().position(|name| *name == cells.name) {
                Some(place) if !is_plain => format!(", such as --label {}", place + 1),
                _ => format!(", such as --label {}", cells.name),
            }
        });
        let (place, proposal) = (&self.label_place, proposal.unwrap_or_default());
        format!("they are from {place}, so name the right column with --label{proposal}")
    }

    /// Points out the features that identify a row, and so teach a model nothing that lasts.
    pub fn point_out_identifiers(
        &self,
        file: &str,
        columns: &[Column],
        labels: &Names,
        notes: &mut Notes,
    ) {
        let changes = labels.of_sample.windows(2).filter(|pair| pair[0] != pair[1]).count();
        let is_sorted = changes < 2 * labels.names.len() && 4 * changes < self.rows;
        let leak = if is_sorted {
            " and gives the label away, since the rows are sorted by it"
        } else {
            ""
        };
        for (column, cells) in columns.iter().zip(self.find(&names_of(columns))) {
            let Some(cells @ Cells { place, .. }) = cells else { continue };
            if cells.counts_rows() {
                let advice = "leave it out with --ignore-columns";
                notes.warn(file, format_args!("{place} counts the rows{leak}; {advice}"));
            } else if says_id(&column.name) {
                let advice = "if it is an identifier, name it with --ignore-columns";
                notes.remark(file, format_args!("took {place} as a feature; {advice}"));
            }
        }
    }

    /// A value for each of `columns`, one row after another, as [`Encoded`] has them.
    pub fn into_values(
        self,
        file: &str,
        columns: &[Column],
        lacking: Lacking,
        notes: &mut Notes,
    ) -> Result<Vec<f64>> {
        let places = pair(&names_of(columns), &self.names());
        let absent = columns.iter().zip(&places).filter(|(_, place)| place.is_none());
        let absent = Vec::from_iter(absent.map(|(column, _)| &column.name));
        if !absent.is_empty() {
            let (count, absent) = (absent.len(), listed(absent));
            ensure!(
                lacking == Lacking::Gaps && count < columns.len(),
                "it lacks the model's column {absent} (it has {}); add it, if only with empty \
                 cells, or train with --ignore-columns",
                listed(&self.layout.columns)
            );
            notes.warn(file, format_args!("it lacks {absent}, whose values count as missing"));
        }
        let mut values = Vec::from_iter(columns.iter().map(Column::gap)).repeat(self.rows);
        let mut unread = Vec::from_iter(self.cells.into_iter().map(Some));
        let (mut imputed, mut uncategorised, mut strange) = (Vec::new(), Vec::new(), Vec::new());
        for (index, (column, place)) in columns.iter().zip(places).enumerate() {
            let Some(cells) = place.and_then(|place| unread[place].take()) else { continue };
            let Encoded { values: own, unknown, gaps } =
                cells.encode(column, self.layout.date_order)?;
            for (row, value) in values.chunks_exact_mut(columns.len()).zip(own) {
                row[index] = value;
            }
            let name = quoted(&column.name);
            if gaps > 0 {
                let is_category = column.kind == Kind::Category;
                let list = if is_category { &mut uncategorised } else { &mut imputed };
                list.push(format!("{gaps} in {name}"));
            }
            if let Some(first) = unknown.first() {
                let more = Some(unknown.len() - 1).filter(|&more| more > 0);
                let more = more.map(|more| format!(" and {more} more")).unwrap_or_default();
                strange.push(format!("{}{more} in {name}", quoted(first)));
            }
        }
        notes.list(file, "filled missing values with the column's mean", imputed);
        notes.list(file, "took missing values as a category of their own", uncategorised);
        notes.list(file, "set no input for categories that the model does not know", strange);
        Ok(values)
    }
}

/// Whether a name is like `id`, `patient_id` or `PassengerId`.
fn says_id(name: &str) -> bool {
    let mut words = name.rsplit(|c: char| !c.is_alphanumeric());
    words.next().is_some_and(|last| last.eq_ignore_ascii_case("id") || last.ends_with("Id"))
}

/// Whether this is what pandas calls an index that was saved and read back.
pub fn is_saved_index(name: &str) -> bool {
    name.strip_prefix("Unnamed: 0").is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}
