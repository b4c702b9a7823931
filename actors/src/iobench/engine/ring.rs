//! io_uring, driven directly: one `submit` is one `io_uring_enter`.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use io_uring::{IoUring, Probe, opcode, types};

use super::{Completion, Direction, Queue, Request};

pub struct Ring {
    ring: IoUring,
    file: Arc<File>,
    direction: Direction,
    /// The requests that the kernel may be using, by their `user_data`.
    slots: Vec<Option<Request>>,
    free_slots: Vec<usize>,
}

/// Makes each system call that a ring needs, since a filter may forbid any one of them.
pub fn probe() -> io::Result<()> {
    let ring = IoUring::new(1)?;
    let mut operations = Probe::new();
    ring.submitter().register_probe(&mut operations)?;
    if !operations.is_supported(opcode::Read::CODE) {
        return Err(io::ErrorKind::Unsupported.into());
    }
    ring.submit().map(drop)
}

impl Ring {
    pub fn new(file: Arc<File>, direction: Direction, depth: usize) -> io::Result<Self> {
        // From Linux 5.19, completions need not interrupt this thread. Deferring them altogether is
        // slower: the kernel then hands them over 20 at a time, which breaks up the batches.
        let cooperative = IoUring::builder().setup_coop_taskrun().build(depth as u32);
        let ring = cooperative.or_else(|_| IoUring::new(depth as u32))?;
        let slots = (0..depth).map(|_| None).collect();
        Ok(Self { ring, file, direction, slots, free_slots: (0..depth).collect() })
    }
}

impl Queue for Ring {
    fn push(&mut self, request: Request) -> io::Result<()> {
        let slot = self.free_slots.pop().ok_or_else(|| io::Error::other("the queue is full"))?;
        let request = self.slots[slot].insert(request);
        let (file, offset) = (types::Fd(self.file.as_raw_fd()), request.offset);
        let (address, len) = (request.bytes().as_mut_ptr(), request.len as u32);
        let entry = match self.direction {
            Direction::Read => opcode::Read::new(file, address, len).offset(offset).build(),
            Direction::Write => opcode::Write::new(file, address, len).offset(offset).build(),
        };
        // SAFETY: the buffer stays untouched in `slots` until `pop` sees its completion, and `drop`
        // waits for that or leaks it. The file is open for as long as `self` lives.
        let pushed = unsafe { self.ring.submission().push(&entry.user_data(slot as u64)) };
        pushed.map_err(|full| {
            self.slots[slot] = None;
            self.free_slots.push(slot);
            io::Error::other(full)
        })
    }

    fn submit(&mut self, ready: usize) -> io::Result<()> {
        // A signal can end the call early, with or without an error.
        loop {
            match self.ring.submit_and_wait(ready) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ if self.ring.submission().is_empty() && self.ring.completion().len() >= ready => {
                    return Ok(());
                }
                _ => {}
            }
        }
    }

    fn pop(&mut self) -> Option<Completion> {
        let entry = self.ring.completion().next()?;
        let slot = entry.user_data() as usize;
        self.free_slots.push(slot);
        let moved = usize::try_from(entry.result());
        Some((
            self.slots[slot].take()?,
            moved.map_err(|_| io::Error::from_raw_os_error(-entry.result())),
        ))
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        let in_flight = self.slots.len() - self.free_slots.len();
        if in_flight > 0 && self.submit(in_flight).is_err() {
            // The kernel may still write to these buffers.
            std::mem::forget(std::mem::take(&mut self.slots));
        }
    }
}
