//! Rows for a finished run's model, encoded as its training rows were.

use std::path::Path;

use anyhow::{Result, ensure};

use super::inputs::Inputs;
use super::notes::Notes;
use super::part::Encoder;
use super::table::Lacking;
use super::table_file::Request;
use super::{Notation, Options, Samples, Shape, Usage, formats};

pub struct NewRows {
    /// Their labels mean nothing.
    pub samples: Samples,
    /// Each sample's class where the file gives a label, or `Some(None)` if the model lacks it.
    pub truths: Vec<Option<Option<u32>>>,
    pub remarks: Vec<String>,
}

impl NewRows {
    /// `options` are the run's, and `notation` overrides theirs.
    pub fn read(
        path: &Path,
        inputs: &Inputs,
        options: &Options,
        notation: Notation,
    ) -> Result<Self> {
        let heading = inputs.heading(options);
        let mut options = options.clone();
        // The names that the run knows tell better than its option whether this file has them.
        let header = options.notation.header.filter(|_| !inputs.has_header());
        options.notation = Notation {
            header: notation.header.or(header),
            decimal: notation.decimal.or(options.notation.decimal),
            date_order: notation.date_order.or(options.notation.date_order),
        };
        options.client_column = None;
        let mut notes = Notes::default();
        let request = Request { options: &options, usage: Usage::Prediction, like: Some(&heading) };
        let part = formats::read_tests(path, request, &mut notes)?;
        let count = part.len();

        let image = if let Shape::Image(image) = inputs.shape { Some(image) } else { None };
        let (columns, has_header) = (&inputs.columns[..], inputs.has_header());
        let encoder = Encoder { columns, has_header, image, lacking: Lacking::Refused };
        let rows = encoder.encode(part, &mut notes)?;
        let (file, shape, expected) = (&rows.file, rows.shape, inputs.shape);
        ensure!(shape == expected, "a sample of {file} is {shape}, but the model takes {expected}");

        let classes = rows.labels.places_in(&inputs.classes);
        let truth = |&label: &u32| {
            (!rows.labels.names[label as usize].is_empty()).then_some(classes[label as usize])
        };
        Ok(Self {
            truths: rows.labels.of_sample.iter().map(truth).collect(),
            samples: Samples::new(rows, columns, &inputs.scaling, vec![0; count]),
            remarks: notes.take(|_| true),
        })
    }
}
