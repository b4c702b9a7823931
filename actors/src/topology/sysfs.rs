//! Reads the kernel's small text files. One that is absent or unreadable is simply unknown.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use super::CpuSet;

/// The most that is read of one file. Only a mount table comes near it.
const MAX_FILE_BYTES: u64 = 4 << 20;

/// A file's text, without the white space and NUL bytes that kernels end it with.
pub fn text(path: impl AsRef<Path>) -> Option<String> {
    let mut bytes = Vec::with_capacity(256);
    File::open(path).ok()?.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    Some(text.trim_matches(|c: char| c.is_whitespace() || c == '\0').to_owned())
}

/// A file that holds a list such as `0-3,8`.
pub fn list(path: impl AsRef<Path>) -> Option<CpuSet> {
    text(path)?.parse().ok()
}

/// A set that `folder` gives as a list, or on old kernels only as a mask.
pub fn list_or_mask(folder: &Path, list_name: &str, mask_name: &str) -> Option<CpuSet> {
    list(folder.join(list_name)).or_else(|| CpuSet::from_mask(&text(folder.join(mask_name))?))
}

/// A file that holds a number such as `0x10de`.
pub fn hex(path: impl AsRef<Path>) -> Option<u32> {
    u32::from_str_radix(text(path)?.strip_prefix("0x")?, 16).ok()
}

/// What follows `label` on the first line of `text` that has it.
pub fn field<'a>(text: &'a str, label: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.split_once(label)?.1.trim()))
}

/// The entries of `folder`, sorted by name.
pub fn entries(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// The entries of `folder` that are named `prefix` and a number, sorted by that number.
pub fn numbered(folder: &Path, prefix: &str) -> Vec<(usize, PathBuf)> {
    let number = |path: &Path| path.file_name()?.to_str()?.strip_prefix(prefix)?.parse().ok();
    let mut found: Vec<_> =
        entries(folder).into_iter().filter_map(|path| Some((number(&path)?, path))).collect();
    found.sort();
    found
}
