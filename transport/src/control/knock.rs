//! Tells a killed neighbour from a slow one, long before any heartbeat timeout: the kernel of a
//! killed one answers a packet with "port unreachable".

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use quinn::Connection;
use tokio::time::{sleep, timeout};

use crate::address::{canonical, connected_udp};

/// A neighbour that acknowledges nothing for this long is knocked at.
const QUIET: Duration = Duration::from_millis(200);
/// How long a refusal may take to arrive, beyond a round trip.
const REFUSAL_WAIT: Duration = Duration::from_millis(25);
/// After a burst, a kernel sends another host one refusal a second, and QUIC's own retransmissions
/// compete for them. So a silence begins with this many knocks in quick succession.
const EAGER_KNOCKS: u32 = 100;
/// A port is trusted once it has taken this many knocks while its owner was alive.
const PROOFS: u32 = 4;
/// A live neighbour sends a packet in this time, however idle.
const SURE_SILENCE: Duration = Duration::from_millis(1500);

/// Ends when the peer's port has closed, or with `None` if that cannot be told: a firewall may
/// refuse strangers just the same.
pub(super) async fn port_closes(connection: &Connection) -> Option<()> {
    let address = connection.remote_address();
    let heard = || connection.stats().udp_rx.datagrams;
    let sent = || connection.stats().udp_tx.datagrams;
    let knock = || refuses(address, REFUSAL_WAIT + connection.rtt());
    let mut proofs = if canonical(address).ip().is_loopback() { PROOFS } else { 0 };
    let mut last_heard = heard();
    while proofs < PROOFS {
        if knock().await {
            // Dead already, or behind a filter: only the first stays silent.
            let before = heard();
            sleep(SURE_SILENCE).await;
            return (heard() == before).then_some(());
        }
        sleep(QUIET / 2).await;
        proofs += u32::from(std::mem::replace(&mut last_heard, heard()) < last_heard);
    }
    let mut knocks = 1..EAGER_KNOCKS;
    loop {
        let (heard_before, sent_before) = (heard(), sent());
        sleep(QUIET).await;
        if connection.remote_address() != address {
            return None;
        }
        while heard() == heard_before && sent() > sent_before {
            if knock().await {
                return Some(());
            }
            if knocks.next().is_none() {
                break;
            }
        }
        if heard() > heard_before {
            knocks = 1..EAGER_KNOCKS;
        }
    }
}

async fn refuses(address: SocketAddr, patience: Duration) -> bool {
    let knock = async {
        let socket = tokio::net::UdpSocket::from_std(connected_udp(address)?)?;
        socket.send(&[0]).await?;
        socket.ready(tokio::io::Interest::ERROR).await?;
        socket.take_error()?.map_or(Ok(()), Err)
    };
    let outcome = timeout(patience, knock).await;
    matches!(outcome, Ok(Err(cause)) if cause.kind() == io::ErrorKind::ConnectionRefused)
}
