//! Opens a link by the first way that works.
//!
//! In order: shared memory, TCP if asked for, QUIC from this end, QUIC from the other end, and QUIC
//! from both ends to a relay. Each way is given up before the next is tried, so a link is never
//! opened twice.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Fabric, Gauge, Inbox, Transport};
use crate::control::Channel;
use crate::endpoint::dial_any;
use crate::link::quic::{Engine, QuicLink, SessionId};
use crate::link::{LinkKey, shm, tcp};
use crate::{Contact, DialError, LinkKind, NodeId, codec};

/// How long a direct dial may take before the next way is tried.
const DIRECT_PATIENCE: Duration = Duration::from_secs(2);
/// The last way gets longer.
const RELAY_PATIENCE: Duration = Duration::from_secs(15);
/// How long a failed dial is remembered, so that each new group does not wait for it again.
const FAILURE_MEMORY: Duration = Duration::from_secs(300);

/// What the two ends of a link tell each other when a dial fails. The key is the sender's.
#[derive(Serialize, Deserialize)]
enum Signal {
    /// The sender cannot dial the receiver, which should try the other way.
    YourTurn { key: LinkKey, contact: Contact, tried: String },
    /// Neither can, and the sender waits at this relay.
    MeetAt { key: LinkKey, relay: (NodeId, Arc<Contact>) },
    /// Nothing worked.
    Failed { key: LinkKey, reason: String },
}

enum Path {
    Unknown,
    Connected(SessionId),
    Failed(Instant, DialError),
}

/// The outcome of the latest dial to each node's data port, or to its relay port.
#[derive(Default)]
pub(super) struct Paths(Mutex<HashMap<(NodeId, LinkKind), Arc<tokio::sync::Mutex<Path>>>>);

impl Paths {
    pub fn retain(&self, is_member: impl Fn(NodeId) -> bool, engine: &Engine) {
        for (_, path) in self.0.lock().extract_if(|&(node, _), _| !is_member(node)) {
            if let Ok(Path::Connected(session)) = path.try_lock().as_deref() {
                engine.close(*session);
            }
        }
    }
}

impl Fabric {
    pub(super) async fn dial(
        self,
        key: LinkKey,
        peer: Arc<Contact>,
        inbox: Arc<Inbox>,
        neighbours: usize,
    ) {
        let transport = self.0.config.transport;
        if peer.host == self.0.contact.host && transport != Transport::Quic {
            match shm::dial(key, peer.token, &inbox.bell, &self.0.budget, neighbours).await {
                Ok(link) => {
                    return self.hand_over(&inbox, key.to, LinkKind::Shm, Gauge::None, link);
                }
                Err(cause) if cause.kind() == std::io::ErrorKind::ConnectionRefused => {}
                Err(cause) => tracing::warn!(
                    "no shared memory with a rank on this host ({cause}); using the network"
                ),
            }
        }
        if let (Some(kind), Some(port)) = (transport.tcp_kind(), peer.tcp_port) {
            match self.dial_tcp(key, &peer.addresses(port, self.0.contact.host), kind).await {
                Ok(link) => {
                    return self.hand_over(&inbox, key.to, kind, Gauge::Tcp(link.socket()), link);
                }
                Err(cause) => tracing::warn!("no TCP connection to a peer: {cause}; using QUIC"),
            }
        }
        if let Err(cause) = self.open_direct(key, &peer, &inbox).await {
            let (contact, tried) = (self.0.contact.clone(), cause.to_string());
            self.signal(key.to, &Signal::YourTurn { key, contact, tried });
        }
    }

    async fn dial_tcp(
        &self,
        key: LinkKey,
        addresses: &[SocketAddr],
        kind: LinkKind,
    ) -> std::io::Result<tcp::TcpLink> {
        let dial = |address| {
            let dialling = tcp::dial(self.0.config.identity.clone(), address, key);
            async move { dialling.await.map_err(|cause| DialError::unreachable(address, cause)) }
        };
        // Long enough for the kernel to repeat a lost SYN twice.
        let secured = dial_any(addresses, 2 * DIRECT_PATIENCE, dial).await;
        secured.map_err(std::io::Error::other)?.open(key, kind == LinkKind::TcpPlain).await
    }

    async fn open_direct(
        &self,
        key: LinkKey,
        peer: &Contact,
        inbox: &Inbox,
    ) -> Result<(), DialError> {
        let addresses = peer.addresses(peer.quic_port, self.0.contact.host);
        let link = self.open_stream(key, key.to, LinkKind::Quic, &addresses).await?;
        self.hand_over(inbox, key.to, LinkKind::Quic, Gauge::Quic(link.session()), link);
        Ok(())
    }

    async fn open_relayed(
        &self,
        key: LinkKey,
        relay: &(NodeId, Arc<Contact>),
        inbox: &Inbox,
    ) -> Result<(), DialError> {
        let (relay, contact) = relay;
        let mut addresses = contact.addresses(contact.control_port, self.0.contact.host);
        let meeting_points =
            self.0.config.rendezvous.iter().filter(|&address| !addresses.contains(address));
        addresses.splice(..0, meeting_points.copied().collect::<Vec<_>>());
        let link = self.open_stream(key, *relay, LinkKind::Relayed, &addresses).await?;
        self.hand_over(inbox, key.to, LinkKind::Relayed, Gauge::Quic(link.session()), link);
        Ok(())
    }

    /// Opens a stream on the connection to `node`, which is dialled if there is none.
    async fn open_stream(
        &self,
        key: LinkKey,
        node: NodeId,
        kind: LinkKind,
        addresses: &[SocketAddr],
    ) -> Result<QuicLink, DialError> {
        let path = self
            .0
            .paths
            .0
            .lock()
            .entry((node, kind))
            .or_insert_with(|| Arc::new(Path::Unknown.into()))
            .clone();
        let mut path = path.lock().await;
        match &*path {
            Path::Connected(session) => match self.0.engine.open(*session, key) {
                Ok(link) => return Ok(link),
                Err(cause) => tracing::debug!("dialling again: {cause}"),
            },
            Path::Failed(when, cause)
                if kind == LinkKind::Quic && when.elapsed() < FAILURE_MEMORY =>
            {
                return Err(cause.clone());
            }
            Path::Failed(..) | Path::Unknown => {}
        }
        let patience = if kind == LinkKind::Quic { DIRECT_PATIENCE } else { RELAY_PATIENCE };
        match dial_any(addresses, patience, |address| self.0.engine.clone().dial(address, node))
            .await
        {
            Ok(dialled) => {
                let session = dialled.keep();
                *path = Path::Connected(session);
                self.0
                    .engine
                    .open(session, key)
                    .map_err(|cause| DialError::Unreachable(vec![cause.to_string()]))
            }
            Err(cause) => {
                *path = Path::Failed(Instant::now(), cause.clone());
                Err(cause)
            }
        }
    }

    fn signal(&self, to: NodeId, signal: &Signal) {
        if let Err(cause) = self.0.board.send(to, Channel::Links, signal) {
            tracing::debug!("dropped a signal: {cause}");
        }
    }

    /// Acts on a message of [`Channel::Links`].
    pub fn receive_signal(&self, body: &[u8]) {
        match codec::decode(body) {
            Ok(signal) => drop(self.0.runtime.spawn(self.clone().follow(signal))),
            Err(cause) => tracing::warn!("a peer sent a malformed signal: {cause}"),
        }
    }

    async fn follow(self, signal: Signal) {
        let (Signal::YourTurn { key, .. }
        | Signal::MeetAt { key, .. }
        | Signal::Failed { key, .. }) = signal;
        let key = key.reversed();
        let Ok(inbox) = self.inbox_for(key.mesh) else { return };
        let outcome = match signal {
            Signal::YourTurn { contact, tried, .. } => {
                self.take_turn(key, &contact, &tried, &inbox).await
            }
            Signal::MeetAt { relay, .. } => self
                .open_relayed(key, &relay, &inbox)
                .await
                .map_err(|cause| format!("the relay {cause}")),
            Signal::Failed { reason, .. } => return inbox.put(key.to, Err(reason)),
        };
        if let Err(attempts) = outcome {
            let reason = format!(
                "no route works ({attempts}). Check that UDP passes between the hosts, or choose \
                 the address with --interface or --advertise"
            );
            inbox.put(key.to, Err(reason.clone()));
            self.signal(key.to, &Signal::Failed { key, reason });
        }
    }

    async fn take_turn(
        &self,
        key: LinkKey,
        peer: &Contact,
        tried: &str,
        inbox: &Inbox,
    ) -> Result<(), String> {
        let Err(cause) = self.open_direct(key, peer, inbox).await else { return Ok(()) };
        let attempts = format!("one end {tried}; the other {cause}");
        let relay = self.0.relay.lock().clone().ok_or_else(|| attempts.clone())?;
        let first = self.0.gauges.lock().get(&key.to).is_none();
        self.open_relayed(key, &relay, inbox)
            .await
            .map_err(|cause| format!("{attempts}; the relay {cause}"))?;
        if first {
            tracing::info!("a link goes through the coordinator's host, since {attempts}");
        }
        self.signal(key.to, &Signal::MeetAt { key, relay });
        Ok(())
    }
}
