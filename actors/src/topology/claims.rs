//! How jobs on one host keep off each other's CPUs.
//!
//! A claim is a bound name in the abstract socket namespace. Binding is atomic and needs no file or
//! privilege, the kernel frees the name however its holder ends, and `ss -xap` shows who holds it.
//! Nothing is ever read from the socket.

use std::io::ErrorKind;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use super::CpuSet;

/// Decides whether some CPUs are this job's to take.
pub trait CpuClaims {
    /// Takes `cpus`, unless another job has exactly these. Jobs whose masks differ have been kept
    /// apart by whoever set the masks.
    fn take(&mut self, cpus: &CpuSet) -> bool;

    /// Gives up all that was taken.
    fn release(&mut self);
}

/// Claims that last until this is dropped.
#[derive(Debug, Default)]
pub struct SocketClaims(Vec<UnixDatagram>);

impl CpuClaims for SocketClaims {
    fn take(&mut self, cpus: &CpuSet) -> bool {
        let (first, last) = (cpus.first().unwrap_or(0), cpus.iter().last().unwrap_or(0));
        let name = format!("noderun/cpus/{first}-{last}/{}", cpus.len());
        match SocketAddr::from_abstract_name(name).and_then(|name| UnixDatagram::bind_addr(&name)) {
            Ok(socket) => {
                self.0.push(socket);
                true
            }
            Err(error) => error.kind() != ErrorKind::AddrInUse,
        }
    }

    fn release(&mut self) {
        self.0.clear();
    }
}

/// For a plan that is only shown: the host is taken to be idle, and nothing is held.
pub struct Idle;

impl CpuClaims for Idle {
    fn take(&mut self, _: &CpuSet) -> bool {
        true
    }

    fn release(&mut self) {}
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;

    #[test]
    fn a_claim_excludes_others_until_it_is_dropped() {
        // No host has this CPU, and no other run of this test picks it.
        let cpus: CpuSet = [100_000 + std::process::id() as usize].into_iter().collect();
        let (mut first, mut second) = (SocketClaims::default(), SocketClaims::default());
        assert!(first.take(&cpus));
        assert!(!second.take(&cpus));
        drop(first);
        // A child that another test has forked holds a copy of the socket until its exec.
        let deadline = Instant::now() + Duration::from_secs(10);
        while !second.take(&cpus) {
            assert!(Instant::now() < deadline, "the claim outlived its holder");
            std::thread::yield_now();
        }
    }
}
