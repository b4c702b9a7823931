//! The address of a supervised actor, which stays valid when the actor is rebuilt.

use std::sync::Arc;

use actix::{Actor, Addr, AsyncContext, Context};
use parking_lot::Mutex;

/// Leads to the latest instance of an actor. It is closed until the supervisor starts the first.
pub(crate) struct Mailbox<A: Actor>(Arc<Mutex<Addr<A>>>);

impl<A: Actor> Clone for Mailbox<A> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<A: Actor<Context = Context<A>>> Default for Mailbox<A> {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Context::new().address())))
    }
}

impl<A: Actor<Context = Context<A>>> Mailbox<A> {
    /// The actor as it is now. Messages that it holds when it panics are lost.
    pub fn address(&self) -> Addr<A> {
        self.0.lock().clone()
    }

    /// Directs all later messages to the instance that will run in the returned context.
    pub fn renew(&self) -> Context<A> {
        let context = Context::new();
        *self.0.lock() = context.address();
        context
    }
}
