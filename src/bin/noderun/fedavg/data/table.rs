//! Samples from the rows of a CSV file.

use anyhow::{Context, Result, ensure};

use super::columns::{Columns, Heading, Roles};
use super::names::Collector;
use super::sheet::Sheet;
use super::{Features, Options, Part, Shape};
use crate::output::counted;

const TOTALS: [&str; 4] = ["total", "totals", "grand total", "sum"];
/// What spreadsheets, R, pandas, databases and the UCI repository write for a missing value.
const MISSING: [&str; 10] = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "?"];

/// Reads a table. If it names its columns, they get the roles and the order that they have in `like`.
pub fn read(
    text: &str,
    options: &Options,
    like: Option<&Heading>,
    remarks: &mut Vec<String>,
) -> Result<Part> {
    let sheet = Sheet::new(text, options.header)?;
    ensure!(sheet.width > 1, "it has one column; separate columns by commas, semicolons or tabs");
    if sheet.skipped > 0 {
        remarks.push(format!("skipped {} above the column names", counted(sheet.skipped, "row")));
    }
    let columns =
        Columns { names: sheet.header.as_deref().unwrap_or_default(), count: sheet.width };
    let roles = columns.roles(options, like, remarks)?;
    let Roles { ref features, label, owner } = roles;
    let numbers = sheet.numbers(features, options.decimal)?;

    let (mut values, mut labels, mut owners) = (vec![], Collector::default(), Collector::default());
    let mut incomplete_lines = Vec::new();
    let mut rest = sheet.rows().peekable();
    while let Some(row) = rest.next().transpose()? {
        let place = |column| format!("line {}, {}", row.line, columns.describe(column));
        let mut used = features.iter().copied().chain([label]).chain(owner);
        if let Some(column) = used.find(|&column| MISSING.contains(&row.cell(column))) {
            ensure!(
                options.skip_incomplete_rows,
                "{}: {:?} is a missing value; fill it in, or give --skip-incomplete-rows",
                place(column),
                row.cell(column)
            );
            incomplete_lines.push(row.line);
            continue;
        }
        let classes_before = labels.names.names.len();
        for &column in features {
            values.push(numbers.number(row.cell(column)).with_context(|| place(column))?);
        }
        labels.push(row.cell(label)).with_context(|| place(label))?;
        if let Some(owner) = owner {
            owners.push(row.cell(owner)).with_context(|| place(owner))?;
        }
        let says_total = |column| TOTALS.contains(&row.cell(column).to_lowercase().as_str());
        if rest.peek().is_none() && labels.names.names.len() > classes_before {
            let totals = (0..columns.count).any(says_total);
            ensure!(!totals, "line {} looks like a row of totals; remove it", row.line);
        }
    }
    if let Some(first) = incomplete_lines.first() {
        ensure!(
            !values.is_empty(),
            "every row lacks a value; leave sparse columns out with --ignore-columns"
        );
        let skipped = counted(incomplete_lines.len(), "row");
        remarks.push(format!("skipped {skipped} with a missing value, the first on line {first}"));
    }
    Ok(Part {
        shape: Shape::Row(features.len()),
        features: Features::Numbers(values),
        heading: columns.heading(&roles),
        labels: labels.names,
        owners: owner.map(|_| owners.names),
    })
}
