//! tokio-uring: a task for each request. The runtime submits when it runs out of tasks to poll.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::rc::Rc;
use std::{io, iter};

use tokio::task::JoinSet;
use tokio_uring::Runtime;
use tokio_uring::buf::{IoBuf, IoBufMut};
use tokio_uring::fs::File;

use super::{Completion, Direction, Queue, Request};

pub struct TokioRing {
    file: Rc<File>,
    direction: Direction,
    pushed: Vec<Request>,
    tasks: JoinSet<Completion>,
    ended: VecDeque<Completion>,
    /// Last, so that it outlives the tasks and the file.
    runtime: Runtime,
}

impl TokioRing {
    pub fn new(file: &std::fs::File, direction: Direction, depth: usize) -> io::Result<Self> {
        Ok(Self {
            runtime: Runtime::new(tokio_uring::builder().entries(depth as u32))?,
            file: Rc::new(File::from_std(file.try_clone()?)),
            direction,
            pushed: Vec::new(),
            tasks: JoinSet::new(),
            ended: VecDeque::new(),
        })
    }
}

async fn transfer(file: Rc<File>, direction: Direction, request: Request) -> Completion {
    let offset = request.offset;
    let (moved, request) = match direction {
        Direction::Read => file.read_at(request, offset).await,
        Direction::Write => file.write_at(request, offset).submit().await,
    };
    (request, moved)
}

impl Queue for TokioRing {
    fn push(&mut self, request: Request) -> io::Result<()> {
        self.pushed.push(request);
        Ok(())
    }

    fn submit(&mut self, ready: usize) -> io::Result<()> {
        self.runtime.block_on(async {
            for request in self.pushed.drain(..) {
                self.tasks.spawn_local(transfer(Rc::clone(&self.file), self.direction, request));
            }
            while self.ended.len() < ready
                && let Some(ended) = self.tasks.join_next().await
            {
                self.ended.push_back(ended?);
            }
            for ended in iter::from_fn(|| self.tasks.try_join_next()) {
                self.ended.push_back(ended?);
            }
            Ok(())
        })
    }

    fn pop(&mut self) -> Option<Completion> {
        self.ended.pop_front()
    }
}

impl Drop for TokioRing {
    fn drop(&mut self) {
        self.runtime.block_on(async { while self.tasks.join_next().await.is_some() {} });
    }
}

// SAFETY: the bytes are in a mapping, so they stay put when the request moves. `len` of them are
// initialised: the slice that both methods take would panic otherwise.
unsafe impl IoBuf for Request {
    fn stable_ptr(&self) -> *const u8 {
        self.buffer[..self.len].as_ptr()
    }

    fn bytes_init(&self) -> usize {
        self.len
    }

    fn bytes_total(&self) -> usize {
        self.len
    }
}

// SAFETY: as for `IoBuf`, and the request is the only owner of its bytes.
unsafe impl IoBufMut for Request {
    fn stable_mut_ptr(&mut self) -> *mut u8 {
        self.bytes().as_mut_ptr()
    }

    unsafe fn set_init(&mut self, _: usize) {}
}
