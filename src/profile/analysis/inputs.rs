//! Finds the traces and records under the paths that a user gave, and reads each once.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use noderun_actors::profiling::format::{
    Kind, NewerFormat, ORIGINS_FILE, Origins, RANKS_FOLDER, REPORT_FILE,
};

use super::in_parallel;
use super::scan::Scan;
use crate::profile::Profile;
use crate::profile::trace::{self, Contents, Outline};

const XPLANE: &str = ".xplane.pb";
const MAX_FILES: usize = 100_000;
const MAX_ORIGINS_BYTES: u64 = 256 << 20;

/// Why there is no [`Analysis`](super::Analysis).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReadError {
    /// The `paths` hold no trace and no node record. The `warnings` say what was skipped.
    #[error(
        "no trace or node record in {}; give Chrome-format traces, or the profile folder of a run \
         with --profile",
        paths.iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>().join(", ")
    )]
    #[non_exhaustive]
    Empty { paths: Vec<PathBuf>, warnings: Vec<String> },
    /// A path that was given does not exist, or cannot be reached.
    #[error("{}: {cause}; give a trace, or a folder of traces", path.display())]
    #[non_exhaustive]
    Path { path: PathBuf, cause: io::Error },
    /// A later version of noderun wrote this file.
    #[error("cannot read {}: {}", path.display(), NewerFormat(*version))]
    #[non_exhaustive]
    NewerFormat { path: PathBuf, version: u32 },
    /// The paths hold the profiles of two runs.
    #[error(
        "{} and {} belong to different runs; give one profile folder at a time",
        first.display(),
        second.display()
    )]
    #[non_exhaustive]
    DifferentRuns { first: PathBuf, second: PathBuf },
    /// The paths hold more than 100,000 files.
    #[error("there are over {MAX_FILES} files; give fewer paths")]
    TooManyFiles,
}

/// A trace that has been read once.
pub struct Trace {
    pub path: PathBuf,
    pub outline: Outline,
    pub scan: Scan,
    /// The rank in whose folder of a profile it lies.
    pub folder_rank: Option<usize>,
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
    /// A file that cannot be used costs a warning, unless a later version wrote it.
    pub fn read(paths: Vec<PathBuf>) -> Result<Self, ReadError> {
        let mut inputs = Self::default();
        let files = inputs.find(&paths)?;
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
                    let folder_rank = ranks_folder.as_ref().and_then(|folder| {
                        real_path.strip_prefix(folder).ok()?.iter().next()?.to_str()?.parse().ok()
                    });
                    inputs.traces.push(Trace { path, outline, scan: *scan, folder_rank });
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
                Ok((Contents::Newer(NewerFormat(version)), _)) => {
                    return Err(ReadError::NewerFormat { path, version });
                }
                Ok((Contents::Other(_), _)) if path.ends_with(REPORT_FILE) => {}
                Ok((Contents::Other(_), _)) if has_suffix(&path, XPLANE) => {
                    if !path.with_extension("").with_extension("trace.json.gz").exists() {
                        inputs.skip(&path, "it is XLA's own format; give its .trace.json.gz");
                    } else if paths.contains(&path) {
                        inputs.skip(&path, "give the .trace.json.gz beside it");
                    }
                }
                Ok((Contents::Other(why), _)) => inputs.skip(&path, format!("not a trace: {why}")),
                Err(error) => inputs.skip(&path, error),
            }
        }
        inputs.drop_perfetto_copies();
        inputs.records = Profile::load_files(records).ok();
        for path in inputs.records.as_ref().map_or_else(Vec::new, |records| records.stale.clone()) {
            inputs.skip(&path, "it is a record of another run or an earlier gather");
        }
        if inputs.traces.is_empty() && inputs.records.is_none() {
            return Err(ReadError::Empty { paths, warnings: inputs.warnings });
        }
        Ok(inputs)
    }

    /// Under `create_perfetto_trace`, JAX writes each trace a second time into the same folder.
    fn drop_perfetto_copies(&mut self) {
        let is_copy = |trace: &Trace| trace.path.ends_with("perfetto_trace.json.gz");
        let identity = |trace: &Trace| (trace.path.parent().map(Path::to_owned), trace.scan.extent);
        let originals: HashSet<_> =
            self.traces.iter().filter(|t| !is_copy(t)).map(identity).collect();
        self.traces.retain(|trace| !is_copy(trace) || !originals.contains(&identity(trace)));
    }

    fn skip(&mut self, path: &Path, why: impl std::fmt::Display) {
        self.warnings.push(format!("skipped {}: {why}", path.display()));
    }

    /// Every regular file under `paths`, once each. Links to folders are followed only if given.
    fn find(&mut self, paths: &[PathBuf]) -> Result<Vec<Found>, ReadError> {
        for path in paths {
            path.metadata().map_err(|cause| ReadError::Path { path: path.clone(), cause })?;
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
                return Err(ReadError::TooManyFiles);
            }
        }
        Ok(files)
    }

    /// Reads the hosts and clocks of the run that `files` belong to. Returns its folder of ranks.
    fn read_origins(&mut self, files: &[Found]) -> Result<Option<PathBuf>, ReadError> {
        let folders: BTreeSet<_> =
            files.iter().flat_map(|file| file.real_path.ancestors().skip(1)).collect();
        let mut found: Option<PathBuf> = None;
        for folder in folders {
            let path = folder.join(ORIGINS_FILE);
            if !path.is_file() || !folder.ends_with(RANKS_FOLDER) {
                continue;
            }
            if let Some(first) = found {
                return Err(ReadError::DifferentRuns { first, second: folder.to_owned() });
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

fn has_suffix(path: &Path, suffix: &str) -> bool {
    path.as_os_str().as_encoded_bytes().ends_with(suffix.as_bytes())
}

/// What a folder holds, but for hidden names, with shorter names first: `9` comes before `10`.
fn children(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut names =
        fs::read_dir(folder)?.map(|e| Ok(e?.file_name())).collect::<io::Result<Vec<_>>>()?;
    names.retain(|name| !name.as_encoded_bytes().starts_with(b"."));
    names.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
    Ok(names.into_iter().map(|name| folder.join(name)).collect())
}

fn load_origins(path: &Path) -> Result<Origins, Box<dyn std::error::Error>> {
    if path.metadata()?.len() > MAX_ORIGINS_BYTES {
        return Err("it is larger than 256 MiB".into());
    }
    let origins: Origins = serde_json::from_slice(&fs::read(path)?)?;
    origins.noderun.check()?;
    Ok(origins)
}
