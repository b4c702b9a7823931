//! NVIDIA's GPUs as their driver lists them. Its library is loaded at run time, if it is there.

use std::ffi::c_ulong;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use super::{Device, pci};
use crate::topology::CpuSet;
use crate::topology::cpu_set::MAX_CPUS;

/// Waking eight idle GPUs takes seconds; a GPU that has fallen off the bus can take for ever.
const TIME_LIMIT: Duration = Duration::from_secs(15);

/// The GPUs that this process may open, or `None` if the library is not installed.
pub fn devices() -> Result<Option<Vec<Device>>, String> {
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new()
        .name("noderun-nvml".to_owned())
        .spawn(move || sender.send(ask_driver()))
        .map_err(|cause| format!("NVML could not be asked: {cause}"))?;
    match receiver.recv_timeout(TIME_LIMIT) {
        Ok(answer) => answer.map_err(|cause| format!("NVML failed: {cause}")),
        Err(_) => Err(format!("NVML did not answer in {} s", TIME_LIMIT.as_secs())),
    }
}

fn ask_driver() -> Result<Option<Vec<Device>>, NvmlError> {
    let nvml = match Nvml::init() {
        Err(NvmlError::LibloadingError(_)) => return Ok(None),
        Err(NvmlError::DriverNotLoaded | NvmlError::NoPermission) => return Ok(Some(Vec::new())),
        started => started?,
    };
    let mut devices = Vec::new();
    for index in 0..nvml.device_count()? {
        match nvml.device_by_index(index) {
            // CUDA does not number a GPU that the cgroup forbids.
            Err(NvmlError::NoPermission) => {}
            gpu => devices.push(describe(devices.len(), &gpu?)),
        }
    }
    Ok(Some(devices))
}

fn describe(index: usize, gpu: &nvml_wrapper::Device<'_>) -> Device {
    let on_bus = gpu.pci_info().map_or_else(
        |_| Device { index, ..Device::default() },
        |at| {
            let address = format!("{:04x}:{:02x}:{:02x}.0", at.domain, at.bus, at.device);
            pci::device(index, &Path::new("/sys/bus/pci/devices").join(address))
        },
    );
    let affinity = || gpu.cpu_affinity(MAX_CPUS / c_ulong::BITS as usize).ok();
    let instances = (0..gpu.mig_device_count().unwrap_or(0))
        .filter_map(|instance| gpu.mig_device_by_index(instance).ok()?.uuid().ok());
    Device {
        cpus: on_bus.cpus.clone().or_else(|| Some(CpuSet::from_words(&affinity()?))),
        name: gpu.name().ok(),
        uuids: gpu.uuid().into_iter().chain(instances).collect(),
        ..on_bus
    }
}
