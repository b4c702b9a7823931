//! Sets of CPU ids, in the kernel's two spellings.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// One more than the highest CPU id. It is the most that a Linux kernel can be built for.
pub(super) const MAX_CPUS: usize = 8192;

/// A set of logical CPUs. It reads and prints as `0-3,8`, and serializes as a sorted array.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CpuSet(BTreeSet<usize>);

impl CpuSet {
    /// Parses a sysfs mask: 32-bit hexadecimal words, the highest first, with commas between.
    pub(super) fn from_mask(text: &str) -> Option<Self> {
        let words = text.rsplit(',').map(|word| u32::from_str_radix(word, 16).ok());
        Some(Self::from_words(&words.collect::<Option<Vec<u32>>>()?))
    }

    /// The bits that are set in `words`, lowest word first.
    pub(super) fn from_words<Word: Copy + Into<u64>>(words: &[Word]) -> Self {
        let bits = 8 * size_of::<Word>();
        (0..MAX_CPUS.min(words.len() * bits))
            .filter(|cpu| (words[cpu / bits].into() >> (cpu % bits)) & 1 == 1)
            .collect()
    }

    /// The ids, ascending.
    pub fn iter(&self) -> impl Iterator<Item = usize> + '_ {
        self.0.iter().copied()
    }

    /// The lowest id.
    pub fn first(&self) -> Option<usize> {
        self.0.first().copied()
    }

    /// How many CPUs there are.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether `cpu` is one of them.
    pub fn contains(&self, cpu: usize) -> bool {
        self.0.contains(&cpu)
    }

    /// Takes `cpu` out, and says whether it was there.
    pub(super) fn remove(&mut self, cpu: usize) -> bool {
        self.0.remove(&cpu)
    }

    /// Whether all of these are in `other`.
    pub fn is_subset(&self, other: &Self) -> bool {
        self.0.is_subset(&other.0)
    }

    /// Whether any of these is in `other`.
    pub fn overlaps(&self, other: &Self) -> bool {
        !self.0.is_disjoint(&other.0)
    }

    /// Those that are also in `other`.
    pub fn within(&self, other: &Self) -> Self {
        Self(&self.0 & &other.0)
    }

    /// Those that are not in `other`.
    pub fn without(&self, other: &Self) -> Self {
        Self(&self.0 - &other.0)
    }

    /// The set as part of a sentence: `CPU 3`, `CPUs 0-3` or `no CPUs`.
    pub fn phrase(&self) -> String {
        match self.len() {
            0 => "no CPUs".to_owned(),
            1 => format!("CPU {self}"),
            _ => format!("CPUs {self}"),
        }
    }
}

impl FromIterator<usize> for CpuSet {
    fn from_iter<I: IntoIterator<Item = usize>>(cpus: I) -> Self {
        Self(cpus.into_iter().collect())
    }
}

/// The union of several sets.
impl<'a> FromIterator<&'a CpuSet> for CpuSet {
    fn from_iter<I: IntoIterator<Item = &'a CpuSet>>(sets: I) -> Self {
        sets.into_iter().flat_map(CpuSet::iter).collect()
    }
}

/// Parses a list that names at least one CPU.
impl FromStr for CpuSet {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut cpus = BTreeSet::new();
        for item in text.split(',') {
            let (low, high) = item.split_once('-').unwrap_or((item, item));
            let (low, high) = (parse_id(low, item)?, parse_id(high, item)?);
            if low > high {
                return Err(format!("the range {low}-{high} descends; write {high}-{low}"));
            }
            cpus.extend(low..=high);
        }
        Ok(Self(cpus))
    }
}

fn parse_id(digits: &str, item: &str) -> Result<usize, String> {
    let digits = digits.trim();
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(format!("{:?} is neither a CPU id nor a range such as 4-7", item.trim()));
    }
    let id = digits.parse().ok().filter(|id| *id < MAX_CPUS);
    id.ok_or_else(|| format!("CPU {digits} is past the highest id, {}", MAX_CPUS - 1))
}

impl fmt::Display for CpuSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus: Vec<usize> = self.iter().collect();
        let runs = cpus.chunk_by(|cpu, next| cpu + 1 == *next).map(|run| match run {
            [low, .., high] => format!("{low}-{high}"),
            _ => run[0].to_string(),
        });
        formatter.pad(&runs.collect::<Vec<_>>().join(","))
    }
}

impl fmt::Debug for CpuSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "[{self}]")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::testing::{cpus, mutations};

    #[test]
    fn lists_print_in_their_shortest_form() {
        assert_eq!(cpus("8, 0 - 2,3,10,11").to_string(), "0-3,8,10-11");
        assert_eq!(CpuSet::default().phrase(), "no CPUs");
    }

    #[test]
    fn masks_start_with_their_highest_word() {
        assert_eq!(CpuSet::from_mask("1,00000000,80000005"), Some(cpus("0,2,31,64")));
        assert_eq!(CpuSet::from_mask("0-3"), None);
    }

    #[test]
    fn a_huge_range_is_refused_before_it_is_expanded() {
        assert_eq!(cpus("0-8191").len(), MAX_CPUS);
        for text in ["8192", "0-99999999999", "0-99999999999999999999999"] {
            assert!(text.parse::<CpuSet>().unwrap_err().contains("highest id"));
        }
    }

    #[test]
    fn whatever_parses_survives_printing() {
        for text in mutations("0-3,8,10-11,000000ff") {
            CpuSet::from_mask(&text);
            if let Ok(set) = text.parse::<CpuSet>() {
                assert_eq!(set.to_string().parse(), Ok(set));
            }
        }
    }
}
