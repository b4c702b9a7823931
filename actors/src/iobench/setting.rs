//! One point of the search space, and its name.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{SweepError, refuse};
use crate::units::parse_size;

/// Which way the data moves.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    /// From the file into memory.
    Read,
    /// From memory into the file.
    Write,
}

impl fmt::Display for Direction {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Read => "read",
            Self::Write => "write",
        })
    }
}

/// A number of bytes that remembers how it was typed, since log names keep the spelling.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Size {
    bytes: u64,
    spelling: String,
}

impl Size {
    /// The number of bytes.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

impl From<u64> for Size {
    fn from(bytes: u64) -> Self {
        Self { bytes, spelling: bytes.to_string() }
    }
}

/// Takes digits with an optional `K`, `M` or `G` (powers of 1024), above 0.
impl FromStr for Size {
    type Err = SweepError;

    fn from_str(text: &str) -> Result<Self, SweepError> {
        match parse_size(text).map_err(SweepError::Refused)? {
            0 => refuse!("{text:?} is no size to move; it must be above 0"),
            _ if text.len() > 32 => refuse!("{text:?} is longer than 32 characters"),
            bytes => Ok(Self { bytes, spelling: text.to_owned() }),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.spelling)
    }
}

/// How one run issues its I/O. The default is one request of 1 MiB at a time.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Setting {
    /// Bytes in a request. The last one of a slice may be shorter.
    pub block_size: Size,
    /// The most requests that one I/O thread has in flight.
    pub queue_depth: u32,
    /// Refill the queue whenever a request ends, instead of waiting for the whole batch.
    pub overlap_events: bool,
    /// I/O threads that share a worker's transfer, each with an equal slice and a queue.
    pub io_parallel: u32,
    /// Make a submit call for each request, instead of one for each batch.
    pub single_submit: bool,
    /// Workers that start together and each move the whole transfer size.
    pub threads: u32,
}

impl Default for Setting {
    fn default() -> Self {
        Self {
            block_size: Size { bytes: 1 << 20, spelling: "1M".to_owned() },
            queue_depth: 1,
            overlap_events: false,
            io_parallel: 1,
            single_submit: false,
            threads: 1,
        }
    }
}

impl Setting {
    /// The name of DeepSpeed's log for this setting, such as
    /// `read_block_overlap_t1_p8_d32_bs256K.txt`.
    pub fn log_name(&self, direction: Direction) -> String {
        format!("{direction}_{self}.txt")
    }

    /// The reverse of [`Setting::log_name`]. It also reads the names that `ds_nvme_tune` gives, such
    /// as `read_block_overlap_ftd1_d32_bs256K_p8.txt`.
    pub fn from_log_name(name: &str) -> Option<(Direction, Self)> {
        let fields: Vec<_> = name.strip_suffix(".txt")?.split('_').collect();
        let [direction, submit, overlap, threads, ref rest @ ..] = fields[..] else { return None };
        let (threads, parallel, depth, block) = match (threads.strip_prefix("ftd"), rest) {
            (Some(folders), &[depth, block, parallel]) => (folders, parallel, depth, block),
            (None, &[parallel, depth, block]) => {
                (threads.strip_prefix('t')?, parallel, depth, block)
            }
            _ => return None,
        };
        let switch = |field, on, off| (field == on || field == off).then_some(field == on);
        let count = |field: &str, letter| field.strip_prefix(letter)?.parse().ok();
        let setting = Self {
            block_size: block.strip_prefix("bs")?.parse().ok()?,
            queue_depth: count(depth, 'd')?,
            overlap_events: switch(overlap, "overlap", "sequential")?,
            io_parallel: count(parallel, 'p')?,
            single_submit: switch(submit, "single", "block")?,
            threads: threads.parse().ok()?,
        };
        let reads = switch(direction, "read", "write")?;
        Some((if reads { Direction::Read } else { Direction::Write }, setting))
    }

    /// What the setting means, however its block size is spelled. It sorts as DeepSpeed's summary
    /// does.
    #[doc(hidden)] // The library exports this type, and this order is no promise.
    pub fn key(&self) -> impl Ord + Copy + use<> {
        let Self { single_submit, overlap_events, threads, io_parallel, queue_depth, .. } = *self;
        (single_submit, !overlap_events, threads, io_parallel, queue_depth, self.block_size.bytes)
    }

    /// `single_submit` and `overlap_events`, as the names of logs spell them.
    pub(super) fn switch_names(&self) -> (&'static str, &'static str) {
        let submit = if self.single_submit { "single" } else { "block" };
        (submit, if self.overlap_events { "overlap" } else { "sequential" })
    }

    /// I/O threads in all.
    pub(super) fn lanes(&self) -> u64 {
        u64::from(self.threads) * u64::from(self.io_parallel)
    }
}

/// As in a log's name: `block_overlap_t1_p8_d32_bs256K`.
impl fmt::Display for Setting {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { threads, io_parallel, queue_depth, block_size, .. } = self;
        let (submit, overlap) = self.switch_names();
        write!(
            formatter,
            "{submit}_{overlap}_t{threads}_p{io_parallel}_d{queue_depth}_bs{block_size}"
        )
    }
}
