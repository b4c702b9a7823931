//! Tables for the terminal, and cells for spreadsheets.

use std::borrow::Cow;
use std::fmt::{self, Display};

use comfy_table::{CellAlignment, LineStyle, TableStyle};

use super::printable;

/// A borderless table with a rule under its header. Columns of numbers are aligned right.
pub struct Table(comfy_table::Table);

impl Table {
    pub fn new(header: impl IntoIterator<Item: Display>) -> Self {
        let mut table = comfy_table::Table::new();
        table.load_style(TableStyle::new().header_separator(LineStyle::none().fill('─')));
        table.set_header(cells(header));
        Self(table)
    }

    pub fn row(&mut self, row: impl IntoIterator<Item: Display>) -> &mut Self {
        self.0.add_row(cells(row));
        self
    }
}

impl Display for Table {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = self.0.clone();
        for (index, column) in table.column_iter_mut().enumerate() {
            column.set_padding((if index == 0 { 0 } else { 2 }, 0));
            let mut cells = self.0.column_cells_iter(index).flatten();
            if cells.all(|cell| is_number_or_blank(&cell.content())) {
                column.set_cell_alignment(CellAlignment::Right);
            }
        }
        formatter.write_str(&table.trim_fmt())
    }
}

fn cells(row: impl IntoIterator<Item: Display>) -> Vec<String> {
    row.into_iter().map(|cell| printable(&cell.to_string()).into_owned()).collect()
}

fn is_number_or_blank(cell: &str) -> bool {
    let unsigned = cell.trim_start_matches(['-', '+', '±', '–']);
    unsigned.chars().next().is_none_or(|first| first.is_ascii_digit())
}

/// A user's text as a CSV cell that a spreadsheet will not run as a formula. Quoting is left to
/// the `csv` crate.
pub fn csv_text(text: &str) -> Cow<'_, str> {
    if text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']) {
        format!("'{text}").into()
    } else {
        text.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_align_right_and_text_left_without_control_characters() {
        let mut table = Table::new(["host", "GiB/s"]);
        table.row(["a\x1b", "1.5"]).row(["b", "12.5"]);
        let lines = ["host     GiB/s", "──────────────", "a\\u{1b}    1.5", "b         12.5"];
        assert_eq!(table.to_string(), lines.join("\n"));
    }

    #[test]
    fn a_formula_stays_text() {
        assert_eq!(csv_text("=1+1"), "'=1+1");
        assert_eq!(csv_text(" @SUM(A1)"), "' @SUM(A1)");
        assert_eq!(csv_text("node-1"), "node-1");
    }
}
