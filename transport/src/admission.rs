//! Bounds what those who have not proved the secret can hold of a listener.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;

/// Connections that may be in their handshake at once on one listener. Later ones wait.
pub(crate) const MAX_HANDSHAKES: usize = 256;
/// How long a stranger may hold one of those places.
pub(crate) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// Admits strangers a bounded number at a time, each for a bounded time.
pub(crate) async fn serve<Stranger, Accepting, Admitting>(
    accept: impl Fn() -> Accepting,
    admit: impl Fn(Stranger) -> Admitting,
) where
    Accepting: Future<Output = io::Result<Stranger>>,
    Admitting: Future<Output = io::Result<()>> + Send + 'static,
{
    let places = Arc::new(Semaphore::new(MAX_HANDSHAKES));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok(stranger) = accept().await else {
            // Out of descriptors, most likely; trying again at once would spin.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let admitting = tokio::time::timeout(HANDSHAKE_TIMEOUT, admit(stranger));
        tokio::spawn(async move {
            if let Ok(Err(cause)) = admitting.await {
                tracing::debug!("refused a connection: {cause}");
            }
            drop(place);
        });
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::{mpsc, oneshot};

    use super::*;

    #[tokio::test]
    async fn a_stranger_past_the_limit_waits_until_another_leaves() {
        let (admitted, mut arrivals) = mpsc::unbounded_channel();
        // Each stays for as long as its sender is kept.
        let admit = move |()| {
            let (keeper, stay) = oneshot::channel::<()>();
            admitted.send(keeper).unwrap();
            async { stay.await.map_err(io::Error::other) }
        };
        tokio::spawn(serve(|| async { Ok(()) }, admit));
        let mut inside = Vec::new();
        for arrival in 1..=2 * MAX_HANDSHAKES {
            let next = tokio::time::timeout(6 * HANDSHAKE_TIMEOUT, arrivals.recv());
            inside.push(next.await.unwrap().unwrap());
            if arrival >= MAX_HANDSHAKES {
                tokio::task::yield_now().await;
                let timed_out = inside.iter().any(oneshot::Sender::is_closed);
                assert!(arrivals.is_empty() || timed_out);
                inside.pop();
            }
        }
    }
}
