//! A [`State`] as a safetensors file, for disks and for ranks that join.
//!
//! The model's tensors are named `parameter.NAME` and `buffer.NAME`, `strategy` is the strategy's
//! memory, and `record` is the rest as JSON. The metadata has the format, its version, and a
//! digest of all tensors.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::{fs, io};

use noderun_actors::files;

use super::scalar::Values;
use super::tensor_file::{self, Metadata};
use super::tensors::{Kind, Tensor, sha256};
use super::{Fault, State, Tensors};
use crate::{Error, Result};

const FORMAT: &str = "noderun-checkpoint";
const VERSION: u32 = 1;

impl State {
    /// Writes `checkpoint-ROUND.safetensors` into `folder`, which is made if need be, and then
    /// removes the checkpoints of earlier rounds.
    ///
    /// A crash leaves a whole checkpoint. Later ones are never touched, so a rank that wakes after
    /// the job went on without it does no harm; for the same reason, each run needs its own folder.
    ///
    /// # Errors
    ///
    /// [`Error::Io`], with the file that could not be written or removed.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let (folder, round) = (folder.as_ref(), self.rounds().len());
        let path = folder.join(format!("checkpoint-{round:06}.safetensors"));
        fs::create_dir_all(folder)
            .and_then(|()| files::write(&path, &self.encode()?))
            // The new name must be on the disk before the old one goes.
            .and_then(|()| fs::File::open(folder)?.sync_all())
            .map_err(|error| Error::io(&path, error))?;
        for (_, older) in checkpoints(folder)?.range(..round) {
            unless_missing(fs::remove_file(older)).map_err(|error| Error::io(older, error))?;
        }
        Ok(())
    }

    /// Reads the latest checkpoint in `folder`. `None` if there is none, or no such folder.
    ///
    /// # Errors
    ///
    /// [`Fault::Checkpoint`] if it is damaged or in a later format, and [`Error::Io`] if it cannot
    /// be read.
    pub fn load(folder: impl AsRef<Path>) -> Result<Option<Self>> {
        let mut vanished = None;
        while let Some((_, path)) = checkpoints(folder.as_ref())?.pop_last() {
            match fs::read(&path) {
                Ok(bytes) => {
                    let state = Self::decode(&bytes);
                    return Ok(Some(state.map_err(|problem| Fault::Checkpoint { path, problem })?));
                }
                // A running job has just replaced it with a later one.
                Err(error) if is_missing(&error) && vanished.as_ref() != Some(&path) => {
                    vanished = Some(path);
                }
                Err(error) => return Err(Error::io(path, error)),
            }
        }
        Ok(None)
    }

    pub(super) fn encode(&self) -> io::Result<Vec<u8>> {
        let record = serde_json::to_vec(&self.record)?;
        let record = Tensor::copy_of(Kind::Buffer, (&record).into());
        let memory = Tensor::copy_of(Kind::Buffer, (&self.memory).into());
        let model = self.model.iter().map(|(name, t)| (format!("{}.{name}", t.kind.name()), t));
        let entries: BTreeMap<String, &Tensor> = model
            .chain([("record".to_owned(), &record), ("strategy".to_owned(), &memory)])
            .collect();
        let entries = entries.iter().map(|(name, &tensor)| (name.as_str(), tensor));
        let metadata = [
            ("format", FORMAT.to_owned()),
            ("version", VERSION.to_string()),
            ("sha256", sha256(entries.clone())),
        ];
        let metadata = metadata.map(|(key, value)| (key.to_owned(), value));
        tensor_file::encode(entries, Metadata::from(metadata))
    }

    /// The error says what is wrong with the bytes.
    pub(super) fn decode(bytes: &[u8]) -> Result<Self, String> {
        // The version comes first, since a later one may hold tensors that this one cannot read.
        let metadata = tensor_file::decode_metadata(bytes).map_err(damaged)?;
        check_format(&metadata)?;
        let entries = tensor_file::decode(bytes).map_err(damaged)?;
        if metadata.get("sha256") != Some(&entries.sha256()) {
            return Err(damaged("it is damaged (its contents do not match their checksum)"));
        }

        let (mut model, mut memory, mut record) = (Tensors::new(), Vec::new(), Vec::new());
        for (entry, Tensor { shape, values, .. }) in entries.by_name {
            match (model_entry(&entry), values) {
                (Some((kind, name)), values) => {
                    model.insert(name.to_owned(), Tensor { kind, shape, values });
                }
                (None, Values::F64(values)) if entry == "strategy" => memory = values,
                (None, Values::U8(json)) if entry == "record" => record = json,
                (None, _) => return Err(damaged(format!("it has an unknown entry `{entry}`"))),
            }
        }
        let record = serde_json::from_slice(&record)
            .map_err(|error| damaged(format!("its record cannot be read ({error})")))?;
        Ok(Self { model, memory, record })
    }
}

fn check_format(metadata: &Metadata) -> Result<(), String> {
    if metadata.get("format").is_none_or(|format| format != FORMAT) {
        return Err("it holds tensors, but is no checkpoint of a run".to_owned());
    }
    match metadata.get("version").and_then(|version| version.parse().ok()) {
        Some(VERSION) => Ok(()),
        Some(later) if later > VERSION => Err(format!(
            "it has format version {later}, and this noderun reads version {VERSION}; \
             resume it with a newer noderun"
        )),
        _ => Err(damaged("it is damaged (it has no valid format version)")),
    }
}

/// The kind and the name of the model's tensor that `entry` holds, if it holds one.
fn model_entry(entry: &str) -> Option<(Kind, &str)> {
    let (prefix, name) = entry.split_once('.')?;
    Some((Kind::ALL.into_iter().find(|kind| kind.name() == prefix)?, name))
}

fn damaged(problem: impl Display) -> String {
    format!("{problem}; restore it from a copy, or start a new run")
}

/// The checkpoints in `folder`, by round.
fn checkpoints(folder: &Path) -> Result<BTreeMap<usize, PathBuf>> {
    let round_of = |path: &Path| {
        let name = path.file_name()?.to_str()?;
        name.strip_prefix("checkpoint-")?.strip_suffix(".safetensors")?.parse().ok()
    };
    let list = || fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect();
    let paths: Vec<PathBuf> = unless_missing(list()).map_err(|error| Error::io(folder, error))?;
    Ok(paths.into_iter().filter_map(|path| Some((round_of(&path)?, path))).collect())
}

fn is_missing(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::NotFound
}

fn unless_missing<T: Default>(result: io::Result<T>) -> io::Result<T> {
    result.or_else(|error| if is_missing(&error) { Ok(T::default()) } else { Err(error) })
}
