//! The layout of a CSV file: its separator, its header, and where its rows begin.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use csv::StringRecord;

use super::numbers::{Decimal, Reader, looks_numeric};

/// The layout is judged from this many rows.
const SAMPLE_ROWS: usize = 50;

pub struct Row {
    pub line: u64,
    cells: StringRecord,
}

impl Row {
    /// The text of a cell, without the spaces or late quotes of `a, "b"`.
    pub fn cell(&self, column: usize) -> &str {
        let cell = self.cells.get(column).unwrap_or_default().trim();
        cell.strip_prefix('"').and_then(|cell| cell.strip_suffix('"')).unwrap_or(cell)
    }

    /// The cells up to the last that is not empty.
    fn extent(&self) -> usize {
        (0..self.cells.len()).rfind(|&column| !self.cell(column).is_empty()).map_or(0, |c| c + 1)
    }

    fn filled(&self) -> usize {
        (0..self.cells.len()).filter(|&column| !self.cell(column).is_empty()).count()
    }
}

pub struct Sheet<'a> {
    text: &'a str,
    pub separator: u8,
    pub width: usize,
    pub header: Option<Vec<String>>,
    /// Rows above the header, such as a title.
    pub skipped: usize,
}

impl<'a> Sheet<'a> {
    /// `has_header` overrides what the first rows suggest.
    pub fn new(text: &'a str, has_header: Option<bool>) -> Result<Self> {
        // On a tie the last wins: a comma may be a decimal mark, and the others may not.
        let (separator, head, (_, width)) = [b',', b'|', b';', b'\t']
            .into_iter()
            .map(|separator| {
                let head: Vec<Row> = rows(text, separator).take(SAMPLE_ROWS).collect();
                let usual = usual_width(&head);
                (separator, head, usual)
            })
            .max_by_key(|&(_, _, (agreeing, _))| agreeing)
            .context("no separator is known")?;
        ensure!(!head.is_empty(), "it is empty");
        let is_full = |row: &Row| row.extent() >= width && row.filled() + 1 >= width;
        let first = head.iter().position(is_full).unwrap_or(0);
        let has_header = match has_header {
            Some(told) => told,
            None => is_header(&head[first], &head[first + 1..])?,
        };
        if !has_header {
            return Ok(Self { text, separator, width, header: None, skipped: 0 });
        }
        let width = head[first].extent();
        let header = (0..width).map(|column| head[first].cell(column).to_owned()).collect();
        Ok(Self { text, separator, width, header: Some(header), skipped: first })
    }

    /// A reader for the numbers in `columns`, with the `decimal` mark or else the one that they show.
    pub fn numbers(&self, columns: &[usize], decimal: Option<Decimal>) -> Result<Reader> {
        if let Some(decimal) = decimal {
            return Ok(Reader::with_mark(decimal));
        }
        let cells = self.rows().map_while(Result::ok).flat_map(|row| {
            let cells = columns.iter().map(|&column| row.cell(column));
            let marked = cells.filter(|cell| cell.contains(['.', ',']));
            marked.map(|cell| (row.line, cell.to_owned())).collect::<Vec<_>>()
        });
        Reader::for_cells(cells, self.separator)
    }

    /// The rows of data. One with more or fewer cells than the table is an error.
    pub fn rows(&self) -> impl Iterator<Item = Result<Row>> {
        let above = self.skipped + usize::from(self.header.is_some());
        rows(self.text, self.separator).skip(above).map(|row| {
            let (line, width) = (row.line, self.width);
            match (row.cells.len(), row.extent()) {
                (cells, _) if cells < width => bail!(
                    "line {line} ends after column {cells}, and the table has {width} columns; \
                     complete or remove it"
                ),
                (_, cells) if cells > width => bail!(
                    "line {line} goes on to column {cells}, and the table has {width} columns; \
                     put a cell that holds a separator in quotes"
                ),
                _ => Ok(row),
            }
        })
    }
}

/// The rows that are not blank.
fn rows(text: &str, separator: u8) -> impl Iterator<Item = Row> {
    let mut builder = csv::ReaderBuilder::new();
    let reader = builder.delimiter(separator).has_headers(false).flexible(true);
    // Text in memory, with rows of any length, gives the reader nothing to fail on.
    let records = reader.from_reader(text.as_bytes()).into_records().map_while(Result::ok);
    let rows = records.map(|cells| {
        // The position is that of the previous row's end, before any empty lines.
        let (line, byte) = cells.position().map_or((0, 0), |at| (at.line(), at.byte() as usize));
        let blank = text.bytes().skip(byte).take_while(|&byte| byte == b'\n').count();
        Row { line: line + blank as u64, cells }
    });
    rows.filter(|row| row.extent() > 0)
}

/// How many rows have the commonest width above one, and that width; or none, and one.
fn usual_width(rows: &[Row]) -> (usize, usize) {
    let mut counts = BTreeMap::new();
    for width in rows.iter().map(Row::extent).filter(|&width| width > 1) {
        *counts.entry(width).or_insert(0) += 1;
    }
    counts.into_iter().map(|(width, rows)| (rows, width)).max().unwrap_or((0, 1))
}

/// A header has text where the rows below have numbers.
fn is_header(first: &Row, below: &[Row]) -> Result<bool> {
    let is_numeric = |&column: &usize| {
        2 * below.iter().filter(|row| looks_numeric(row.cell(column))).count() > below.len()
    };
    let above: Vec<&str> = (0..first.extent()).filter(is_numeric).map(|c| first.cell(c)).collect();
    let numbers = above.iter().filter(|cell| looks_numeric(cell)).count();
    // pandas numbers the columns that have no name.
    let counts_up = above.len() > 2 && above.iter().zip(0..).all(|(cell, n)| cell.parse() == Ok(n));
    ensure!(
        numbers == 0 || (numbers == above.len() && !counts_up),
        "line {} may be column names or data; say which with --header yes or --header no",
        first.line
    );
    Ok(numbers == 0)
}
