//! A host's accelerators, and the CPUs nearest each.

mod nvml;
mod pci;
mod smi;
mod tools;
mod visible;

use std::fmt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{CpuSet, Machine};
use crate::environment::Variables;
pub use visible::{Assigned, has_own_devices};

/// A family of accelerators, with its own numbering and visible-device variables.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// NVIDIA's and AMD's.
    #[default]
    Gpu,
    /// Kunlun's and Intel's.
    Xpu,
}

impl fmt::Display for Kind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Gpu => "GPU",
            Self::Xpu => "XPU",
        })
    }
}

/// One accelerator.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Device {
    /// Its number, as the vendor's tool shows it.
    pub index: usize,
    /// The node whose CPUs are nearest, which is never the node of the device's own memory.
    pub numa_node: Option<usize>,
    /// The nearest CPUs.
    pub cpus: Option<CpuSet>,
    /// Its PCI address, as sysfs spells it.
    pub pci: Option<String>,
    /// Its product name.
    pub name: Option<String>,
    /// Its UUID, then those of its MIG instances.
    pub uuids: Vec<String>,
    /// AMD made it, so ROCm's visible-device variables come before CUDA's.
    pub is_amd: bool,
}

/// The accelerators of a host. Where it has several kinds, GPUs come first and the rest are ignored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inventory {
    /// Their kind.
    pub kind: Kind,
    /// The devices, by index.
    pub devices: Vec<Device>,
    /// Why devices may be missing: a driver or a tool that failed or did not answer.
    pub trouble: Option<String>,
}

/// What one way of looking found: perhaps nothing, or else why it could not look.
type Found = Result<Vec<Device>, String>;

impl Inventory {
    /// This machine's devices, from the first source that knows any.
    pub(super) fn here(machine: &Machine, variables: &Variables) -> Self {
        let bus = std::cell::LazyCell::new(|| pci::scan(Path::new("/")));
        // A driver knows which devices a container was given and how they are numbered; the bus
        // does not. A Kunlun card can even be two devices.
        let from_nvml = nvml::devices();
        // Once NVML has answered, the other NVIDIA GPUs on the bus are not this job's.
        let nvidia_is_settled = matches!(from_nvml, Ok(Some(_)));
        let may_use = |gpu: &Device| gpu.is_amd || !nvidia_is_settled;
        let sources: [(Kind, &dyn Fn() -> Found); 5] = [
            (Kind::Gpu, &|| from_nvml.clone().map(Option::unwrap_or_default)),
            (Kind::Gpu, &|| Ok(bus.of_kind(Kind::Gpu).into_iter().filter(may_use).collect())),
            (Kind::Gpu, &|| if nvidia_is_settled { Ok(Vec::new()) } else { tools::nvidia_smi() }),
            (Kind::Xpu, &|| tools::xpu_smi(variables)),
            (Kind::Xpu, &|| Ok(bus.of_kind(Kind::Xpu))),
        ];
        let mut trouble = None;
        for (kind, look) in sources {
            match look() {
                Ok(devices) if devices.is_empty() => {}
                Ok(devices) => return Self { kind, devices, trouble }.located_on(machine),
                Err(cause) => trouble = trouble.or(Some(cause)),
            }
        }
        Self { trouble, ..Self::default() }
    }

    /// The devices on the PCI bus of the snapshot at `root`.
    pub(super) fn from_snapshot(root: &Path) -> Self {
        let bus = pci::scan(root);
        let inventory = |kind| Self { kind, devices: bus.of_kind(kind), trouble: None };
        let mut kinds = [Kind::Gpu, Kind::Xpu].into_iter().map(inventory);
        kinds.find(|found| !found.devices.is_empty()).unwrap_or_default()
    }

    /// The devices in a file of `nvidia-smi` or `xpu-smi` output, just as it describes them.
    pub(super) fn from_smi_file(path: &Path) -> Result<Self, String> {
        let inventory = smi::read(path).and_then(|text| smi::parse(&text));
        inventory.map_err(|cause| format!("{}: {cause}", path.display()))
    }

    /// Completes each device's node from its CPUs, and its CPUs from its node. The node counts for
    /// more, since tools cut long CPU lists short without a sign.
    pub(super) fn located_on(mut self, machine: &Machine) -> Self {
        for device in &mut self.devices {
            let named = device.numa_node.and_then(|id| machine.node(id));
            if let Some(node) = named.filter(|node| !node.cpus.is_empty()) {
                device.cpus = Some(node.cpus.clone());
                continue;
            }
            let online = device.cpus.take().map(|cpus| cpus.within(&machine.cpus));
            device.cpus = online.filter(|cpus| !cpus.is_empty());
            // A device that is near every CPU is one whose place the firmware does not tell.
            let near = device.cpus.as_ref().filter(|cpus| **cpus != machine.cpus);
            let node = near.and_then(|cpus| machine.node_of(cpus));
            device.numa_node = node.map(|node| node.id).or(device.numa_node);
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::testing::{cpus, regular};

    #[test]
    fn nodes_and_cpu_lists_complete_each_other() {
        let locate = |numa_node, list: Option<&str>| {
            let devices = vec![Device { numa_node, cpus: list.map(cpus), ..Device::default() }];
            let located =
                Inventory { devices, ..Inventory::default() }.located_on(&regular(2, 4, 1));
            (located.devices[0].numa_node, located.devices[0].cpus.clone())
        };
        assert_eq!(locate(Some(1), Some("4-5")), (Some(1), Some(cpus("4-7"))), "a cut list");
        assert_eq!(locate(Some(1), None), (Some(1), Some(cpus("4-7"))));
        assert_eq!(locate(None, Some("4-11")), (Some(1), Some(cpus("4-7"))), "offline CPUs");
        assert_eq!(locate(None, Some("0-7")), (None, Some(cpus("0-7"))));
        assert_eq!(locate(None, Some("32-63")), (None, None));
    }
}
