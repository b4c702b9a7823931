//! The samples of one file: first as it has them, and then as numbers.

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use super::names::{Names, canonical, likeness};
use super::notes::Notes;
use super::schema::{Column, Kind};
use super::table::{Lacking, Table, is_saved_index};
use super::{Features, Shape, Volume};
use crate::fedavg::random::{Purpose, Random};

pub const MAX_CLASSES: usize = 10_000;
/// The classes under `--positive`.
pub const TWO_CLASSES: [&str; 2] = ["negative", "positive"];

/// Samples as one file has them.
pub struct Part {
    /// Its path, for messages.
    pub file: String,
    pub content: Content,
    pub labels: Names,
    /// The labels that the file has, which `--positive` has since replaced.
    pub own_labels: Vec<String>,
    pub owners: Option<Names>,
}

/// Training samples, and test samples if the file sets some apart.
pub type Parts = (Part, Option<Part>);

pub enum Content {
    Table(Table),
    Array(Shape, Features),
}

/// Samples with a number for each column, not yet scaled.
pub struct Numeric {
    pub file: String,
    /// That of the network's input, which has a value for each category.
    pub shape: Shape,
    /// The values that `features` has for each sample.
    pub stride: usize,
    pub features: Features,
    pub labels: Names,
    pub owners: Option<Names>,
}

/// How files become numbers.
#[derive(Clone, Copy)]
pub struct Encoder<'a> {
    /// Empty unless the model was fitted to a table.
    pub columns: &'a [Column],
    /// Whether that table named its columns.
    pub has_header: bool,
    pub image: Option<Volume>,
    pub lacking: Lacking,
}

impl Part {
    pub fn new(content: Content, labels: Names, owners: Option<Names>) -> Self {
        Self { file: String::new(), content, own_labels: labels.names.clone(), labels, owners }
    }

    pub fn of_array(
        shape: Shape,
        features: Features,
        labels: Names,
        owners: Option<Names>,
    ) -> Self {
        Self::new(Content::Array(shape, features), labels, owners)
    }

    pub fn len(&self) -> usize {
        match &self.content {
            Content::Table(table) => table.rows,
            Content::Array(shape, features) => {
                features.len().checked_div(shape.size()).unwrap_or(0)
            }
        }
    }

    pub fn table(&self) -> Option<&Table> {
        if let Content::Table(table) = &self.content { Some(table) } else { None }
    }

    /// Makes two classes of the labels. A row without a label stays without.
    pub fn mark_positive(&mut self, positive: &[String]) {
        let positive = Vec::from_iter(positive.iter().map(|label| likeness(&canonical(label))));
        self.labels = self.labels.renamed(|label| match label {
            "" => "",
            _ => TWO_CLASSES[usize::from(positive.contains(&likeness(label)))],
        });
    }

    /// What to try when the labels cannot be classes.
    pub fn label_advice(&self) -> String {
        self.table().map_or("name the right ones with --label".to_owned(), Table::label_advice)
    }

    pub fn check_labels(&self) -> Result<()> {
        let (samples, classes) = (self.len(), self.labels.names.len());
        ensure!(
            classes <= MAX_CLASSES && (classes <= 20 || classes * 2 <= samples),
            "its {samples} samples have {classes} different labels, which cannot be classes (at \
             most {MAX_CLASSES}, with two samples each on average); {}",
            self.label_advice()
        );
        Ok(())
    }

    /// The samples to train on, and `share` of each class to test on. The run's seed has no say, so
    /// that runs compare on one test set. Every class and every client keeps a sample to train on.
    pub fn hold_out(&self, share: f64) -> (Vec<usize>, Vec<usize>) {
        let quota = |count: usize| ((count as f64 * share).round() as usize).min(count - 1);
        let mut wanted: Vec<usize> = self.labels.counts().into_iter().map(quota).collect();
        let mut owned = self.owners.as_ref().map(|owners| (&owners.of_sample, owners.counts()));
        let mut order: Vec<usize> = (0..self.len()).collect();
        Random::new(0, Purpose::TestSplit).shuffle(&mut order);
        let (mut test, mut train): (Vec<_>, Vec<_>) = order.into_iter().partition(|&sample| {
            let wanted = &mut wanted[self.labels.of_sample[sample] as usize];
            let left = owned.as_mut().map(|(owner, counts)| &mut counts[owner[sample] as usize]);
            let held_out = *wanted > 0 && left.as_deref() != Some(&1);
            if held_out {
                *wanted -= 1;
                if let Some(left) = left {
                    *left -= 1;
                }
            }
            held_out
        });
        train.sort_unstable();
        test.sort_unstable();
        (train, test)
    }

    /// The same for two files with the same samples, however they spell their numbers.
    pub fn digest(&self) -> String {
        let mut digest = Sha256::new();
        digest.update(bytemuck::cast_slice(&self.labels.of_sample));
        match &self.content {
            Content::Table(table) => {
                for cells in &table.cells {
                    cells.digest(&mut digest);
                }
            }
            Content::Array(_, Features::Bytes(bytes)) => digest.update(bytes),
            Content::Array(_, Features::Numbers(numbers)) => {
                digest.update(bytemuck::cast_slice(numbers));
            }
        }
        format!("{:x}", digest.finalize())
    }
}

impl Encoder<'_> {
    pub fn encode(self, part: Part, notes: &mut Notes) -> Result<Numeric> {
        let Part { file, content, labels, owners, .. } = part;
        let (shape, stride, features) =
            self.numbers(&file, content, notes).with_context(|| format!("cannot use {file}"))?;
        Ok(Numeric { file, shape, stride, features, labels, owners })
    }

    fn numbers(
        self,
        file: &str,
        content: Content,
        notes: &mut Notes,
    ) -> Result<(Shape, usize, Features)> {
        let is_by_name = matches!(&content, Content::Table(table)
            if table.layout.has_header == self.has_header && !self.columns.is_empty());
        if !is_by_name {
            self.check_by_place(&content)?;
        }
        let (mut shape, stride, features) = match content {
            Content::Array(shape, features) => (shape, shape.size(), features),
            Content::Table(table) => {
                let names = table.names().into_iter().filter(|name| !is_saved_index(name));
                let plain = Vec::from_iter(names.map(|name| Column::new(&name, Kind::Number)));
                let columns = if is_by_name { self.columns } else { &plain };
                let values = table.into_values(file, columns, self.lacking, notes)?;
                let inputs = columns.iter().map(Column::width).sum();
                (Shape::Row(inputs), columns.len(), Features::Numbers(values))
            }
        };
        ensure!(stride > 0, "no column is left for the features");
        if let Some(image) = self.image.map(Shape::Image) {
            let fits = image.size() == shape.size() && stride == shape.size();
            ensure!(fits, "the images have {image}, but a sample is {shape}; check --image");
            shape = image;
        }
        Ok((shape, stride, features))
    }

    fn check_by_place(self, content: &Content) -> Result<()> {
        // A pixel's place says what it is, and a column's does not.
        let is_clear = match content {
            _ if self.image.is_some() => true,
            Content::Table(table) => table.layout.has_header == self.has_header,
            Content::Array(shape, _) => matches!(shape, Shape::Image(_)) || !self.has_header,
        };
        ensure!(
            is_clear,
            "of this and the other data, only one names its columns, so they cannot be matched; \
             give both files a line of names"
        );
        let has_categories = self.columns.iter().any(|column| column.kind == Kind::Category);
        ensure!(!has_categories, "the model takes categories, which only a table can hold");
        Ok(())
    }
}

impl Numeric {
    pub fn select(&self, samples: &[usize]) -> Self {
        Self {
            file: self.file.clone(),
            features: self.features.select(samples, self.stride),
            labels: self.labels.select(samples),
            owners: self.owners.as_ref().map(|owners| owners.select(samples)),
            ..*self
        }
    }
}
