//! Which device each local rank gets, by the visible-device variables.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Device, Inventory, Kind};
use crate::environment::Variables;

/// The variables that list each kind's devices. The first that is set counts, even if it is blank.
const GPU_LISTS: &[&str] = &["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"];
const XPU_LISTS: &[&str] =
    &["XPULINK_VISIBLE_DEVICES", "XPU_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "CUDA_VISIBLE_DEVICES"];

/// A device that the job can use.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assigned {
    /// Its kind.
    pub kind: Kind,
    /// Its entry in the visible-device list, an index or a UUID; without a list, its index.
    pub id: String,
    /// The device itself, if it could be identified.
    pub device: Option<Device>,
}

impl Assigned {
    /// Its index among all of the host's devices.
    pub fn index(&self) -> Option<usize> {
        self.device.as_ref().map(|device| device.index).or_else(|| index_in(&self.id))
    }
}

impl fmt::Display for Assigned {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", self.kind, self.id)
    }
}

impl Inventory {
    /// The devices of local ranks 0, 1 and so on. As in CUDA, a list ends at its first entry that
    /// names no device. Where no devices were found at all, a list is believed.
    pub fn visible(&self, variables: &Variables) -> Vec<Assigned> {
        let kind = self.kind_given(variables);
        let Some((_, list)) = list_of(kind, variables) else {
            let assign = |device: &Device| Assigned {
                kind,
                id: device.index.to_string(),
                device: Some(device.clone()),
            };
            return self.devices.iter().map(assign).collect();
        };
        let assign = |id: &str| {
            let device = self.devices.iter().find(|device| is_named(device, id));
            // Only NVML tells UUIDs.
            let checkable = |device: &Device| index_in(id).is_some() || !device.uuids.is_empty();
            let absent = device.is_none() && self.devices.iter().any(checkable);
            (!absent).then(|| Assigned { kind, id: id.to_owned(), device: device.cloned() })
        };
        let entries = list.split(',').map(str::trim);
        entries.take_while(|id| is_id(id)).map_while(assign).collect()
    }

    /// The variable that chooses among these devices, with its value, if one is set.
    pub fn chosen_by(&self, variables: &Variables) -> Option<String> {
        list_of(self.kind_given(variables), variables).map(|(name, list)| format!("{name}={list}"))
    }

    fn kind_given(&self, variables: &Variables) -> Kind {
        let only_for_xpus =
            |name: &&str| !GPU_LISTS.contains(name) && variables.even_if_blank(name).is_some();
        let guess_xpu = self.devices.is_empty() && XPU_LISTS.iter().any(only_for_xpus);
        if guess_xpu { Kind::Xpu } else { self.kind }
    }
}

fn list_of(kind: Kind, variables: &Variables) -> Option<(&'static str, &str)> {
    let names = match kind {
        Kind::Gpu => GPU_LISTS,
        Kind::Xpu => XPU_LISTS,
    };
    names.iter().find_map(|name| Some((*name, variables.even_if_blank(name)?)))
}

/// Whether an entry can name a device. `-1` cannot, nor can Slurm's `NoDevFiles`.
fn is_id(entry: &str) -> bool {
    index_in(entry).is_some() || entry.starts_with("GPU-") || entry.starts_with("MIG-")
}

/// The device in `3`, or in Intel's `3.1`, which names one of its tiles.
fn index_in(id: &str) -> Option<usize> {
    id.split('.').next()?.parse().ok()
}

fn is_named(device: &Device, id: &str) -> bool {
    index_in(id) == Some(device.index) || device.uuids.iter().any(|uuid| uuid.starts_with(id))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::testing::{mutations, variables_of, vectors};

    fn inventory(kind: Kind, count: usize) -> Inventory {
        let devices = (0..count).map(|index| Device { index, ..Device::default() }).collect();
        Inventory { kind, devices, trouble: None }
    }

    fn indices(inventory: &Inventory, list: &str) -> Vec<Option<usize>> {
        let variables = Variables::from_iter([("CUDA_VISIBLE_DEVICES", list)]);
        inventory.visible(&variables).iter().map(Assigned::index).collect()
    }

    #[test]
    fn vectors_give_each_rank_its_device() {
        for case in vectors("visible_devices")["cases"].as_array().unwrap() {
            let kind = if case["kind"] == "gpu" { Kind::Gpu } else { Kind::Xpu };
            let visible = inventory(kind, 16).visible(&variables_of(case));
            let assigned = visible.get(case["local_rank"].as_u64().unwrap() as usize);
            let id = assigned.map(|assigned| assigned.id.as_str());
            assert_eq!(id, case["expected"].as_str(), "{}", case["name"]);
        }
    }

    #[test]
    fn a_list_ends_at_a_device_that_does_not_exist() {
        assert_eq!(indices(&inventory(Kind::Gpu, 2), "1,7,0"), [Some(1)]);
        assert_eq!(indices(&inventory(Kind::Gpu, 0), "1,7"), [Some(1), Some(7)]);
        assert_eq!(indices(&inventory(Kind::Gpu, 0), "NoDevFiles"), []);
    }

    #[test]
    fn a_uuid_may_be_cut_short_or_name_an_instance() {
        let mut gpus = inventory(Kind::Gpu, 2);
        gpus.devices[0].uuids = vec!["GPU-aa11-0".to_owned(), "MIG-cc33-0".to_owned()];
        gpus.devices[1].uuids = vec!["GPU-bb22-0".to_owned()];
        assert_eq!(indices(&gpus, "GPU-bb,MIG-cc33-0,GPU-dd,0"), [Some(1), Some(0)]);
    }

    #[test]
    fn damaged_lists_never_panic() {
        for list in mutations("0, 1,GPU-aa11,3.1,-1") {
            let found = indices(&inventory(Kind::Gpu, 4), &list);
            assert!(found.iter().flatten().all(|index| *index < 4));
        }
    }
}
