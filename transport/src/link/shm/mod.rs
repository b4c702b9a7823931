//! Links through shared memory: a ring each way in one sealed memfd.
//!
//! Two nodes are on one host if, and only if, a descriptor passes between them. The memory has no
//! name in any file system, so a crash leaves nothing behind and the size of `/dev/shm` is moot.

mod handoff;
mod memory;
#[cfg(test)]
mod model;
mod ring;
mod segment;

use std::io;
use std::sync::Arc;
use std::task::Waker;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub(crate) use self::handoff::{Offer, dial, listen};
use self::ring::{Reader, Writer};
use self::segment::{Half, Segment};
use super::{Link, Sleep};
use crate::doorbell::Doorbell;

/// A ring of this size stays in cache, and lets a writer run well ahead of its reader.
const LARGEST_RING: usize = 512 << 10;
/// What a link gets even when the budget is spent.
const SMALLEST_RING: usize = 16 << 10;
/// Ring memory that one node maps, over all of its links.
const BUDGET: usize = 32 << 20;

/// What is left of a node's shared memory.
#[derive(Clone)]
pub(crate) struct Budget(Arc<Semaphore>);

impl Budget {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(BUDGET)))
    }

    /// A ring size that leaves room for a link to each of `neighbours`, twice over.
    fn ring_bytes(&self, neighbours: usize) -> usize {
        let share = (BUDGET / (4 * neighbours.max(1))).min(self.0.available_permits() / 4);
        1 << share.clamp(SMALLEST_RING, LARGEST_RING).ilog2()
    }

    fn charge(&self, ring_bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.0.clone().try_acquire_many_owned(2 * ring_bytes as u32).ok()
    }
}

pub(crate) struct ShmLink {
    writer: Writer<Half>,
    reader: Reader<Half>,
    peer_bell: Doorbell,
    _charge: Option<OwnedSemaphorePermit>,
}

impl ShmLink {
    fn new(segment: Segment, dialled: bool, peer_bell: Doorbell, budget: &Budget) -> Self {
        let charge = budget.charge(segment.ring_bytes());
        let [first, second] = segment.halves();
        let (outgoing, incoming) = if dialled { (first, second) } else { (second, first) };
        Self {
            writer: Writer::new(outgoing),
            reader: Reader::new(incoming),
            peer_bell,
            _charge: charge,
        }
    }
}

impl Link for ShmLink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writer.write(bytes, || self.peer_bell.ring())
    }

    fn flush(&mut self) -> io::Result<bool> {
        Ok(self.writer.flush(|| self.peer_bell.ring()))
    }

    fn peek(&mut self) -> io::Result<&[u8]> {
        self.reader.peek()
    }

    fn consume(&mut self, count: usize) {
        self.reader.consume(count, || self.peer_bell.ring());
    }

    fn prepare_to_sleep(&mut self, _: &Waker) -> Sleep<'_> {
        if self.reader.may_sleep() && self.writer.may_sleep() {
            Sleep::UntilWoken
        } else {
            Sleep::NotNow
        }
    }
}

impl Drop for ShmLink {
    fn drop(&mut self) {
        self.writer.close();
        self.reader.close();
        self.peer_bell.ring();
    }
}
