//! What a column holds, judged from counts of its cells. Sites add theirs up and so judge alike.

use bytemuck::{Pod, Zeroable};

use super::schema::Kind;

/// A file's column with no more different values than this may be using its numbers as codes.
pub const FEW_VALUES: u64 = 12;
/// With more different values than this, numbers are quantities and texts are not a few remarks.
pub const MANY_VALUES: u64 = 30;
/// A file's column of quantities may have this many different words for a gap.
const GAP_WORDS: u64 = 3;
/// Text that occurs this often is hardly a typo.
pub const RECURRING: usize = 3;

/// Counts of one column's cells. Gaps are in none of them.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Tally {
    /// The files that have a value in this column.
    pub files: u64,
    /// The files for which `--categorical` names it.
    pub declared: u64,
    pub numbers: u64,
    /// The numbers that are 0 or 1.
    pub bits: u64,
    pub booleans: u64,
    pub dates: u64,
    /// The cells that are none of the above.
    pub texts: u64,
    /// The texts that are not [`RECURRING`].
    pub rare_texts: u64,
    /// The cells whose value occurs nowhere else in their file. It is 0 if all are numbers.
    pub unique: u64,
    /// Counted up to one more than [`MANY_VALUES`].
    pub different_numbers: u64,
    pub different_texts: u64,
}

impl Tally {
    /// The column's kind, or else why it is no feature. Cells that do not fit the kind are typos,
    /// which are refused when the column is encoded.
    pub fn kind(&self) -> Result<Kind, &'static str> {
        let Self { files, numbers, bits, booleans, dates, texts, .. } = *self;
        let filled = numbers + booleans + dates + texts;
        let is_most = |cells: u64| 2 * cells > filled;
        let texts_recur = 2 * self.rare_texts < texts && 20 * texts >= filled;
        let has_few_numbers = self.different_numbers <= FEW_VALUES * files;
        let has_many_numbers = self.different_numbers > MANY_VALUES * files;
        let has_few_texts = self.different_texts <= GAP_WORDS * files;
        // As doors "2" and "5 or more", boats "13" and "D", or tickets "17599" and "PC 17601".
        let are_codes = (texts_recur && (has_few_numbers || !(has_many_numbers || has_few_texts)))
            || (!has_few_texts && self.different_texts > 20 && 10 * texts >= filled);
        // Measurements stay measurements, even if most cells say "not taken".
        let are_measurements = !has_few_numbers && has_few_texts;
        let are_names = (is_most(self.unique) && self.unique > 3)
            || (is_most(self.different_texts) && self.different_texts > MANY_VALUES * files);
        if filled == 0 {
            Err("has no values")
        } else if self.declared > 0 {
            Ok(Kind::Category)
        } else if booleans > 0 && bits == numbers && is_most(booleans + bits) && !texts_recur {
            Ok(Kind::Boolean)
        } else if is_most(dates) {
            Ok(Kind::Date)
        } else if (2 * numbers >= filled || are_measurements) && !are_codes {
            Ok(Kind::Number)
        } else if are_names {
            Err("holds names, identifiers or free text")
        } else {
            Ok(Kind::Category)
        }
    }
}
