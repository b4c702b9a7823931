//! One host of the job, as it is reported.

use noderun_actors::topology::{Assigned, HostMap, Placement};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Serialize, Deserialize)]
pub struct HostTopology {
    pub name: String,
    /// Its name, or the snapshot that stands in for it.
    pub title: String,
    pub map: HostMap,
    /// Its ranks, each with its place.
    pub ranks: Vec<(usize, Placement)>,
}

impl HostTopology {
    /// Its row of `--json`.
    pub fn row(&self) -> Value {
        let (machine, inventory) = (&self.map.machine, &self.map.inventory);
        let nodes = machine.nodes.iter().map(|node| json!({ "id": node.id, "cpus": node.cpus }));
        let gpus = inventory.devices.iter().map(|device| {
            json!({
                "index": device.index,
                "numa_node": device.numa_node,
                "cpus": device.cpus,
                "kind": inventory.kind.to_string().to_lowercase(),
                "pci": device.pci,
                "name": device.name,
                "uuid": device.uuids.first(),
            })
        });
        let ranks = self.ranks.iter().map(|(rank, place)| {
            json!({
                "rank": rank,
                "cpus": place.cpus,
                "gpu": place.device.as_ref().and_then(Assigned::index),
                "device_id": place.device.as_ref().map(|device| &device.id),
                "pinned": place.pinned,
                "memory_node": place.memory_node,
                "threads": place.core_share,
            })
        });
        json!({
            "host": self.name,
            "cpus": machine.cpus,
            "allowed_cpus": machine.allowed,
            "cpu_quota": machine.quota,
            "numa_nodes": Value::from_iter(nodes),
            "cores": machine.cores,
            "gpus": Value::from_iter(gpus),
            "interfaces": self.map.interfaces,
            "ranks": Value::from_iter(ranks),
        })
    }
}
