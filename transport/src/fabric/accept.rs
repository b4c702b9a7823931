//! Takes in the links that peers open.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, UnixListener};
use tokio::sync::{Semaphore, mpsc};

use super::{Fabric, Gauge, Transport};
use crate::LinkKind;
use crate::endpoint::{HANDSHAKE_TIMEOUT, MAX_HANDSHAKES};
use crate::link::quic::QuicLink;
use crate::link::{shm, tcp};

pub(super) async fn shm(fabric: Fabric, listener: UnixListener, token: u64) {
    let admit = |(stream, _)| {
        let fabric = fabric.clone();
        async move {
            let offer = shm::Offer::read(stream, token).await?;
            let (peer, inbox) = (offer.key.from, fabric.inbox_for(offer.key.mesh)?);
            let link = offer.accept(&inbox.bell, &fabric.0.budget).await?;
            fabric.hand_over(&inbox, peer, LinkKind::Shm, Gauge::None, link);
            Ok(())
        }
    };
    serve(|| listener.accept(), admit).await;
}

pub(super) async fn tcp(fabric: Fabric, listener: TcpListener) {
    let plain = fabric.0.config.transport == Transport::TcpPlain;
    let kind = if plain { LinkKind::TcpPlain } else { LinkKind::Tcp };
    let admit = |(socket, _)| {
        let fabric = fabric.clone();
        async move {
            let (key, link) = tcp::accept(&fabric.0.config.identity, socket, plain).await?;
            let inbox = fabric.inbox_for(key.mesh)?;
            fabric.hand_over(&inbox, key.from, kind, Gauge::Tcp(link.socket()), link);
            Ok(())
        }
    };
    serve(|| listener.accept(), admit).await;
}

/// These streams come from connections that have proved the secret, and limit their own number.
pub(super) async fn quic(fabric: Fabric, mut streams: mpsc::UnboundedReceiver<QuicLink>) {
    while let Some(mut link) = streams.recv().await {
        let fabric = fabric.clone();
        tokio::spawn(async move {
            let key = link.read_key().await?;
            let inbox = fabric.inbox_for(key.mesh)?;
            fabric.hand_over(&inbox, key.from, LinkKind::Quic, Gauge::Quic(link.session()), link);
            io::Result::Ok(())
        });
    }
}

/// Admits strangers a bounded number at a time, each for a bounded time.
async fn serve<Stranger, Accepting, Admitting>(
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
                tracing::debug!("refused a link: {cause}");
            }
            drop(place);
        });
    }
}
