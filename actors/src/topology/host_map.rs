//! All that a host tells the others about itself.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::{Bind, Inventory, Machine, Placement, Survey};
use crate::MAX_WORLD_SIZE;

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
        if ranks > MAX_WORLD_SIZE {
            return Err(format!("{ranks} ranks pass the limit of {MAX_WORLD_SIZE}"));
        }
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
    let all = noderun_transport::address::interfaces().unwrap_or_default();
    for (name, address) in all.into_iter().filter(|(_, ip)| !ip.is_loopback()) {
        match interfaces.iter_mut().find(|known| known.name == name) {
            Some(known) => known.addresses.push(address),
            None => interfaces.push(Interface { name, addresses: vec![address] }),
        }
    }
    interfaces
}
