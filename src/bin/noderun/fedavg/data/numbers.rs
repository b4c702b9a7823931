//! Numbers in a CSV file, whose decimal mark may be a point or a comma.

use anyhow::{Result, bail};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Decimal {
    Point,
    Comma,
}

impl Decimal {
    /// The decimal mark, and the one that then sets off thousands.
    fn marks(self) -> (char, char) {
        if self == Self::Point { ('.', ',') } else { (',', '.') }
    }
}

/// Finite, and small enough that sums of squares are too.
pub fn is_usable(value: f64) -> bool {
    value.abs() <= f32::MAX.into()
}

/// Whether a cell is a number under either decimal mark.
pub fn looks_numeric(cell: &str) -> bool {
    [Decimal::Point, Decimal::Comma].into_iter().any(|mark| parse(cell, mark).is_some())
}

fn parse(cell: &str, decimal: Decimal) -> Option<f64> {
    let (mark, grouping) = decimal.marks();
    let value = match cell.parse() {
        Ok(value) if decimal == Decimal::Point || !cell.contains('.') => value,
        _ => {
            let cell = cell.replace('−', "-");
            let (whole, fraction) = cell.split_once(mark).unwrap_or((&cell, ""));
            let separators = [grouping, ' ', '\u{a0}', '\u{202f}'];
            let well_grouped = !whole.contains(separators) || is_grouped(whole, &separators);
            if !well_grouped || fraction.contains(separators) {
                return None;
            }
            cell.replace(separators, "").replace(mark, ".").parse().ok()?
        }
    };
    is_usable(value).then_some(value)
}

/// Whether this is a whole number with its thousands set off, as `12,345`.
fn is_grouped(text: &str, separators: &[char]) -> bool {
    let mut groups = text.trim_start_matches(['-', '+', '−']).split(separators);
    let digits = |group: &str| group.bytes().all(|byte| byte.is_ascii_digit());
    let first = groups.next().unwrap_or_default();
    (1..=3).contains(&first.len())
        && digits(first)
        && !first.starts_with('0')
        && groups.all(|group| group.len() == 3 && digits(group))
}

/// Reads a file's numbers under one decimal mark.
pub struct Reader(Decimal);

impl Reader {
    /// Takes the mark from the first of `cells` that only one mark explains. Where none does, a
    /// cell such as `1,234` could be either, and is an error.
    pub fn for_cells(cells: impl Iterator<Item = (u64, String)>, separator: u8) -> Result<Self> {
        let mut doubtful = None;
        for (line, cell) in cells {
            match (parse(&cell, Decimal::Point), parse(&cell, Decimal::Comma)) {
                (Some(_), None) => return Ok(Self(Decimal::Point)),
                (None, Some(_)) => return Ok(Self(Decimal::Comma)),
                // Outside files with semicolons, nobody means a thousand by 1.234.
                (a, b) if a != b && (separator == b';' || cell.contains(',')) => {
                    doubtful.get_or_insert((line, cell));
                }
                _ => {}
            }
        }
        let Some((line, cell)) = doubtful else { return Ok(Self(Decimal::Point)) };
        bail!(
            "line {line}: {cell:?} may have decimals or thousands; name the decimal mark with \
             --decimal point or --decimal comma"
        )
    }

    pub fn with_mark(decimal: Decimal) -> Self {
        Self(decimal)
    }

    pub fn number(&self, cell: &str) -> Result<f64> {
        match parse(cell, self.0) {
            Some(value) => Ok(value),
            None if looks_numeric(cell) => {
                bail!(
                    "{cell:?} is not a number with the file's decimal mark {:?}",
                    self.0.marks().0
                )
            }
            None => bail!(
                "{:?} is not a finite number; correct it, or leave the column out with \
                 --ignore-columns (or name it with --label or --client-column)",
                cell.chars().take(40).collect::<String>()
            ),
        }
    }
}
