//! Accelerators as sysfs lists them, which needs no driver.

use std::path::{Path, PathBuf};

use super::{Device, Kind};
use crate::topology::sysfs;

const NVIDIA: u32 = 0x10de;
const AMD: u32 = 0x1002;
const INTEL: u32 = 0x8086;
const KUNLUN: u32 = 0x1d22;

const DISPLAY: u32 = 0x03;
const COMMUNICATION: u32 = 0x07;
const ACCELERATOR: u32 = 0x12;

/// The accelerators on a bus, by address, each with its vendor.
pub struct Bus(Vec<(u32, PathBuf)>);

/// Reads the bus of the machine at `root`.
pub fn scan(root: &Path) -> Bus {
    let functions = sysfs::entries(root.join("sys/bus/pci/devices")).into_iter();
    Bus(functions.filter_map(|folder| Some((accelerator_vendor(&folder)?, folder))).collect())
}

/// Who made this function, if it computes. A server's or a virtual machine's screen does not.
fn accelerator_vendor(folder: &Path) -> Option<u32> {
    let class = sysfs::hex(folder.join("class"))? >> 16;
    if ![DISPLAY, COMMUNICATION, ACCELERATOR].contains(&class) {
        return None;
    }
    // Only a trimmed snapshot lacks the vendor.
    let vendor = sysfs::hex(folder.join("vendor")).unwrap_or(NVIDIA);
    let built_in = folder.file_name()?.to_str()?.starts_with("0000:00:02.");
    match (vendor, class) {
        (NVIDIA, DISPLAY) | (AMD, DISPLAY | ACCELERATOR) | (KUNLUN, _) => Some(vendor),
        (INTEL, DISPLAY) if !built_in => Some(vendor),
        _ => None,
    }
}

impl Bus {
    /// The devices of one vendor, since each vendor counts its own from 0.
    pub fn of_kind(&self, kind: Kind) -> Vec<Device> {
        let vendors = match kind {
            Kind::Gpu => [NVIDIA, AMD],
            Kind::Xpu => [KUNLUN, INTEL],
        };
        let chosen = vendors.into_iter().find(|vendor| self.0.iter().any(|(by, _)| by == vendor));
        let folders = self.0.iter().filter(|(vendor, _)| Some(*vendor) == chosen);
        folders.enumerate().map(|(index, (_, folder))| device(index, folder)).collect()
    }
}

/// The device whose sysfs folder this is.
pub fn device(index: usize, folder: &Path) -> Device {
    Device {
        index,
        numa_node: sysfs::text(folder.join("numa_node")).and_then(|id| id.parse().ok()),
        cpus: sysfs::list_or_mask(folder, "local_cpulist", "local_cpus"),
        pci: folder.file_name().map(|address| address.display().to_string()),
        is_amd: sysfs::hex(folder.join("vendor")) == Some(AMD),
        ..Device::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::testing::tree;

    fn addresses(functions: &[(&str, &str, &str)], kind: Kind) -> Vec<String> {
        let root = tree(&[]);
        for (address, class, vendor) in functions {
            let folder = root.path().join("sys/bus/pci/devices").join(address);
            std::fs::create_dir_all(&folder).unwrap();
            std::fs::write(folder.join("class"), class).unwrap();
            std::fs::write(folder.join("vendor"), vendor).unwrap();
        }
        scan(root.path()).of_kind(kind).into_iter().filter_map(|device| device.pci).collect()
    }

    #[test]
    fn screens_sound_and_switches_are_no_accelerators() {
        let bus = [
            ("0000:00:02.0", "0x030000", "0x8086"),
            ("0000:03:00.0", "0x030000", "0x1a03"),
            ("0000:05:00.0", "0x068000", "0x10de"),
            ("0000:06:00.0", "0x030000", "0x1002"),
            ("0000:b1:00.0", "0x030200", "0x10de"),
            ("0000:31:00.0", "0x030000", "0x10de"),
            ("0000:31:00.1", "0x040300", "0x10de"),
        ];
        assert_eq!(addresses(&bus, Kind::Gpu), ["0000:31:00.0", "0000:b1:00.0"]);
        assert!(addresses(&bus, Kind::Xpu).is_empty());
    }

    #[test]
    fn other_vendors_accelerators_are_found() {
        let bus = [("0000:05:00.0", "0x120000", "0x1002"), ("0000:53:00.0", "0x078000", "0x1d22")];
        assert_eq!(addresses(&bus, Kind::Gpu), ["0000:05:00.0"]);
        assert_eq!(addresses(&bus, Kind::Xpu), ["0000:53:00.0"]);
    }
}
