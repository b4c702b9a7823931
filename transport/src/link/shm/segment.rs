//! The mapped memory of one link. All of the shared-memory link's pointer work is here.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use memmap2::{MmapOptions, MmapRaw};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::memory::{Cell, Control, Memory};
use super::{LARGEST_RING, SMALLEST_RING};

const CELLS: usize = 64;
const HEAD_BYTES: usize = size_of::<Head>().next_multiple_of(4096);
/// With these, no process can truncate the file and give the other a `SIGBUS`.
const SEALS: SealFlag =
    SealFlag::F_SEAL_SHRINK.union(SealFlag::F_SEAL_GROW).union(SealFlag::F_SEAL_SEAL);

/// Nothing but atomics, so any bit pattern is valid and both processes may share a reference.
#[repr(C)]
struct Head {
    control: Control<AtomicU64>,
    cells: [Cell<AtomicU64>; CELLS],
}

/// Two halves, each a [`Head`] and then `ring_bytes` of bulk memory.
pub(super) struct Segment {
    map: Arc<MmapRaw>,
    ring_bytes: usize,
}

impl Segment {
    /// A zeroed segment, and the file to pass to the peer.
    pub fn create(ring_bytes: usize) -> io::Result<(Self, File)> {
        let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
        let file = File::from(memfd_create(c"noderun-link", flags)?);
        file.set_len(2 * (HEAD_BYTES + ring_bytes) as u64)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SEALS))?;
        Ok((Self::open(&file)?, file))
    }

    pub fn open(file: &File) -> io::Result<Self> {
        let sealed =
            SealFlag::from_bits_truncate(fcntl(file, FcntlArg::F_GET_SEALS)?).contains(SEALS);
        let ring_bytes = (file.metadata()?.len() as usize / 2).saturating_sub(HEAD_BYTES);
        let fits = (SMALLEST_RING..=LARGEST_RING).contains(&ring_bytes);
        if !(sealed && fits && ring_bytes.is_power_of_two()) {
            return Err(io::Error::other(
                "the peer's shared memory is unsealed or of a wrong size",
            ));
        }
        // Populated, or each of a link's first few hundred calls would take a page fault.
        Ok(Self { map: Arc::new(MmapOptions::new().populate().map_raw(file)?), ring_bytes })
    }

    pub fn ring_bytes(&self) -> usize {
        self.ring_bytes
    }

    pub fn halves(self) -> [Half; 2] {
        let Self { map, ring_bytes } = self;
        [0, HEAD_BYTES + ring_bytes].map(|start| Half { map: map.clone(), start, ring_bytes })
    }
}

/// The memory of one ring. Its owner is either the ring's writer or its reader, never both.
pub(super) struct Half {
    map: Arc<MmapRaw>,
    start: usize,
    ring_bytes: usize,
}

impl Half {
    fn head(&self) -> &Head {
        // SAFETY: `Segment::open` checked that the sealed file holds both halves, and `self.map`
        // keeps it mapped. `start` is a multiple of 4096, which aligns a `Head`, and both processes
        // use a `Head` only through its atomics.
        unsafe { &*self.map.as_ptr().add(self.start).cast() }
    }

    fn bulk(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.ring_bytes);
        self.map.as_mut_ptr().wrapping_add(self.start + HEAD_BYTES + range.start)
    }
}

impl Memory for Half {
    type Word = AtomicU64;

    fn control(&self) -> &Control<AtomicU64> {
        &self.head().control
    }

    fn cells(&self) -> &[Cell<AtomicU64>] {
        &self.head().cells
    }

    fn bulk_bytes(&self) -> usize {
        self.ring_bytes
    }

    fn fill(&mut self, at: usize, bytes: &[u8]) {
        let target = self.bulk(&(at..at + bytes.len()));
        // SAFETY: `bulk` checked the bounds. This process only writes to this half, so `bytes` is
        // not in it, and the ring fills only what its reader has handed back.
        unsafe { target.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    fn view(&mut self, range: Range<usize>) -> &[u8] {
        // SAFETY: `bulk` checked the bounds. The ring views only published bytes, which the writer
        // leaves alone until they are consumed; that takes `&mut`, so this borrow has ended.
        unsafe { std::slice::from_raw_parts(self.bulk(&range), range.len()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_could_shrink_is_refused() {
        let file = File::from(memfd_create(c"unsealed", MFdFlags::MFD_ALLOW_SEALING).unwrap());
        file.set_len(2 * (HEAD_BYTES + SMALLEST_RING) as u64).unwrap();
        assert!(Segment::open(&file).is_err());
        fcntl(&file, FcntlArg::F_ADD_SEALS(SEALS)).unwrap();
        assert!(Segment::open(&file).is_ok());
    }
}
