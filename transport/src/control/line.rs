//! One control connection: two streams each way, so that heartbeats overtake large messages.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use quinn::{Connection, RecvStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinHandle;

use super::{Channel, Event, Switchboard};
use crate::address::connected_udp;
use crate::{NodeId, codec};

/// Unsent bytes per stream. Past this, messages are dropped.
const MAX_QUEUED_BYTES: usize = 64 << 20;
/// A neighbour that sends no packet for this long is checked on. Longer than a heartbeat's period.
const QUIET: Duration = Duration::from_millis(300);
/// How long a closed port's refusal may take to arrive.
const REFUSAL_WAIT: Duration = Duration::from_millis(100);

pub(super) struct Line {
    connection: Connection,
    urgent: Queue,
    ordinary: Queue,
}

struct Queue {
    frames: mpsc::UnboundedSender<(Vec<u8>, OwnedSemaphorePermit)>,
    room: Arc<Semaphore>,
    writer: JoinHandle<Option<()>>,
}

/// Puts a greeted connection into service, until it closes.
pub(super) fn start(board: &Switchboard, peer: NodeId, connection: Connection) {
    let line = Line {
        urgent: Queue::start(connection.clone(), 1),
        ordinary: Queue::start(connection.clone(), 0),
        connection: connection.clone(),
    };
    board.0.lines.lock().entry(peer).or_default().push(line);
    let board = board.clone();
    tokio::spawn(async move {
        let read_all = async {
            while let Ok(stream) = connection.accept_uni().await {
                tokio::spawn(read(board.clone(), connection.clone(), stream));
            }
        };
        tokio::select! {
            () = read_all => {}
            Some(()) = port_closes(&connection) => {
                let _ = board.0.events.send(Event::Gone(peer)).await;
                connection.close(0u32.into(), b"");
            }
        }
        let mut lines = board.0.lines.lock();
        if let Some(rest) = lines.get_mut(&peer) {
            rest.retain(|line| line.connection.stable_id() != connection.stable_id());
            if rest.is_empty() {
                lines.remove(&peer);
            }
        }
    });
}

impl Line {
    pub fn send(&self, channel: Channel, frame: Vec<u8>) {
        let queue = if channel == Channel::Actors { &self.ordinary } else { &self.urgent };
        match queue.room.clone().try_acquire_many_owned(frame.len() as u32) {
            Ok(room) => drop(queue.frames.send((frame, room))),
            Err(_) => tracing::debug!("dropped a message: its connection's queue is full"),
        }
    }

    pub fn close(&self) {
        self.connection.close(0u32.into(), b"");
    }

    /// Takes no more messages. The tasks end when the peer has all that were sent.
    pub fn drain(self) -> [JoinHandle<Option<()>>; 2] {
        [self.urgent.writer, self.ordinary.writer]
    }
}

impl Queue {
    fn start(connection: Connection, priority: i32) -> Self {
        let (frames, mut queued) = mpsc::unbounded_channel::<(Vec<u8>, _)>();
        let writer = tokio::spawn(async move {
            let mut next = Some(queued.recv().await?);
            let mut stream = connection.open_uni().await.ok()?;
            stream.set_priority(priority).ok()?;
            while let Some((frame, _room)) = next {
                stream.write_chunk(frame.into()).await.ok()?;
                next = queued.recv().await;
            }
            stream.finish().ok()?;
            stream.stopped().await.ok().map(drop)
        });
        Self { frames, room: Arc::new(Semaphore::new(MAX_QUEUED_BYTES)), writer }
    }
}

async fn read(board: Switchboard, connection: Connection, mut stream: RecvStream) {
    loop {
        match codec::read_frame(&mut stream).await {
            Ok(envelope) => board.receive(envelope).await,
            Err(codec::Error::Io(_)) => return,
            Err(cause) => {
                tracing::warn!("bad frame from {}: {cause}", connection.remote_address());
                return connection.close(1u32.into(), b"bad frame");
            }
        }
    }
}

/// Ends when the peer's kernel says that its port is closed. That tells a killed process from a
/// slow one long before any heartbeat timeout.
///
/// A NAT or a firewall may refuse strangers just the same, so a port that refuses while its owner
/// is known to be alive is never asked again, and the answer is `None`.
async fn port_closes(connection: &Connection) -> Option<()> {
    let address = connection.remote_address();
    let packets = || connection.stats().udp_rx.datagrams;
    let before = packets();
    if refuses(address, REFUSAL_WAIT + connection.rtt()).await {
        // Dead already, or behind a filter: only the first stays silent.
        let after = packets().max(before);
        tokio::time::sleep(5 * QUIET).await;
        return (packets() == after).then_some(());
    }
    loop {
        let before = packets();
        tokio::time::sleep(QUIET).await;
        if connection.remote_address() != address {
            return None;
        }
        if packets() == before && refuses(address, REFUSAL_WAIT + connection.rtt()).await {
            return Some(());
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
    let outcome = tokio::time::timeout(patience, knock).await;
    matches!(outcome, Ok(Err(cause)) if cause.kind() == io::ErrorKind::ConnectionRefused)
}
