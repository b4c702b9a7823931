//! The way in from any host: a control connection that proves the secret and asks for no place.

use std::net::SocketAddr;
use std::time::Duration;

use noderun_transport::address::{self, Binding};
use noderun_transport::control::{Channel, ControlPlane, Event};
use noderun_transport::{DialError, Identity};

use super::{ENTRY_TIMEOUT, Status, survey};
use crate::{Rpc, Secret};

const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// The status of the job that listens at any of these `HOST:PORT`s.
pub fn observe(rendezvous: &[String], secret: &Secret) -> Result<Status, String> {
    let (mut addresses, mut unresolved) = (Vec::new(), None);
    for entry in rendezvous {
        match address::resolve(entry) {
            Ok(found) => addresses.extend(found),
            Err(cause) => unresolved = Some(cause.to_string()),
        }
    }
    if let Some(cause) = unresolved.filter(|_| addresses.is_empty()) {
        return Err(cause);
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.map_err(|cause| cause.to_string())?.block_on(ask(&addresses, secret))
}

async fn ask(addresses: &[SocketAddr], secret: &Secret) -> Result<Status, String> {
    let open = || {
        let socket = Binding { only: None, ports: None }.udp()?;
        ControlPlane::new(socket, Identity::new(secret)?, None, IDLE_TIMEOUT)
    };
    let (control, mut events) = open().map_err(|cause| format!("cannot open a socket: {cause}"))?;
    let (entry, address) = match control.dial(addresses, None, ENTRY_TIMEOUT).await {
        Ok(reached) => reached,
        Err(DialError::WrongSecret(address)) => return Err(secret.explain_mismatch(address)),
        Err(refusal @ DialError::Refused(..)) => return Err(format!("the job at {refusal}")),
        Err(cause) => {
            return Err(format!(
                "no job answers: {cause}. Check that it still runs, and that no firewall blocks \
                 UDP on that port"
            ));
        }
    };
    let rpc = Rpc::new(control.clone());
    let receiver = rpc.clone();
    tokio::spawn(async move {
        while let Some(event) = events.recv().await {
            if let Event::Message { from, channel: Channel::Actors, body } = event {
                receiver.receive(from, &body);
            }
        }
    });
    let status = survey(&rpc, entry).await;
    control.shut_down(Duration::ZERO).await;
    status.map_err(|cause| format!("the job at {address} {cause}"))
}
