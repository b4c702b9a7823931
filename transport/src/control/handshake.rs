//! From a packet to a connection: TLS proves the secret, then a greeting checks the version and the job.

use std::collections::HashSet;
use std::error::Error;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use parking_lot::Mutex;
use quinn::crypto::rustls::HandshakeData;
use quinn::{Connection, ConnectionError, Incoming, TransportErrorCode};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use super::relay::Relay;
use super::{ControlPlane, connection};
use crate::address::canonical;
use crate::admission::{HANDSHAKE_TIMEOUT, MAX_HANDSHAKES};
use crate::endpoint::{FOREIGN_SIGNER, routable};
use crate::identity::{CONTROL, DATA, server_name};
use crate::{DialError, NodeId, codec};

type AnyError = Box<dyn Error + Send + Sync>;

/// Addresses that are warned of for having another secret, once each, so strangers fill no log.
const MAX_NAMED_STRANGERS: usize = 16;

#[derive(Serialize, Deserialize)]
struct Greeting {
    from: NodeId,
    job: Option<String>,
}

/// What a listener says to a member.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Welcome {
    pub from: NodeId,
    /// Where it takes [lifelines](super::lifeline), if it does.
    pub lifeline_port: Option<u16>,
}

/// A welcome, or the reason to refuse.
pub(super) type Answer = Result<Welcome, String>;

pub(super) async fn dial(
    control: ControlPlane,
    address: SocketAddr,
    expected: Option<NodeId>,
) -> Result<(Welcome, Connection), DialError> {
    let endpoint = &control.0.endpoint;
    let local = endpoint.local_addr().map_err(|cause| DialError::unreachable(address, cause))?;
    let config = control.0.settings.client(CONTROL, None);
    let connection = endpoint
        .connect_with(config, routable(address, local)?, &server_name(expected))
        .map_err(|cause| DialError::unreachable(address, cause))?
        .await
        .map_err(|cause| DialError::of_connection(address, &cause))?;
    let greet = async {
        let (mut send, mut receive) = connection.open_bi().await.map_err(std::io::Error::from)?;
        let greeting = codec::frame(&Greeting { from: control.id(), job: control.0.job.clone() })?;
        send.write_all(&greeting).await.map_err(std::io::Error::from)?;
        codec::read_frame::<Answer>(&mut receive).await
    };
    match greet.await {
        Ok(Ok(welcome)) => Ok((welcome, connection)),
        Ok(Err(reason)) => Err(DialError::Refused(address, reason)),
        Err(codec::Error::Io(cause)) => Err(DialError::unreachable(address, cause)),
        Err(cause) => Err(DialError::Refused(address, cause.to_string())),
    }
}

pub(super) async fn accept_all(control: ControlPlane, lifeline_port: Option<u16>) {
    let places = Arc::new(Semaphore::new(MAX_HANDSHAKES));
    let (relay, strangers) = (Relay::default(), Arc::<Mutex<HashSet<IpAddr>>>::default());
    while let Some(incoming) = control.0.endpoint.accept().await {
        // A real member sends its first packet again.
        let Ok(place) = places.clone().try_acquire_owned() else {
            incoming.ignore();
            continue;
        };
        let (control, relay, strangers) = (control.clone(), relay.clone(), strangers.clone());
        tokio::spawn(async move {
            let from = canonical(incoming.remote_address());
            let accepting = accept(&control, relay, incoming, lifeline_port);
            if let Ok(Err(cause)) = tokio::time::timeout(HANDSHAKE_TIMEOUT, accepting).await {
                tracing::debug!("no connection with {from}: {cause}");
                let (mut named, ip) = (strangers.lock(), from.ip());
                if has_another_secret(&cause)
                    && named.len() < MAX_NAMED_STRANGERS
                    && named.insert(ip)
                {
                    tracing::warn!("{ip} tried to join with another secret, and was refused");
                }
            }
            drop(place);
        });
    }
}

/// The dialler checks the certificate first, so it closes the connection.
fn has_another_secret(cause: &AnyError) -> bool {
    let alerts = FOREIGN_SIGNER.map(TransportErrorCode::crypto);
    matches!(cause.downcast_ref(), Some(ConnectionError::ConnectionClosed(close)) if alerts.contains(&close.error_code))
}

async fn accept(
    control: &ControlPlane,
    relay: Relay,
    incoming: Incoming,
    lifeline_port: Option<u16>,
) -> Result<(), AnyError> {
    let connection = incoming.await?;
    let tls = connection.handshake_data().and_then(|data| data.downcast::<HandshakeData>().ok());
    if tls.and_then(|tls| tls.protocol).as_deref() == Some(DATA) {
        tokio::spawn(relay.serve(connection));
        return Ok(());
    }
    let (mut send, mut receive) = connection.accept_bi().await?;
    let verdict = match codec::read_frame::<Greeting>(&mut receive).await {
        Ok(greeting) => admit(greeting, control.0.job.as_deref()),
        Err(cause) => Err(cause.to_string()),
    };
    let answer: Answer = verdict.map(|greeting| {
        connection::start(control, greeting.from, connection.clone());
        Welcome { from: control.id(), lifeline_port }
    });
    send.write_all(&codec::frame(&answer)?).await?;
    if answer.is_err() {
        // The dialler closes the connection once it has read the reason.
        connection.closed().await;
    }
    Ok(())
}

fn admit(greeting: Greeting, job: Option<&str>) -> Result<Greeting, String> {
    match (job, &greeting.job) {
        (Some(ours), Some(theirs)) if ours != theirs => Err(format!(
            "it belongs to job {ours:?}, not {theirs:?}; give all hosts of a job the same \
             NODERUN_JOB_ID, and each job its own rendezvous port"
        )),
        _ => Ok(greeting),
    }
}
