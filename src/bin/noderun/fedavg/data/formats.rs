//! Telling a file's format, and reading it with the reader for that.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::notes::Notes;
use super::part::{Encoder, Numeric, Part, Parts};
use super::table::Lacking;
use super::table_file::{self, Request};
use super::{Notation, Options, Usage, Volume, cifar, file, idx, leaf, npz};

const DIGITS: &[u8] = include_bytes!("digits.csv.gz");

pub fn read(path: &Path, request: Request, notes: &mut Notes) -> Result<Parts> {
    let name = path.display().to_string();
    let checked = |mut part: Part| {
        part.file.clone_from(&name);
        ensure!(part.len() > 0, "it has no samples");
        ensure!(u32::try_from(part.len()).is_ok(), "it has more than {} samples", u32::MAX);
        if !request.options.positive.is_empty() {
            part.mark_positive(&request.options.positive);
        }
        if request.usage != Usage::Prediction {
            part.check_labels()?;
        }
        Ok(part)
    };
    let parts = read_unchecked(path, &name, request, notes)
        .and_then(|(train, test)| Ok((checked(train)?, test.map(checked).transpose()?)));
    parts.with_context(|| format!("cannot use {name}"))
}

/// Reads the samples that a file sets apart for testing, or else all. They need not name clients.
pub fn read_tests(path: &Path, request: Request, notes: &mut Notes) -> Result<Part> {
    // Files without names must have the same layout, so there the clients' column stays.
    let mut options = request.options.clone();
    options.client_column.take_if(|column| column.parse::<usize>().is_err());
    let (whole, set_apart) = read(path, Request { options: &options, ..request }, notes)?;
    Ok(set_apart.unwrap_or(whole))
}

fn read_unchecked(path: &Path, name: &str, request: Request, notes: &mut Notes) -> Result<Parts> {
    let Request { options, usage, .. } = request;
    let require_no_columns = || {
        let are_named = options.label.is_some()
            || options.client_column.is_some()
            || !options.ignore_columns.is_empty()
            || !options.categorical.is_empty();
        ensure!(
            !are_named || usage == Usage::Prediction,
            "these data have no columns to name; give a table to --data"
        );
        Ok(())
    };
    if path == Path::new("digits") {
        require_no_columns()?;
        return Ok((digits()?, None));
    }
    if path.is_dir() {
        if let Some(parts) = cifar::read(path, options.label.as_deref())? {
            return Ok(parts);
        }
        require_no_columns()?;
        let leaf = if idx::has_images(path)? { None } else { leaf::read_folder(path)? };
        return leaf.map_or_else(|| idx::read(path), Ok);
    }
    let bytes = file::read(path)?;
    let text = match bytes.as_slice() {
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => return npz::read(bytes, options, usage),
        [0x93, b'N', b'U', b'M', ..] => {
            bail!("an .npy file holds one array; save both with numpy.savez(path, x=x, y=y)")
        }
        [0, 0, 8..=14, ..] => bail!("this is one IDX file; name the folder that holds it"),
        _ => file::decode(bytes)?,
    };
    if leaf::is_json(&text) {
        require_no_columns()?;
        return Ok((leaf::read(&text)?, None));
    }
    Ok((table_file::read(name, &text, request, notes)?, None))
}

fn digits() -> Result<Part> {
    let notation = Notation { header: Some(false), ..Notation::default() };
    let options = Options { notation, ..Options::default() };
    let request = Request { options: &options, usage: Usage::Training, like: None };
    let (text, notes) = (file::decode(file::inflate(DIGITS)?)?, &mut Notes::default());
    let image = Some(Volume { channels: 1, height: 8, width: 8 });
    let encoder = Encoder { columns: &[], has_header: false, image, lacking: Lacking::Refused };
    let Numeric { shape, features, labels, .. } =
        encoder.encode(table_file::read("digits", &text, request, notes)?, notes)?;
    Ok(Part::of_array(shape, features, labels, None))
}
