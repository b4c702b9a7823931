//! What the two ends of a ring share. The model checker stands in for it through two traits.

use std::ops::Range;
use std::sync::atomic::{self, AtomicU64, Ordering};

pub(super) const LINE_BYTES: usize = 64;
const INLINE_WORDS: usize = 7;
pub(super) const INLINE_BYTES: usize = 8 * INLINE_WORDS;

/// What a ring needs of an [`AtomicU64`].
pub(super) trait Word {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
    fn swap(&self, value: u64, order: Ordering) -> u64;
    fn fence(order: Ordering);
}

impl Word for AtomicU64 {
    #[inline(always)]
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    #[inline(always)]
    fn store(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }

    #[inline(always)]
    fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.swap(value, order)
    }

    #[inline(always)]
    fn fence(order: Ordering) {
        atomic::fence(order);
    }
}

/// A word with a pair of cache lines to itself, since CPUs fetch lines in pairs.
#[derive(Default)]
#[repr(C, align(128))]
pub(super) struct Lone<W>(pub W);

#[derive(Default)]
#[repr(C)]
pub(super) struct Control<W> {
    /// The number of records that the reader is done with.
    pub consumed: Lone<W>,
    pub reader_asleep: Lone<W>,
    pub writer_asleep: Lone<W>,
    pub closed: Lone<W>,
}

/// The start of one record.
#[derive(Default)]
#[repr(C, align(128))]
pub(super) struct Cell<W> {
    /// The record's number from 1 (32 bits), its inline length (8) and its bulk length (24).
    pub stamp: W,
    pub inline: [W; INLINE_WORDS],
}

/// One end's handle on the memory of a ring. Both counts are powers of two.
pub(super) trait Memory {
    type Word: Word;

    fn control(&self) -> &Control<Self::Word>;
    fn cells(&self) -> &[Cell<Self::Word>];
    fn bulk_bytes(&self) -> usize;
    /// Copies into bulk memory that the reader has handed back.
    fn fill(&mut self, at: usize, bytes: &[u8]);
    /// Bulk memory that the writer has published.
    fn view(&mut self, range: Range<usize>) -> &[u8];

    fn cell(&self, record: u64) -> &Cell<Self::Word> {
        &self.cells()[record as usize & (self.cells().len() - 1)]
    }

    fn offset(&self, position: u64) -> usize {
        position as usize & (self.bulk_bytes() - 1)
    }
}
