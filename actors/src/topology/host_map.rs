//! All that a host tells the others about itself.

use std::net::IpAddr;

use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::InterfaceFlags;
use serde::{Deserialize, Serialize};

use super::{Bind, Inventory, Machine, Placement, Survey};

/// A host's hardware, and the plan for its ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostMap {
    /// Its processors.
    pub machine: Machine,
    /// Its devices.
    pub inventory: Inventory,
    /// The visible-device variable that is set there, as `NAME=value`.
    pub device_list: Option<String>,
    /// Its network interfaces; none for a snapshot.
    pub interfaces: Vec<Interface>,
    /// Where its ranks go when no other job is there.
    pub places: Vec<Placement>,
}

/// A network interface that is up and has addresses which other hosts might reach.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Interface {
    /// Its name, as `--interface` takes it.
    pub name: String,
    /// Its addresses.
    pub addresses: Vec<IpAddr>,
}

impl HostMap {
    /// Plans for `ranks` ranks. It can wait seconds for a device's driver.
    pub(super) fn draw(survey: &Survey, bind: &Bind, ranks: usize) -> Result<Self, String> {
        Ok(Self {
            places: survey.preview(bind, ranks)?.ranks,
            device_list: survey.inventory().chosen_by(&survey.variables),
            inventory: survey.inventory().clone(),
            interfaces: if survey.source.sysroot.is_none() { interfaces() } else { Vec::new() },
            machine: survey.machine.clone(),
        })
    }
}

fn interfaces() -> Vec<Interface> {
    let mut interfaces: Vec<Interface> = Vec::new();
    for entry in getifaddrs().into_iter().flatten() {
        let Some(address) = outward_address(&entry) else { continue };
        match interfaces.iter_mut().find(|known| known.name == entry.interface_name) {
            Some(known) => known.addresses.push(address),
            None => {
                interfaces.push(Interface { name: entry.interface_name, addresses: vec![address] })
            }
        }
    }
    interfaces
}

fn outward_address(entry: &InterfaceAddress) -> Option<IpAddr> {
    let address = entry.address.filter(|_| entry.flags.contains(InterfaceFlags::IFF_UP))?;
    let v4 = address.as_sockaddr_in().map(|v4| IpAddr::V4(v4.ip()));
    let v6 = address.as_sockaddr_in6().map(|v6| v6.ip()).filter(|ip| !ip.is_unicast_link_local());
    v4.or(v6.map(IpAddr::V6)).filter(|ip| !ip.is_loopback())
}
