//! torchrun's log files: `--log-dir`, `--redirects`, `--tee` and the filters.
//!
//! A launcher's folder is `LOG_DIR/RUN_ID_RANDOM`. Each restart has `attempt_N` in it, and each
//! local rank a folder in that, for `stdout.log`, `stderr.log` and `error.json`.

use std::collections::HashMap;
use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use noderun_transport::random_u64;

use crate::children::{Excerpt, Route};
use crate::error_file::memory_file;
use crate::messages::note;
use crate::{LogOptions, StreamChoice, Streams};

/// Where PyTorch's `@record` writes a process's exception.
pub const ERROR_FILE: &str = "TORCHELASTIC_ERROR_FILE";
const PREFIX_TEMPLATE: &str = "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE";
const STREAM_NAMES: [&str; 2] = ["stdout", "stderr"];

/// One process, as its logs name it.
pub struct Writer<'a> {
    pub run_id: &'a str,
    pub role: &'a str,
    pub rank: usize,
    pub local_rank: usize,
    pub restarts: u32,
}

#[derive(Default)]
pub struct RankLogs {
    /// `--log-dir`, or a temporary folder if other options need files.
    root: Option<PathBuf>,
    /// This launcher's folder within it, once the run has an id.
    run: Option<PathBuf>,
    /// By rank. Without a log folder, each is the path of a file in memory.
    error_files: HashMap<usize, (PathBuf, Option<File>)>,
}

impl RankLogs {
    /// Makes the log folder, if there is to be one.
    pub fn prepare(options: &LogOptions) -> Result<Self> {
        let needs_files = options.redirects.names_any() || options.tee.names_any();
        let root = match options.log_dir {
            Some(folder) if folder == Path::new("/dev/null") => None,
            Some(folder) => {
                let made =
                    std::fs::create_dir_all(folder).and_then(|()| std::path::absolute(folder));
                Some(made.with_context(|| format!("--log-dir: cannot make {}", folder.display()))?)
            }
            None if needs_files => {
                let folder = new_private_folder(&std::env::temp_dir(), "torchelastic")
                    .context("cannot make a temporary folder for the logs; give a --log-dir")?;
                note(format_args!("noderun: the ranks' logs are in {}", folder.display()));
                Some(folder)
            }
            None => None,
        };
        Ok(Self { root, ..Self::default() })
    }

    /// Where the two streams of `writer` go, and the value of its [`ERROR_FILE`]. Lines on the
    /// console begin with `tag`.
    pub fn open(
        &mut self,
        options: &LogOptions,
        writer: &Writer,
        tag: &str,
    ) -> Result<([Route; 2], PathBuf)> {
        let filter = options.local_ranks_filter;
        let is_shown = filter.is_empty() || filter.contains(&writer.local_rank);
        let mut routes =
            [(); 2].map(|()| Route { tag: is_shown.then(|| tag.into()), ..Route::default() });
        let Some(attempt) = self.attempt_folder(writer)? else {
            // Where a sandbox forbids such a file, the empty path has `@record` write none.
            let (file, path) = memory_file().ok().unzip();
            let path = path.unwrap_or_default();
            self.error_files.insert(writer.rank, (path.clone(), file));
            return Ok((routes, path));
        };
        let folder = attempt.join(writer.local_rank.to_string());
        std::fs::create_dir_all(&folder).with_context(|| folder.display().to_string())?;
        let [redirected, teed] =
            [&options.redirects, &options.tee].map(|it| it.of(writer.local_rank));
        for (stream, route) in routes.iter_mut().enumerate() {
            let (name, needles) = (STREAM_NAMES[stream], options.duplicate_filters[stream]);
            if redirected[stream] || teed[stream] {
                route.copy = Some(folder.join(format!("{name}.log")));
                route.tag = (teed[stream] && is_shown).then(|| format!("{tag}{}", writer.prefix()));
            }
            if !needles.is_empty() {
                let path = attempt.join(format!("filtered_{name}.log"));
                File::options().append(true).create(true).open(&path)?;
                let excerpt = Excerpt { path, tag: writer.prefix(), needles: needles.to_vec() };
                route.excerpt = (teed[stream] && is_shown).then_some(excerpt);
            }
        }
        let error_file = folder.join("error.json");
        self.error_files.insert(writer.rank, (error_file.clone(), None));
        Ok((routes, error_file))
    }

    /// Copies the exception that `rank` recorded to this launcher's own error file, if it has one.
    pub fn pass_error_up(&self, rank: usize) -> io::Result<()> {
        if let Some(own) = std::env::var_os(ERROR_FILE).filter(|path| !path.is_empty())
            && let Some((path, _)) = self.error_files.get(&rank)
            && let Ok(error) = std::fs::read(path)
            && !error.is_empty()
        {
            std::fs::write(own, error)?;
        }
        Ok(())
    }

    fn attempt_folder(&mut self, writer: &Writer) -> Result<Option<PathBuf>> {
        if let (Some(root), None) = (&self.root, &self.run) {
            let made = new_private_folder(root, &writer.run_id.replace('/', "_"));
            self.run = Some(made.with_context(|| format!("cannot write {}", root.display()))?);
        }
        Ok(self.run.as_ref().map(|run| run.join(format!("attempt_{}", writer.restarts))))
    }
}

impl Writer<'_> {
    /// What `--tee` puts in front of a line.
    fn prefix(&self) -> String {
        let template = std::env::var(PREFIX_TEMPLATE).ok().filter(|text| !text.is_empty());
        let mut prefix = template.unwrap_or_else(|| "[${role_name}${local_rank}]:".into());
        for (name, value) in [
            ("rank", self.rank.to_string()),
            ("local_rank", self.local_rank.to_string()),
            ("role_name", self.role.into()),
        ] {
            prefix = prefix
                .replace(&format!("${{{name}}}"), &value)
                .replace(&format!("${name}"), &value);
        }
        prefix
    }
}

impl StreamChoice {
    fn of(&self, local_rank: usize) -> Streams {
        self.by_local_rank.get(&local_rank).copied().unwrap_or(self.all)
    }

    fn names_any(&self) -> bool {
        self.by_local_rank.values().chain([&self.all]).any(|streams| streams.contains(&true))
    }
}

fn new_private_folder(parent: &Path, name: &str) -> io::Result<PathBuf> {
    let folder = parent.join(format!("{name}_{:08x}", random_u64() as u32));
    DirBuilder::new().mode(0o700).create(&folder).map(|()| folder)
}
