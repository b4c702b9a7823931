//! The launcher's part in `--profile`: a folder for each rank, and the upload at the end.
//!
//! All troubles are warnings, since a profile never fails a job.

use std::ops::Range;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use noderun_actors::System;
use noderun_actors::profiling::settings::DIR_VARIABLE;
use noderun_actors::profiling::{Destination, Uploader};

use crate::messages::{note, printable, warn};

/// Makes the folders of `ranks`. Call it once the job is founded, and before they start.
pub fn open(system: &System, run_dir: &Path, ranks: Range<usize>) -> Option<Uploader> {
    let open = |folder: &Path| Uploader::open(system.profiling(), folder, ranks.clone());
    let uploader = open(run_dir).or_else(|cause| {
        let spare = std::env::temp_dir().join(format!("noderun-profile-{}", system.id()));
        let (run_dir, instead) = (run_dir.display(), spare.display());
        warn(format_args!("cannot keep traces in {run_dir}: {cause}; using {instead}"));
        open(&spare)
    });
    uploader.inspect_err(|why| warn(format_args!("no profile is kept: {why}"))).ok()
}

/// Tells `rank` where to write its traces, or that there is no place for them.
pub fn direct(command: &mut Command, uploader: Option<&Uploader>, rank: usize) {
    command.env("NODERUN_PROFILE", if uploader.is_some() { "1" } else { "0" });
    command.envs(uploader.map(|uploader| (DIR_VARIABLE, uploader.rank_folder(rank))));
}

/// Call it once this host's ranks have all ended, and before leaving the job. The first host waits
/// for the others' traces, unless `interrupted` says to stop, and gives `report` their folder.
pub fn finish(uploader: Uploader, report: fn(&Path) -> Result<()>, interrupted: &dyn Fn() -> bool) {
    match uploader.finish(interrupted) {
        Ok(Destination::Away) => {}
        Ok(Destination::Here { folder, earlier }) => {
            if let Some(earlier) = earlier {
                let earlier = shorten(&earlier).display();
                note(format_args!("The profile before this one is now {earlier}"));
            }
            let folder = shorten(&folder);
            if interrupted() {
                note(format_args!("For the report, run: noderun profile {}", folder.display()));
            } else if let Err(error) = report(folder) {
                warn(printable(&format!("the profile is incomplete: {error:#}")));
            }
        }
        Err(why) => {
            let folder = uploader.folder().display();
            warn(printable(&format!("this host's traces stay in {folder}: {why}")));
        }
    }
}

/// From the working folder, if it lies within that.
fn shorten(path: &Path) -> &Path {
    path.strip_prefix(std::env::current_dir().unwrap_or_default()).unwrap_or(path)
}
