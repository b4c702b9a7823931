//! The ports that a launcher picks on others' behalf. The node binds its own.

use std::io;

use anyhow::{Context, Result};
use noderun_actors::Settings;
use noderun_transport::address::Binding;

/// A port that is free over UDP, for the rendezvous, and over TCP, for `MASTER_PORT`.
pub fn free_for_both(settings: &Settings) -> Result<u16> {
    let any = Binding { only: None, ports: None };
    let free = |port| {
        let port = any.udp_at(port).and_then(|socket| socket.local_addr()).ok()?.port();
        check_tcp(port).ok().map(|()| port)
    };
    match settings.port_range.clone() {
        Some(mut ports) => ports.find_map(free).context("every port of --port-range is taken"),
        None => (0..100).find_map(|_| free(0)).context("this host has no free port"),
    }
}

/// Whether a program could listen on this TCP port.
pub fn check_tcp(port: u16) -> io::Result<()> {
    std::net::TcpListener::bind(("0.0.0.0", port)).map(drop)
}
