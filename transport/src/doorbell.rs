//! The one thing that a mesh sleeps on.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::task::Wake;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};

/// An eventfd. Unlike a futex it can be awaited together with sockets, and like one it can be
/// rung from another process.
pub(crate) struct Doorbell(OwnedFd);

impl Doorbell {
    pub fn new() -> io::Result<Self> {
        Ok(Self(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?.into()))
    }

    pub fn ring(&self) {
        // Fails only if the counter is full, and then the bell is ringing already.
        let _ = nix::unistd::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Sleeps until the bell rings, one of `sockets` is ready, a signal comes or `timeout` passes.
    pub fn wait<'a>(&'a self, mut sockets: Vec<PollFd<'a>>, timeout: Duration) {
        sockets.push(PollFd::new(self.0.as_fd(), PollFlags::POLLIN));
        // The caller looks at everything again, so an early return is harmless.
        let _ = ppoll(&mut sockets, Some(timeout.into()), None);
        if sockets.last().and_then(PollFd::any) == Some(true) {
            let _ = nix::unistd::read(&self.0, &mut [0; 8]);
        }
    }
}

impl From<OwnedFd> for Doorbell {
    fn from(descriptor: OwnedFd) -> Self {
        Self(descriptor)
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Wake for Doorbell {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}
