//! Non-blocking calls. They run on a thread of the group's, so they progress while the caller
//! computes.

use std::fmt;
use std::panic::{AssertUnwindSafe, Location, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use noderun_actors::profiling::Recorder;
use parking_lot::{Condvar, Mutex};

use super::Group;
use super::call::Kind;
use crate::{BufferMut, Error, Op, Result};

/// A call that has been started: [`wait`](Self::wait) for it, or `.await` it on any runtime.
/// Dropping it does not cancel the call.
#[must_use = "the call's result, and any error, are lost unless it is waited for"]
pub struct Pending<T> {
    slot: Arc<Slot<T>>,
    recorder: Arc<Recorder>,
    label: Arc<str>,
}

struct Slot<T> {
    state: Mutex<SlotState<T>>,
    filled: Condvar,
}

struct SlotState<T> {
    outcome: Option<std::thread::Result<Result<T>>>,
    waker: Option<Waker>,
}

impl<T> Slot<T> {
    fn fill(&self, outcome: std::thread::Result<Result<T>>) {
        let mut state = self.state.lock();
        state.outcome = Some(outcome);
        let waker = state.waker.take();
        drop(state);
        self.filled.notify_all();
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

impl Group {
    /// Starts an [`all_reduce`](Self::all_reduce). The buffer comes back with the result.
    ///
    /// ```
    /// noderun::local(2, |node| {
    ///     let pending = node.world().start_all_reduce(vec![1.0f32; 1000], noderun::Op::Sum);
    ///     // Compute the next layer's gradient here.
    ///     assert_eq!(pending.wait()?[0], 2.0);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), noderun::Error>(())
    /// ```
    #[track_caller]
    pub fn start_all_reduce<B: BufferMut + Send + 'static>(
        &self,
        mut buffer: B,
        op: Op,
    ) -> Pending<B> {
        self.start(move |group| group.all_reduce(&mut buffer, op).map(|()| buffer))
    }

    /// Starts a [`broadcast`](Self::broadcast). The buffer comes back with the result.
    #[track_caller]
    pub fn start_broadcast<B: BufferMut + Send + 'static>(
        &self,
        mut buffer: B,
        root: usize,
    ) -> Pending<B> {
        self.start(move |group| group.broadcast(&mut buffer, root).map(|()| buffer))
    }

    /// Starts any calls on this group, as in `start(move |group| group.all_gather(&own))`.
    ///
    /// Started calls run in order, and a blocking collective waits for them first. At most 4,096
    /// may be pending on one group. A call that `calls` itself starts on this group runs at once.
    #[track_caller]
    pub fn start<T: Send + 'static>(
        &self,
        calls: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Pending<T> {
        let slot = Arc::new(Slot {
            state: Mutex::new(SlotState { outcome: None, waker: None }),
            filled: Condvar::new(),
        });
        let (group, filled) =
            (Self { started_at: Some(Location::caller()), ..self.clone() }, slot.clone());
        let task = move || filled.fill(catch_unwind(AssertUnwindSafe(move || calls(&group))));
        if let Err(cause) = self.state.queue.push(task) {
            let error = Error::invalid(format!("cannot start a call: {cause}"));
            slot.fill(Ok(Err(self.refuse(&self.call(Kind::Start), error))));
        }
        Pending { slot, recorder: self.epoch_state().recorder().clone(), label: self.label.clone() }
    }
}

impl<T> Pending<T> {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.slot.state.lock().outcome.is_some()
    }

    /// Blocks until the call has ended, which its own deadline bounds.
    ///
    /// # Panics
    /// If the closure given to [`Group::start`] did.
    pub fn wait(self) -> Result<T> {
        let started = self.recorder.is_on().then(Instant::now);
        let mut state = self.slot.state.lock();
        let outcome = loop {
            match state.outcome.take() {
                Some(outcome) => break outcome,
                None => self.slot.filled.wait(&mut state),
            }
        };
        if let Some(started) = started {
            self.recorder.record_blocked(&self.label, started);
        }
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let mut state = self.slot.state.lock();
        let Some(outcome) = state.outcome.take() else {
            state.waker = Some(context.waker().clone());
            return Poll::Pending;
        };
        Poll::Ready(outcome.unwrap_or_else(|panic| resume_unwind(panic)))
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Pending").field("is_finished", &self.is_finished()).finish()
    }
}
