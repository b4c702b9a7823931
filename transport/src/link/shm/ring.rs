//! A byte stream from one writer to one reader, through memory that both see.
//!
//! The stream is cut into records. Each has a cell of one cache line, which holds its stamp and its
//! first few bytes, so a small message costs one cache miss. The rest of a record lies in a ring of
//! bulk bytes, where the reader uses it in place.
//!
//! These orderings carry the protocol, and the `model` tests check each:
//! - a stamp is stored with `Release` and loaded with `Acquire`, which publishes its record;
//! - so is the count of records consumed, which hands their memory back;
//! - so is the closed flag, so that a reader that sees it has seen the last record;
//! - a sleeper sets its flag and looks again, a waker makes its change and looks at the flag, and
//!   each has a `SeqCst` fence in between. So at least one of the two sees the other. A writer puts
//!   its fence off until it flushes, which it does before it sleeps or ends a call.

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering;

use super::memory::{INLINE_BYTES, LINE_BYTES, Lone, Memory, Word};
use crate::link::closed;

/// The reader starts on a record while the writer fills the next, so smaller ones overlap better;
/// but each costs a cache miss and a fence.
const MAX_RECORD_BYTES: usize = 32 << 10;

fn wake_if_asleep(flag: &Lone<impl Word>, ring: impl FnOnce()) {
    if flag.0.load(Ordering::Relaxed) != 0 && flag.0.swap(0, Ordering::Relaxed) != 0 {
        ring();
    }
}

fn announce_sleep<W: Word>(flag: &Lone<W>) {
    flag.0.store(1, Ordering::Relaxed);
    W::fence(Ordering::SeqCst);
}

fn close(memory: &impl Memory) {
    memory.control().closed.0.store(1, Ordering::Release);
}

fn is_closed(memory: &impl Memory) -> bool {
    memory.control().closed.0.load(Ordering::Acquire) != 0
}

pub(super) struct Writer<M> {
    memory: M,
    published: u64,
    /// The reader's count when last loaded; it is loaded again only when the ring looks full.
    consumed: u64,
    /// Where each unconsumed record's bulk bytes start, by cell.
    starts: Box<[u64]>,
    /// Where the open record's bulk bytes start.
    position: u64,
    inline: [u8; INLINE_BYTES],
    inline_len: usize,
    bulk_len: usize,
    stuck: bool,
    owes_fence: bool,
}

impl<M: Memory> Writer<M> {
    pub fn new(memory: M) -> Self {
        let starts = vec![0; memory.cells().len()].into();
        let inline = [0; INLINE_BYTES];
        Self {
            memory,
            published: 0,
            consumed: 0,
            starts,
            position: 0,
            inline,
            inline_len: 0,
            bulk_len: 0,
            stuck: false,
            owes_fence: false,
        }
    }

    #[inline]
    pub fn write(&mut self, bytes: &[u8], ring: impl FnOnce()) -> io::Result<usize> {
        let inline = self.bulk_len == 0 && self.inline_len + bytes.len() <= INLINE_BYTES;
        let at = self.memory.offset(self.position) + self.bulk_len;
        let record_room = (MAX_RECORD_BYTES - self.bulk_len).min(self.memory.bulk_bytes() - at);
        let wanted = if inline { 0 } else { bytes.len().min(record_room) };
        let mut room = self.room();
        if room.is_none_or(|room| room < wanted) {
            self.consumed = self.load_consumed();
            room = self.room();
        }
        self.stuck = room.is_none_or(|room| room == 0 && !inline);
        if self.stuck {
            self.publish(ring);
            return if is_closed(&self.memory) { Err(closed()) } else { Ok(0) };
        }
        if inline {
            self.inline[self.inline_len..][..bytes.len()].copy_from_slice(bytes);
            self.inline_len += bytes.len();
            return Ok(bytes.len());
        }
        let count = wanted.min(room.unwrap_or(0));
        self.memory.fill(at, &bytes[..count]);
        self.bulk_len += count;
        if count == record_room {
            self.publish(ring);
        }
        Ok(count)
    }

    /// Free bulk bytes, or `None` if the open record has no cell to go in.
    fn room(&self) -> Option<usize> {
        let oldest = match self.published - self.consumed {
            0 => self.position,
            unread if unread < self.starts.len() as u64 => self.starts[self.slot(self.consumed)],
            _ => return None,
        };
        Some(self.memory.bulk_bytes() - (self.position - oldest) as usize - self.bulk_len)
    }

    fn slot(&self, record: u64) -> usize {
        record as usize & (self.starts.len() - 1)
    }

    /// Clamped, so that no value from the other process can break the arithmetic above.
    fn load_consumed(&self) -> u64 {
        self.memory
            .control()
            .consumed
            .0
            .load(Ordering::Acquire)
            .clamp(self.consumed, self.published)
    }

    /// Closes the open record, if it holds anything.
    #[inline]
    fn publish(&mut self, ring: impl FnOnce()) {
        if self.inline_len + self.bulk_len == 0 {
            return;
        }
        let cell = self.memory.cell(self.published);
        let words = self.inline.as_chunks().0.iter().take(self.inline_len.div_ceil(8));
        for (word, bytes) in cell.inline.iter().zip(words) {
            word.store(u64::from_ne_bytes(*bytes), Ordering::Relaxed);
        }
        let lengths = (self.inline_len << 24 | self.bulk_len) as u64;
        cell.stamp.store((self.published + 1) << 32 | lengths, Ordering::Release);
        self.starts[self.slot(self.published)] = self.position;
        self.published += 1;
        self.position += self.bulk_len.next_multiple_of(LINE_BYTES) as u64;
        (self.inline_len, self.bulk_len) = (0, 0);
        // A fence here would wait for the cell's cache line, so it is left to `flush`.
        self.owes_fence = true;
        wake_if_asleep(&self.memory.control().reader_asleep, ring);
    }

    /// Publishes what is written, or else makes sure that the reader hears of what was published.
    /// Returns whether both are done. The caller has other work to do between the two.
    #[inline]
    pub fn flush(&mut self, ring: impl FnOnce()) -> bool {
        if self.inline_len + self.bulk_len > 0 {
            self.publish(ring);
            return false;
        }
        if std::mem::take(&mut self.owes_fence) {
            M::Word::fence(Ordering::SeqCst);
            wake_if_asleep(&self.memory.control().reader_asleep, ring);
            // Takes the next cell's cache line now, while the caller waits for its peer anyway.
            if self.published - self.consumed < self.starts.len() as u64 {
                self.memory.cell(self.published).inline[0].store(0, Ordering::Relaxed);
            }
        }
        true
    }

    /// `true` if the reader will ring when there is room, or no room is wanted.
    pub fn may_sleep(&self) -> bool {
        !self.stuck || {
            announce_sleep(&self.memory.control().writer_asleep);
            self.load_consumed() == self.consumed && !is_closed(&self.memory)
        }
    }

    /// The caller rings afterwards, whether or not the reader sleeps.
    pub fn close(&mut self) {
        self.publish(|| ());
        close(&self.memory);
    }
}

pub(super) struct Reader<M> {
    memory: M,
    consumed: u64,
    /// Where the next record's bulk bytes start.
    position: u64,
    inline: [u8; INLINE_BYTES],
    /// What is left of the current record.
    inline_left: Range<usize>,
    bulk_left: Range<usize>,
    starved: bool,
}

impl<M: Memory> Reader<M> {
    pub fn new(memory: M) -> Self {
        let inline = [0; INLINE_BYTES];
        Self {
            memory,
            consumed: 0,
            position: 0,
            inline,
            inline_left: 0..0,
            bulk_left: 0..0,
            starved: false,
        }
    }

    #[inline]
    pub fn peek(&mut self) -> io::Result<&[u8]> {
        if self.inline_left.is_empty() && self.bulk_left.is_empty() {
            // In this order: whatever was published before the close is then seen.
            let was_closed = is_closed(&self.memory);
            let stamp = self.next_stamp();
            self.starved = stamp.is_none();
            match stamp {
                Some(stamp) => self.open_record(stamp)?,
                None if was_closed => return Err(closed()),
                None => return Ok(&[]),
            }
        }
        if self.inline_left.is_empty() {
            Ok(self.memory.view(self.bulk_left.clone()))
        } else {
            Ok(&self.inline[self.inline_left.clone()])
        }
    }

    fn next_stamp(&self) -> Option<u64> {
        let stamp = self.memory.cell(self.consumed).stamp.load(Ordering::Acquire);
        // A lap has far fewer than 2^32 records, so an old stamp never passes for a new one.
        ((stamp >> 32) as u32 == (self.consumed + 1) as u32).then_some(stamp)
    }

    #[inline]
    fn open_record(&mut self, stamp: u64) -> io::Result<()> {
        let (inline_len, bulk_len) = ((stamp >> 24) as u8 as usize, stamp as usize & 0xff_ffff);
        let at = self.memory.offset(self.position);
        if inline_len > INLINE_BYTES || at + bulk_len > self.memory.bulk_bytes() {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "its shared memory is damaged"));
        }
        let words = self.inline.as_chunks_mut().0.iter_mut().take(inline_len.div_ceil(8));
        for (bytes, word) in words.zip(&self.memory.cell(self.consumed).inline) {
            *bytes = word.load(Ordering::Relaxed).to_ne_bytes();
        }
        (self.inline_left, self.bulk_left) = (0..inline_len, at..at + bulk_len);
        self.position += bulk_len.next_multiple_of(LINE_BYTES) as u64;
        Ok(())
    }

    #[inline]
    pub fn consume(&mut self, count: usize, ring: impl FnOnce()) {
        let left =
            if self.inline_left.is_empty() { &mut self.bulk_left } else { &mut self.inline_left };
        left.start += count;
        if count > 0 && self.inline_left.is_empty() && self.bulk_left.is_empty() {
            self.consumed += 1;
            let control = self.memory.control();
            control.consumed.0.store(self.consumed, Ordering::Release);
            M::Word::fence(Ordering::SeqCst);
            wake_if_asleep(&control.writer_asleep, ring);
        }
    }

    /// `true` if the writer will ring when there are bytes, or none are wanted.
    pub fn may_sleep(&self) -> bool {
        !self.starved || {
            announce_sleep(&self.memory.control().reader_asleep);
            self.next_stamp().is_none() && !is_closed(&self.memory)
        }
    }

    /// The caller rings afterwards, whether or not the writer sleeps.
    pub fn close(&mut self) {
        close(&self.memory);
    }
}
