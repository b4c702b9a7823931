//! Parses what `nvidia-smi topo` and `xpu-smi topology` print, raw or pasted from a terminal.
//!
//! A matrix has a heading, and a row per device: its label, one link type per column, then the
//! affinity cells. Link types are words and affinities start with a digit, so the cells can be
//! found whether tabs, bars or spaces part them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::{Device, Inventory, Kind};
use crate::files::{Fallback, decode_text};
use crate::topology::{CpuSet, sysfs};

/// The most output that is read. A matrix of 72 GPUs and as many network cards takes a tenth of it.
pub const MAX_BYTES: usize = 1 << 20;

const CPU_HEADING: &str = "CPU AFFINITY";
const NODE_HEADING: &str = "NUMA AFFINITY";
const NEAREST_NODE_LABEL: &str = "NUMA IDS OF CLOSEST CPU:";

/// A saved output's text. PowerShell saves it as UTF-16.
pub fn read(path: &Path) -> Result<String, String> {
    // The launcher and its actor each read it, and a pipe would serve only the first.
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return Err("not a regular file; save the tool's output in one".to_owned());
    }
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|cause| cause.to_string())?;
    if bytes.len() > MAX_BYTES {
        return Err("over 1 MiB, too large for a tool's output".to_owned());
    }
    Ok(decode_text(bytes, Fallback::None))
}

/// The devices in a matrix, or in the replies to `nvidia-smi topo -C`, one per device. The output
/// of `lscpu` may follow, to give the CPUs of their nodes.
pub fn parse(text: &str) -> Result<Inventory, String> {
    let text = plain(text);
    let mut inventory = matrix(&text)?;
    if inventory.devices.is_empty() {
        let replies = text.lines().filter_map(|line| sysfs::field(line, NEAREST_NODE_LABEL));
        let device = |(index, ids): (usize, &str)| match first_id(ids) {
            None if ids != "N/A" => Err(format!("GPU {index} is near {ids:?}, which is no node")),
            numa_node => Ok(Device { index, numa_node, ..Device::default() }),
        };
        inventory.devices = replies.enumerate().map(device).collect::<Result<_, _>>()?;
    }
    if inventory.devices.is_empty() {
        return Err("no devices found; save the whole output of `nvidia-smi topo -m` or \
                    `xpu-smi topology -m`"
            .to_owned());
    }
    let nodes = lscpu_nodes(&text);
    for device in &mut inventory.devices {
        let listed = nodes.iter().find(|(id, _)| Some(*id) == device.numa_node);
        device.cpus = listed.map(|(_, cpus)| cpus.clone()).or(device.cpus.take());
    }
    Ok(inventory)
}

/// The text in capitals, with one kind of line end and cell separator, and no terminal codes.
fn plain(text: &str) -> String {
    let mut pieces = text.split('\u{1b}');
    let start = pieces.next().into_iter();
    let after_codes = pieces.map(|piece| piece.split_once('m').map_or(piece, |(_, rest)| rest));
    let text = start.chain(after_codes).collect::<String>().to_ascii_uppercase();
    text.replace('\r', "\n")
        .replace('|', "\t")
        .replace(['\u{a0}', '\0'], " ")
        .replace('\u{feff}', "")
}

fn matrix(text: &str) -> Result<Inventory, String> {
    let mut inventory = Inventory::default();
    let mut lines = text.lines().skip_while(|line| !line.contains(CPU_HEADING));
    let Some(heading) = lines.next() else { return Ok(inventory) };
    for line in lines.take_while(|line| !line.contains(CPU_HEADING)) {
        let Some((kind, index, cells)) = split_label(line) else { continue };
        // Each tile of an Intel device has a row.
        if inventory.devices.last().is_some_and(|last| last.index >= index) {
            continue;
        }
        let (cpus, nodes) = affinity_cells(cells, heading);
        let cpus = cpus.map(str::parse).transpose();
        let cpus = cpus.map_err(|cause| format!("the CPU affinity of {kind} {index}: {cause}"))?;
        let numa_node = nodes.and_then(first_id);
        inventory.kind = kind;
        inventory.devices.push(Device { index, cpus, numa_node, ..Device::default() });
    }
    Ok(inventory)
}

/// Splits a device's row after its label: `GPU3`, `XPU3`, or Intel's `GPU 3/0`.
fn split_label(line: &str) -> Option<(Kind, usize, &str)> {
    let line = line.trim_start();
    let rest = line.strip_prefix("GPU").or_else(|| line.strip_prefix("XPU"))?.trim_start();
    let (label, cells) = rest.split_once(char::is_whitespace)?;
    let (index, kind) = match label.split_once('/') {
        Some((index, _tile)) => (index, Kind::Xpu),
        None => (label, if line.starts_with('X') { Kind::Xpu } else { Kind::Gpu }),
    };
    // Every row has the mark of the device's link to itself; other tables that name devices do not.
    let has_diagonal = cells.split_whitespace().any(|cell| cell == "X" || cell == "S");
    has_diagonal.then_some((kind, index.parse().ok()?, cells))
}

/// A row's CPU list and node list.
fn affinity_cells<'a>(cells: &'a str, heading: &str) -> (Option<&'a str>, Option<&'a str>) {
    let is_list = |cell: &&str| cell.starts_with(|first: char| first.is_ascii_digit());
    let is_link = |cell: &&str| !is_list(cell) && *cell != "N/A";
    let mut values: Vec<&str> = cells.split_whitespace().skip_while(is_link).collect();
    let has_nodes = heading.contains(NODE_HEADING);
    let columns = 1 + usize::from(has_nodes) + usize::from(heading.contains("NUMA ID"));
    // Only the CPU cell is ever left empty; the others say N/A.
    if values.len() < columns && cpu_cell_is_empty(cells, &values) {
        values.insert(0, "");
    }
    let value = |column: usize| values.get(column).copied().filter(is_list);
    (value(0), value(1).filter(|_| has_nodes))
}

/// Tells an empty first cell from a row that lost its end. A range can only be CPUs.
fn cpu_cell_is_empty(cells: &str, values: &[&str]) -> bool {
    values.first().is_some_and(|first| {
        let after_empty_cell = cells.contains(&format!("\t\t{first}"));
        after_empty_cell || !first.contains(['-', ','])
    })
}

/// Of several nodes, the first is the one with CPUs; the rest are the device's memory.
fn first_id(ids: &str) -> Option<usize> {
    ids.split([',', '-']).next()?.trim().parse().ok()
}

/// The lines such as `NUMA NODE1 CPU(S): 4-7` that name any CPUs.
fn lscpu_nodes(text: &str) -> Vec<(usize, CpuSet)> {
    let node = |line: &str| {
        let (id, cpus) = line.trim_start().strip_prefix("NUMA NODE")?.split_once(" CPU(S):")?;
        Some((id.parse().ok()?, cpus.parse().ok()?))
    };
    text.lines().filter_map(node).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::testing::{cpus, mutations, tree, vectors};

    const RAW: &str = "\t\u{1b}[4mGPU0\tGPU1\tNIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\u{1b}[0m\n\
        GPU0\t X \tNV4\tPIX\t0-5,12-17\t0,2-3\t\t2\n\
        GPU1\tNV4\t X \tSYS\t\t1\t\tN/A\n\
        NIC0\tPIX\tSYS\t X \t\t\t\t\n\nLegend:\n\n  X    = Self\n";

    fn places(text: &str) -> Vec<(usize, Option<CpuSet>, Option<usize>)> {
        let devices = parse(text).unwrap().devices.into_iter();
        devices.map(|device| (device.index, device.cpus, device.numa_node)).collect()
    }

    #[test]
    fn a_pasted_matrix_reads_like_the_raw_one() {
        let expected = [(0, Some(cpus("0-5,12-17")), Some(0)), (1, None, Some(1))];
        assert_eq!(places(RAW), expected);
        assert_eq!(places(&RAW.replace('\t', "    ")), expected);
        assert_eq!(
            places(&format!("\u{feff}$ nvidia-smi\r\n{}", RAW.replace('\n', "\r\n"))),
            expected
        );
        assert_eq!(places(&RAW.to_lowercase()), expected);
    }

    #[test]
    fn tiles_make_one_xpu() {
        let text = "  GPU 0/0|GPU 0/1|GPU 1/0|CPU Affinity\n\
            GPU 0/0 |S  |MDF|XL8|0-3\nGPU 0/1 |MDF|S  |XL8|0-3\nGPU 1/0 |XL8|XL8|S  |4\n";
        assert_eq!(parse(text).unwrap().kind, Kind::Xpu);
        assert_eq!(places(text), [(0, Some(cpus("0-3")), None), (1, Some(cpus("4")), None)]);
    }

    #[test]
    fn the_nearest_node_is_the_first_of_a_reply() {
        let text = "NUMA IDs of closest CPU: 1,3\nNUMA IDs of closest CPU: N/A\n";
        assert_eq!(places(text), [(0, None, Some(1)), (1, None, None)]);
    }

    #[test]
    fn lscpu_vectors_give_their_nodes_cpus() {
        for case in vectors("core_list")["lscpu_cases"].as_array().unwrap() {
            let lscpu = case["lscpu"].as_str().unwrap();
            let found = places(&format!("NUMA IDs of closest CPU: {}\n{lscpu}", case["node"]));
            assert_eq!(serde_json::json!(found[0].1), case["expected"], "{}", case["name"]);
        }
    }

    #[test]
    fn bad_files_are_refused_with_their_cause() {
        assert!(parse("command not found").unwrap_err().contains("nvidia-smi topo -m"));
        assert!(parse(&RAW.replace("0-5", "5-0")).unwrap_err().contains("GPU 0"));
        let root = tree(&[("large", &" ".repeat(MAX_BYTES + 1))]);
        assert!(read(&root.path().join("large")).unwrap_err().contains("1 MiB"));
        assert!(read(Path::new("/dev/null")).unwrap_err().contains("regular file"));
        assert!(parse("NUMA IDs of closest CPU: 1st").unwrap_err().contains("no node"));
    }

    #[test]
    fn damaged_output_never_panics() {
        for text in mutations(&format!("{RAW}NUMA node1 CPU(s): 6-11\n")) {
            if let Ok(inventory) = parse(&text) {
                assert!(inventory.devices.is_sorted_by(|a, b| a.index < b.index));
            }
        }
    }
}
