//! Ports for jobs that meet on loopback.

use std::collections::HashSet;
use std::ops::Range;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

/// Below the kernel's own range and the one that a launcher picks from, so that nobody takes a port
/// between a test's choosing it and using it.
const PORTS: Range<u16> = 10_000..22_000;

/// A port that is free over UDP and TCP, and that no other test gets while this process lives.
pub fn free_port() -> u16 {
    // Binding it for a try would lend the socket to any process that another test is starting.
    let taken = ports_in_use();
    let start = std::process::id() as usize * 97 % PORTS.len();
    let mut ports = PORTS.cycle().skip(start).take(PORTS.len());
    ports.find(|port| !taken.contains(port) && reserve(*port)).expect("no free port")
}

fn ports_in_use() -> HashSet<u16> {
    let table = |name| std::fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default();
    let port = |line: &str| {
        let (_, port) = line.split_whitespace().nth(1)?.split_once(':')?;
        u16::from_str_radix(port, 16).ok()
    };
    ["udp", "udp6", "tcp", "tcp6"].map(table).concat().lines().filter_map(port).collect()
}

/// Takes an abstract socket's name, which the kernel frees when this process ends.
fn reserve(port: u16) -> bool {
    let name = SocketAddr::from_abstract_name(format!("noderun-test-port-{port}")).unwrap();
    UnixDatagram::bind_addr(&name).map(std::mem::forget).is_ok()
}
