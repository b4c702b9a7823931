//! The launcher's part in `--profile`: a folder for each rank, and the outputs at the end.

use std::ffi::OsString;
use std::ops::Range;
use std::path::Path;

use noderun::profile::{Analysis, ReadError};
use noderun_actors::System;
use noderun_actors::profiling::settings::DIR_VARIABLE;
use noderun_actors::profiling::{Destination, Uploader};

use super::summary;
use crate::output::{self, RunFolder, printable};

const TORCH_LINES: &str = r#"
    import os
    from torch.profiler import profile, schedule, tensorboard_trace_handler

    with profile(
        schedule=schedule(wait=1, warmup=2, active=10, repeat=1),
        on_trace_ready=tensorboard_trace_handler(os.environ["NODERUN_PROFILE_DIR"]),
    ) as profiler:
        for batch in batches:
            train_step(batch)
            profiler.step()
"#;

/// Looks after one host's traces. Its troubles are warnings: a profile never fails a job.
pub struct Courier(Option<Uploader>);

impl Courier {
    /// Call it once the job is founded, and before `ranks` start.
    pub fn start(system: &System, run_dir: &Path, ranks: Range<usize>) -> Self {
        let open = |folder: &Path| Uploader::open(system.profiling(), folder, ranks.clone());
        let uploader = open(run_dir).or_else(|cause| {
            let spare = std::env::temp_dir().join(format!("noderun-profile-{}", system.id()));
            let (run_dir, instead) = (run_dir.display(), spare.display());
            output::warn(format_args!("cannot keep traces in {run_dir}: {cause}; using {instead}"));
            open(&spare)
        });
        Self(
            uploader
                .inspect_err(|why| output::warn(format_args!("no profile is kept: {why}")))
                .ok(),
        )
    }

    /// What to add to the environment of `rank`.
    pub fn variables(&self, rank: usize) -> Vec<(&'static str, OsString)> {
        let Some(uploader) = &self.0 else { return vec![("NODERUN_PROFILE", "0".into())] };
        vec![("NODERUN_PROFILE", "1".into()), (DIR_VARIABLE, uploader.rank_folder(rank).into())]
    }

    /// Call it once this host's ranks have all ended, and before leaving the job. The first host
    /// waits for the others' traces, unless `interrupted` says to stop, and writes the outputs.
    pub fn finish(self, interrupted: &dyn Fn() -> bool) {
        let Some(uploader) = self.0 else { return };
        match uploader.finish(interrupted) {
            Ok(Destination::Away) => {}
            Ok(Destination::Here { folder, earlier }) => {
                if let Some(earlier) = earlier {
                    let earlier = shorten(&earlier).display();
                    output::note(format_args!("The profile before this one is now {earlier}"));
                }
                let folder = shorten(&folder);
                if interrupted() {
                    let folder = folder.display();
                    output::note(format_args!("For the report, run: noderun profile {folder}"));
                } else if let Err(error) = conclude(folder) {
                    output::warn(printable(&format!("the profile is incomplete: {error:#}")));
                }
            }
            Err(why) => {
                let folder = uploader.folder().display();
                output::warn(printable(&format!("this host's traces stay in {folder}: {why}")));
            }
        }
    }
}

/// From the working folder, if it lies within that.
fn shorten(path: &Path) -> &Path {
    path.strip_prefix(std::env::current_dir().unwrap_or_default()).unwrap_or(path)
}

/// Prints the summary of the traces in `folder`, and writes the outputs beside them.
fn conclude(folder: &Path) -> anyhow::Result<()> {
    let analysis = match Analysis::read([folder]) {
        Err(ReadError::Empty { warnings, .. }) => {
            super::warn(&warnings);
            output::warn(format_args!(
                "the program left no trace in {DIR_VARIABLE}, so there is no profile. Any trace in \
                 Chrome's format will do; with PyTorch, add:\n{TORCH_LINES}"
            ));
            return Ok(());
        }
        analysis => analysis?,
    };
    super::warn(&analysis.warnings);
    output::note(format_args!("\n{}", summary::text(&analysis)));
    output::note(super::write(&analysis, &RunFolder::create(folder)?)?);
    Ok(())
}
