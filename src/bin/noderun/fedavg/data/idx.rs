//! A folder of IDX files, named as MNIST's are.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::array::{Array, Element, Kind};
use super::file;
use super::part::{Part, Parts};
use crate::output::file_name;

pub fn has_images(folder: &Path) -> Result<bool> {
    Ok(find(&file::list(folder)?, &["train"], "images")?.is_some())
}

pub fn read(folder: &Path) -> Result<Parts> {
    let files = file::list(folder)?;
    let train = read_pair(&files, &["train"])?.context(
        "it has no train-images-idx3-ubyte and train-labels-idx1-ubyte, gzipped or not, nor \
         CIFAR's .bin files or LEAF's .json files; for a CSV or .npz file, name the file itself",
    )?;
    Ok((train, read_pair(&files, &["t10k", "test"])?))
}

fn read_pair(files: &[PathBuf], split: &[&str]) -> Result<Option<Part>> {
    match (find(files, split, "images")?, find(files, split, "labels")?) {
        (Some(images), Some(labels)) => {
            let labels = read_array(labels)?;
            read_array(images)?.into_part(Some(&labels), None).map(Some)
        }
        (Some(images), None) => bail!("{} has no file of labels beside it", file_name(images)),
        (None, Some(labels)) => bail!("{} has no file of images beside it", file_name(labels)),
        (None, None) => Ok(None),
    }
}

/// The one file for a split and a role. An unzipped copy goes before its original.
fn find<'a>(files: &'a [PathBuf], split: &[&str], role: &str) -> Result<Option<&'a Path>> {
    let mut found = files.iter().filter(|path| {
        let name = file_name(path).to_lowercase();
        (name.ends_with("ubyte") || name.ends_with(".gz") || name.ends_with(".idx"))
            && !name.starts_with('.')
            && name.contains(role)
            && split.iter().any(|split| name.contains(split))
    });
    let Some(first) = found.next() else { return Ok(None) };
    if let Some(other) = found.find(|other| other.with_extension("") != *first) {
        let (first, other) = (file_name(first), file_name(other));
        bail!("it has both {first} and {other}; keep one data set in a folder");
    }
    Ok(Some(first))
}

fn read_array(path: &Path) -> Result<Array> {
    parse(file_name(path), file::read(path).with_context(|| file_name(path))?)
}

/// Two zeros, a type, a number of dimensions, their sizes, and the values; all big-endian.
pub fn parse(name: String, mut bytes: Vec<u8>) -> Result<Array> {
    let (kind, size, dimensions) = match bytes[..] {
        [0, 0, 0x08, dimensions, ..] => (Kind::Unsigned, 1, dimensions),
        [0, 0, 0x09, dimensions, ..] => (Kind::Signed, 1, dimensions),
        [0, 0, 0x0b, dimensions, ..] => (Kind::Signed, 2, dimensions),
        [0, 0, 0x0c, dimensions, ..] => (Kind::Signed, 4, dimensions),
        [0, 0, 0x0d, dimensions, ..] => (Kind::Float, 4, dimensions),
        [0, 0, 0x0e, dimensions, ..] => (Kind::Float, 8, dimensions),
        _ => bail!("{name} is not an IDX file, or is truncated; fetch it again"),
    };
    let header = 4 + 4 * usize::from(dimensions);
    let sides =
        bytes.get(4..header).with_context(|| format!("{name} is truncated; fetch it again"))?;
    let shape = sides.as_chunks().0.iter().map(|&side| u32::from_be_bytes(side) as usize).collect();
    bytes.drain(..header);
    let element = Element { kind, size, big_endian: true };
    Array { name, element, shape, column_major: false, bytes }.checked()
}
