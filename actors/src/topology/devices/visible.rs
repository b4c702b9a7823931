//! Which device each local rank gets, by the visible-device variables.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Device, Inventory, Kind};
use crate::environment::{self, Outer, Variables};

const CUDA_LIST: &str = "CUDA_VISIBLE_DEVICES";
const HIP_LIST: &str = "HIP_VISIBLE_DEVICES";
const ROCR_LIST: &str = "ROCR_VISIBLE_DEVICES";
/// The first of these that is set counts, even if it is blank.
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
        let lists = self.lists(variables);
        let Some(((_, list), inner_lists)) = lists.split_first() else {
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
        let mut visible: Vec<Assigned> = entries(list).map_while(assign).collect();
        for (_, list) in inner_lists {
            let pick = |id: &str| match index_in(id) {
                Some(position) => visible.get(position).cloned(),
                None => visible.iter().find(|assigned| assigned.id == id).cloned(),
            };
            visible = entries(list).map_while(pick).collect();
        }
        visible
    }

    /// The variables that choose among these devices, with their values, if any is set.
    pub fn chosen_by(&self, variables: &Variables) -> Option<String> {
        let lists = self.lists(variables).into_iter().map(|(name, list)| format!("{name}={list}"));
        lists.reduce(|outer, inner| format!("{outer} {inner}"))
    }

    /// The lists that count, by name. Each chooses among what the one before it leaves.
    fn lists<'a>(&self, variables: &'a Variables) -> Vec<(&'static str, &'a str)> {
        let read = |name: &&'static str| Some((*name, variables.even_if_blank(name)?));
        if self.kind_given(variables) == Kind::Xpu {
            return XPU_LISTS.iter().find_map(read).into_iter().collect();
        }
        let rocm: Vec<_> = [ROCR_LIST, HIP_LIST].iter().filter_map(read).collect();
        let is_amd = self.devices.iter().any(|device| device.is_amd);
        match read(&CUDA_LIST) {
            Some(cuda) if rocm.is_empty() || !is_amd => vec![cuda],
            _ => rocm,
        }
    }

    fn kind_given(&self, variables: &Variables) -> Kind {
        let only_for_xpus =
            |name: &&str| *name != CUDA_LIST && variables.even_if_blank(name).is_some();
        let guess_xpu = self.devices.is_empty() && XPU_LISTS.iter().any(only_for_xpus);
        if guess_xpu { Kind::Xpu } else { self.kind }
    }
}

/// Whether `srun` has given this task devices of its own for its `ranks`, as `--gpus-per-task` does.
/// A rank's place on the host may then lie beyond the devices that it sees.
pub fn has_own_devices(outer: &Outer, ranks: usize, variables: &Variables) -> bool {
    let listed = Inventory::default().visible(variables).len();
    let is_per_task = variables.has("SLURM_GPUS_PER_TASK")
        || variables.get("SLURM_TRES_PER_TASK").is_some_and(|list| list.contains("gpu"));
    let ranks_on_host = outer.local_size.unwrap_or(1).saturating_mul(ranks);
    outer.kind == environment::Kind::Slurm
        && (listed == ranks || listed > ranks && is_per_task)
        && listed < ranks_on_host
}

fn entries(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).take_while(|id| is_id(id))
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

    fn variables(line: &str) -> Variables {
        line.split(' ').filter_map(|pair| pair.split_once('=')).collect()
    }

    #[test]
    fn hips_list_chooses_among_what_rocrs_leaves() {
        let (rocr, cuda) = ("ROCR_VISIBLE_DEVICES=4,5,6", "CUDA_VISIBLE_DEVICES=7");
        for (is_amd, line, expected) in [
            (true, format!("{rocr} HIP_VISIBLE_DEVICES=2,0"), &[6, 4][..]),
            (true, format!("{rocr} HIP_VISIBLE_DEVICES=1,4,0"), &[5]),
            (true, format!("{rocr} HIP_VISIBLE_DEVICES="), &[]),
            (true, format!("{rocr} {cuda}"), &[4, 5, 6]),
            (true, format!("HIP_VISIBLE_DEVICES=1 {cuda}"), &[1]),
            (true, cuda.into(), &[7]),
            (false, format!("{rocr} HIP_VISIBLE_DEVICES=1 {cuda}"), &[7]),
        ] {
            let mut gpus = inventory(Kind::Gpu, 8);
            gpus.devices[0].is_amd = is_amd;
            let visible = gpus.visible(&variables(&line));
            assert_eq!(
                Vec::from_iter(visible.iter().flat_map(Assigned::index)),
                expected,
                "{line}"
            );
        }
    }

    #[test]
    fn a_slurm_task_has_its_own_devices_if_its_list_is_too_short_for_the_host() {
        let task =
            "SLURM_STEP_ID=0 SLURM_PROCID=3 SLURM_NTASKS=4 SLURM_LOCALID=3 SLURM_STEP_NODELIST=a";
        for (more, ranks, expected) in [
            ("CUDA_VISIBLE_DEVICES=3", 1, true),
            ("ROCR_VISIBLE_DEVICES=6,7", 2, true),
            ("CUDA_VISIBLE_DEVICES=6,7 SLURM_TRES_PER_TASK=cpu=4,gres/gpu=2", 1, true),
            ("CUDA_VISIBLE_DEVICES=0,1", 1, false),
            ("CUDA_VISIBLE_DEVICES=0,1,2,3 SLURM_GPUS_PER_TASK=1", 1, false),
            ("SLURM_GPUS_PER_TASK=1", 1, false),
        ] {
            let variables = variables(&format!("{task} {more}"));
            let outer = Outer::detect(&variables).unwrap().unwrap();
            assert_eq!(has_own_devices(&outer, ranks, &variables), expected, "{more}");
        }
    }

    #[test]
    fn damaged_lists_never_panic() {
        for list in mutations("0, 1,GPU-aa11,3.1,-1") {
            let found = indices(&inventory(Kind::Gpu, 4), &list);
            assert!(found.iter().flatten().all(|index| *index < 4));
        }
    }
}
