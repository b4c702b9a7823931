//! Forwards links between nodes that cannot dial each other.
//!
//! Both ends open a stream that starts with the link's key, and the relay joins the two. It sees
//! the bytes in the clear, as any member could.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use quinn::{Connection, RecvStream, SendStream};
use tokio::sync::oneshot;

use crate::link::LinkKey;

type Stream = (SendStream, RecvStream);

#[derive(Clone, Default)]
pub(super) struct Relay {
    waiting: Arc<Mutex<HashMap<LinkKey, oneshot::Sender<Stream>>>>,
}

impl Relay {
    pub async fn serve(self, connection: Connection) {
        while let Ok(stream) = connection.accept_bi().await {
            tokio::spawn(self.clone().meet(connection.clone(), stream));
        }
    }

    /// The first end waits for as long as its connection lasts: the ranks have the deadlines.
    async fn meet(self, connection: Connection, (send, mut receive): Stream) -> Option<()> {
        let mut key = [0; LinkKey::BYTES];
        receive.read_exact(&mut key).await.ok()?;
        let key = LinkKey::from_bytes(key);
        let (sender, other) = oneshot::channel();
        {
            let mut waiting = self.waiting.lock();
            if let Some(first) = waiting.remove(&key.reversed()) {
                return first.send((send, receive)).ok();
            }
            waiting.insert(key, sender);
        }
        let other = tokio::select! {
            other = other => other.ok(),
            _ = connection.closed() => None,
        };
        self.waiting.lock().remove(&key);
        let (other_send, other_receive) = other?;
        tokio::join!(pour(receive, other_send), pour(other_receive, send));
        Some(())
    }
}

/// Dropping the streams passes an end on, in either direction.
async fn pour(mut from: RecvStream, mut to: SendStream) {
    let mut chunks = vec![bytes::Bytes::new(); 32];
    while let Ok(Some(count)) = from.read_chunks(&mut chunks).await {
        if to.write_all_chunks(&mut chunks[..count]).await.is_err() {
            return;
        }
    }
}
