//! Rebuilds an actor that panics. actix's own `Supervisor` restarts only actors that stop.

use std::sync::Arc;

use actix::{Actor, Addr, Context};
use parking_lot::Mutex;

/// How often one actor is rebuilt. The next panic fails the node.
pub const MAX_REBUILDS: usize = 3;

/// An actor that is rebuilt from its factory when it panics.
pub struct Hosted<A: Actor>(Arc<Mutex<Addr<A>>>);

impl<A: Actor> Clone for Hosted<A> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<A: Actor<Context = Context<A>>> Hosted<A> {
    /// Starts the actor on this thread. `give_up` is told when it has panicked too often.
    pub(crate) fn spawn(
        name: &'static str,
        factory: impl Fn() -> A + 'static,
        give_up: impl FnOnce(String) + 'static,
    ) -> Self {
        let mut context = Context::new();
        let address = Self(Arc::new(Mutex::new(actix::AsyncContext::address(&context))));
        let hosted = address.clone();
        let factory = std::rc::Rc::new(factory);
        actix::spawn(async move {
            for rebuilds in 0.. {
                let factory = factory.clone();
                let life = actix::spawn(async move { context.into_future(factory()).await });
                let Err(panic) = life.await else { return };
                if rebuilds == MAX_REBUILDS {
                    return give_up(format!(
                        "its {name} actor panicked {} times ({panic})",
                        rebuilds + 1
                    ));
                }
                tracing::warn!("the {name} actor panicked, and is rebuilt ({panic})");
                context = Context::new();
                *address.0.lock() = actix::AsyncContext::address(&context);
            }
        });
        hosted
    }

    /// The actor as it is now. Messages that it holds when it panics are lost.
    pub fn address(&self) -> Addr<A> {
        self.0.lock().clone()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use actix::{Handler, Message};

    use super::*;

    struct Counter(u32);

    impl Actor for Counter {
        type Context = Context<Self>;
    }

    struct Count {
        panic: bool,
    }

    impl Message for Count {
        type Result = u32;
    }

    impl Handler<Count> for Counter {
        type Result = u32;

        fn handle(&mut self, count: Count, _: &mut Context<Self>) -> u32 {
            self.0 += 1;
            assert!(!count.panic, "asked to");
            self.0
        }
    }

    #[test]
    fn a_panicking_actor_is_rebuilt_afresh_up_to_the_limit() {
        let test = async {
            let (gave_up, reason) = tokio::sync::oneshot::channel();
            let counter = Hosted::spawn("counter", || Counter(0), |why| drop(gave_up.send(why)));
            for _ in 0..=MAX_REBUILDS {
                let first = loop {
                    match counter.address().send(Count { panic: false }).await {
                        Ok(count) => break count,
                        Err(_) => tokio::task::yield_now().await,
                    }
                };
                assert_eq!(first, 1);
                assert!(counter.address().send(Count { panic: true }).await.is_err());
            }
            assert!(reason.await.unwrap().contains("counter actor panicked 4 times"));
        };
        let bounded = async { tokio::time::timeout(Duration::from_secs(30), test).await };
        actix::System::new().block_on(bounded).unwrap();
    }
}
