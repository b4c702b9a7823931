//! A rank's accelerator.

use noderun_actors::topology::{Kind, Survey};

use super::local_rank::LocalRank;
use crate::{Error, Node, Result};

/// A family of accelerators.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// NVIDIA's or AMD's.
    Gpu,
    /// Kunlun's or Intel's.
    Xpu,
}

/// The accelerator that is a rank's own.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Device {
    /// Its family.
    pub kind: DeviceKind,
    /// Its number among the devices that this process sees: what to pass to CUDA or a framework.
    pub ordinal: usize,
    /// What the vendor's tool calls it: an index among all of the host's devices, or a UUID.
    pub id: String,
    /// The NUMA node nearest it, if that is known.
    pub numa_node: Option<usize>,
    /// The CPUs nearest it, ascending; none if that is unknown.
    pub cpus: Vec<usize>,
}

/// This rank's device: the one at its local rank in `CUDA_VISIBLE_DEVICES` or its like, or among
/// all of the host's if no such list is set.
///
/// # Errors
///
/// [`Error::Invalid`] if the host has no device, or more ranks than devices. Every rank there gets
/// it, provided that the launcher says how many they are.
pub fn device() -> Result<Device> {
    device_in(&Survey::here())
}

impl Node {
    /// As [`device`], but the node looks for the host's devices only once, however often it is asked.
    ///
    /// # Errors
    ///
    /// As for [`device`].
    pub fn device(&self) -> Result<Device> {
        device_in(&self.system().topology().survey().map_err(Error::invalid)?)
    }
}

fn device_in(survey: &Survey) -> Result<Device> {
    let local = LocalRank::read(&survey.variables).map_err(Error::invalid)?;
    let mut visible = survey.visible_devices();
    let ranks = local.size.unwrap_or(local.rank + 1);
    if ranks > visible.len() {
        return Err(Error::invalid(shortage(survey, ranks, visible.len())));
    }
    let assigned = visible.swap_remove(local.rank);
    let found = assigned.device.unwrap_or_default();
    Ok(Device {
        kind: match assigned.kind {
            Kind::Gpu => DeviceKind::Gpu,
            Kind::Xpu => DeviceKind::Xpu,
        },
        ordinal: local.rank,
        id: assigned.id,
        numa_node: found.numa_node,
        cpus: found.cpus.unwrap_or_default().iter().collect(),
    })
}

fn shortage(survey: &Survey, ranks: usize, devices: usize) -> String {
    let inventory = survey.inventory();
    let cause = inventory.chosen_by(&survey.variables).or_else(|| inventory.trouble.clone());
    let cause = cause.map(|cause| format!(" ({cause})")).unwrap_or_default();
    match devices {
        0 => {
            format!("no GPU or XPU is visible{cause}; `noderun topology` shows what this host has")
        }
        _ => format!(
            "this host has {ranks} ranks and devices for only {devices}{cause}; start one rank per \
             device, as `noderun --nproc-per-node gpu` does"
        ),
    }
}
