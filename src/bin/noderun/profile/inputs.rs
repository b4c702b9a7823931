//! Finds the traces and records under the paths that a user gave, and reads each once.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use noderun::profile::Profile;
use noderun_actors::profiling::format::{Kind, ORIGINS_FILE, Origins, RANKS_FOLDER};

use super::analysis::Scan;
use super::trace::{self, Contents, Outline};
use super::{BadInput, in_parallel};

const MAX_FILES: usize = 100_000;
const MAX_ORIGINS_BYTES: u64 = 256 << 20;

/// A trace that has been read once.
pub struct Trace {
    pub path: PathBuf,
    pub outline: Outline,
    pub scan: Scan,
    /// The rank whose folder it was carried from.
    pub carried_from: Option<usize>,
}

/// All that was found under the paths, and what had to be skipped.
#[derive(Default)]
pub struct Inputs {
    pub traces: Vec<Trace>,
    pub records: Option<Profile>,
    pub origins: Option<Origins>,
    pub warnings: Vec<String>,
}

impl Inputs {
    /// Whether there is nothing to analyse.
    pub fn is_empty(&self) -> bool {
        self.traces.is_empty() && self.records.is_none()
    }

    /// A file that cannot be used costs a warning, unless a later version wrote it.
    pub fn read(paths: &[PathBuf]) -> Result<Self, BadInput> {
        let mut inputs = Self::default();
        let files = inputs.find(paths)?;
        let ranks_folder = inputs.read_origins(&files)?;
        let scans = in_parallel(&files, |file| {
            let mut scan = Scan::default();
            let contents = trace::read(&file.path, |event| {
                scan.visit(event);
                Ok(())
            });
            scan.finish();
            contents.map(|contents| (contents, Box::new(scan)))
        });

        let mut records = Vec::new();
        for (Found { path, real_path }, read) in files.into_iter().zip(scans) {
            match read {
                Ok((Contents::Trace(outline), scan)) => {
                    let carried_from = ranks_folder.as_ref().and_then(|folder| {
                        real_path.strip_prefix(folder).ok()?.iter().next()?.to_str()?.parse().ok()
                    });
                    inputs.traces.push(Trace { path, outline, scan: *scan, carried_from });
                }
                Ok((Contents::Own(Kind::Node), _)) => match Profile::load_files([&path]) {
                    Ok(_) => records.push(path),
                    Err(error) => inputs.warnings.push(error.to_string()),
                },
                Ok((Contents::Own(Kind::Merged), _)) if paths.contains(&path) => {
                    inputs.skip(&path, "it is a merged trace already; give its folder instead");
                }
                Ok((Contents::Own(_), _)) => {}
                // What is left of its profile would give figures that look whole and are not.
                Ok((Contents::Newer(why), _)) => {
                    return Err(BadInput(format!("cannot read {}: {why}", path.display())));
                }
                Ok((Contents::Other(_), _)) if path.ends_with(super::REPORT_FILE) => {}
                Ok((Contents::Other(why), _)) => inputs.skip(&path, format!("not a trace: {why}")),
                Err(error) => inputs.skip(&path, error),
            }
        }
        inputs.records = Profile::load_files(records).ok();
        for path in
            inputs.records.iter().flat_map(|records| records.stale.clone()).collect::<Vec<_>>()
        {
            inputs.skip(&path, "it is a record of another run or an earlier gather");
        }
        Ok(inputs)
    }

    fn skip(&mut self, path: &Path, why: impl std::fmt::Display) {
        self.warnings.push(format!("skipped {}: {why}", path.display()));
    }

    /// Every regular file under `paths`, once each. Links to folders are followed only if given.
    fn find(&mut self, paths: &[PathBuf]) -> Result<Vec<Found>, BadInput> {
        for path in paths {
            let advice = "give a trace, or a folder of traces";
            path.metadata()
                .map_err(|why| BadInput(format!("{}: {why}; {advice}", path.display())))?;
        }
        let (mut files, mut seen) = (Vec::new(), HashSet::new());
        let mut pending: Vec<_> = paths.iter().rev().map(|path| (path.clone(), true)).collect();
        while let Some((path, given)) = pending.pop() {
            let real_path = match path.canonicalize() {
                Ok(real_path) if seen.insert(real_path.clone()) => real_path,
                Ok(_) => continue,
                Err(error) => {
                    self.skip(&path, error);
                    continue;
                }
            };
            if real_path.is_file() {
                files.push(Found { path, real_path });
            } else if !real_path.is_dir() {
                self.skip(&path, "it is not a regular file, and a trace is read twice");
            } else if !given && path.is_symlink() {
                self.skip(&path, "it is a link to a folder; name it to have it read");
            } else {
                match children(&path) {
                    Ok(children) => pending.extend(children.into_iter().rev().map(|c| (c, false))),
                    Err(error) => self.skip(&path, error),
                }
            }
            if files.len() > MAX_FILES {
                return Err(BadInput(format!(
                    "there are over {MAX_FILES} files; give fewer paths"
                )));
            }
        }
        Ok(files)
    }

    /// Reads the hosts and clocks of the run that `files` belong to. Returns its folder of ranks.
    fn read_origins(&mut self, files: &[Found]) -> Result<Option<PathBuf>, BadInput> {
        let folders: BTreeSet<_> =
            files.iter().flat_map(|file| file.real_path.ancestors().skip(1)).collect();
        let mut found: Option<PathBuf> = None;
        for folder in folders {
            let path = folder.join(ORIGINS_FILE);
            if !path.is_file() || !folder.ends_with(RANKS_FOLDER) {
                continue;
            }
            if let Some(first) = found {
                return Err(BadInput(format!(
                    "{} and {} belong to different runs; give one profile folder at a time",
                    first.display(),
                    folder.display()
                )));
            }
            found = Some(folder.to_owned());
            match load_origins(&path) {
                Ok(origins) => self.origins = Some(origins),
                Err(why) => self.skip(&path, format!("{why}, so clock offsets are unknown")),
            }
        }
        Ok(found)
    }
}

struct Found {
    path: PathBuf,
    real_path: PathBuf,
}

/// What a folder holds, but for hidden names, with shorter names first: `9` comes before `10`.
fn children(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut names =
        fs::read_dir(folder)?.map(|e| Ok(e?.file_name())).collect::<io::Result<Vec<_>>>()?;
    names.retain(|name| !name.as_encoded_bytes().starts_with(b"."));
    names.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
    Ok(names.into_iter().map(|name| folder.join(name)).collect())
}

fn load_origins(path: &Path) -> anyhow::Result<Origins> {
    anyhow::ensure!(path.metadata()?.len() <= MAX_ORIGINS_BYTES, "it is larger than 256 MiB");
    let origins: Origins = serde_json::from_slice(&fs::read(path)?)?;
    origins.noderun.check().map_err(anyhow::Error::msg)?;
    Ok(origins)
}
