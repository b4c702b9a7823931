//! `pread` and `pwrite`. They block, so a queue of depth n is n helper threads.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{Completion, Direction, Queue, Request};

pub struct Pool {
    shared: Arc<Requests>,
    pushed: Vec<Request>,
    helpers: Vec<JoinHandle<()>>,
}

struct Requests {
    file: Arc<File>,
    direction: Direction,
    state: Mutex<State>,
    submitted: Condvar,
    enough_ended: Condvar,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Request>,
    ended: VecDeque<Completion>,
    wanted: usize,
    closed: bool,
}

impl Pool {
    pub fn new(file: Arc<File>, direction: Direction, depth: usize) -> io::Result<Self> {
        let shared = Arc::new(Requests {
            file,
            direction,
            state: Mutex::default(),
            submitted: Condvar::new(),
            enough_ended: Condvar::new(),
        });
        let mut pool = Self { shared, pushed: Vec::new(), helpers: Vec::new() };
        // One request at a time needs no helper.
        for _ in 0..if depth > 1 { depth } else { 0 } {
            let shared = Arc::clone(&pool.shared);
            let thread = thread::Builder::new().name("iobench-pread".into()).stack_size(128 << 10);
            pool.helpers.push(thread.spawn(move || shared.serve())?);
        }
        Ok(pool)
    }
}

impl Requests {
    fn serve(&self) {
        let mut state = self.state.lock();
        while !state.closed {
            let Some(request) = state.waiting.pop_front() else {
                self.submitted.wait(&mut state);
                continue;
            };
            let ended = MutexGuard::unlocked(&mut state, || self.transfer(request));
            state.ended.push_back(ended);
            if state.ended.len() >= state.wanted {
                self.enough_ended.notify_one();
            }
        }
    }

    fn transfer(&self, mut request: Request) -> Completion {
        let moved = request.finish(&self.file, self.direction, 0).map(|()| request.len);
        (request, moved)
    }
}

impl Queue for Pool {
    fn push(&mut self, request: Request) -> io::Result<()> {
        self.pushed.push(request);
        Ok(())
    }

    fn submit(&mut self, ready: usize) -> io::Result<()> {
        let mut state = self.shared.state.lock();
        for request in self.pushed.drain(..) {
            if self.helpers.is_empty() {
                state.ended.push_back(self.shared.transfer(request));
            } else {
                state.waiting.push_back(request);
                self.shared.submitted.notify_one();
            }
        }
        state.wanted = ready;
        self.shared.enough_ended.wait_while(&mut state, |state| state.ended.len() < ready);
        Ok(())
    }

    fn pop(&mut self) -> Option<Completion> {
        self.shared.state.lock().ended.pop_front()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.state.lock().closed = true;
        self.shared.submitted.notify_all();
        for helper in self.helpers.drain(..) {
            let _ = helper.join();
        }
    }
}
