//! The receiving end of uploads, which writes other hosts' traces into this host's profile.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Component, PathBuf};
use std::time::Instant;

use actix::{Context, Handler, ResponseFuture};
use noderun_transport::Bytes;
use serde::{Deserialize, Serialize};

use super::Profiling;
use crate::profiling::clock::History;
use crate::{MAX_WORLD_SIZE, RpcError, files};

const MAX_FILE_BYTES: u64 = 64 << 30;

/// Why a host's traces stay where they are.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub enum UploadError {
    /// The caller gave up.
    #[error("it was interrupted")]
    Interrupted,
    /// The first host is gone or silent.
    #[error("the first host {0}")]
    Unanswered(#[from] RpcError),
    /// The first host has completed its profile.
    #[error("the first host takes no more traces")]
    Closed,
    /// A file cannot be read, written or placed, or passes a limit.
    #[error("{0}")]
    File(String),
}

pub(crate) struct Receiver {
    ranks_folder: PathBuf,
    own_ranks: Range<usize>,
    pub(super) uploads: Vec<Uploaded>,
    pub(super) last_arrival: Instant,
}

/// A piece of a file that `rank` left on another host.
#[derive(Serialize, Deserialize)]
pub(crate) struct StorePiece {
    pub rank: usize,
    pub name: PathBuf,
    pub offset: u64,
    pub bytes: Bytes,
}

/// An uploader has sent all that it can.
#[derive(Serialize, Deserialize)]
pub(crate) struct Uploaded {
    pub ranks: Range<usize>,
    pub clock: History,
    pub problem: Option<String>,
}

impl Handler<StorePiece> for Profiling {
    type Result = ResponseFuture<Result<(), UploadError>>;

    fn handle(&mut self, piece: StorePiece, _: &mut Context<Self>) -> Self::Result {
        let path = self.receiver.as_mut().ok_or(UploadError::Closed).and_then(|receiver| {
            receiver.last_arrival = Instant::now();
            receiver.place(&piece)
        });
        Box::pin(async {
            let writing = tokio::task::spawn_blocking(move || piece.write(path?));
            writing.await.map_err(|panic| UploadError::File(panic.to_string()))?
        })
    }
}

impl Handler<Uploaded> for Profiling {
    type Result = Result<(), UploadError>;

    fn handle(&mut self, upload: Uploaded, _: &mut Context<Self>) -> Self::Result {
        self.receiver.as_mut().ok_or(UploadError::Closed)?.uploads.push(upload);
        Ok(())
    }
}

impl Receiver {
    pub fn new(ranks_folder: PathBuf, own_ranks: Range<usize>) -> Self {
        Self { ranks_folder, own_ranks, uploads: Vec::new(), last_arrival: Instant::now() }
    }

    /// Where a piece belongs. Only this code makes files in another host's rank folders, so they
    /// hold no links, and a name of plain parts stays inside.
    fn place(&self, piece: &StorePiece) -> Result<PathBuf, UploadError> {
        let StorePiece { rank, name, offset, .. } = piece;
        let is_plain = name.file_name().is_some()
            && name.components().all(|part| matches!(part, Component::Normal(_)));
        let refuse = |why| Err(UploadError::File(why));
        if !is_plain || *rank >= MAX_WORLD_SIZE || self.own_ranks.contains(rank) {
            return refuse(format!("{name:?} of rank {rank} has no place in the profile"));
        }
        if *offset >= MAX_FILE_BYTES {
            return refuse(format!("{name:?} is larger than the limit of 64 GiB"));
        }
        Ok(self.ranks_folder.join(rank.to_string()).join(name))
    }
}

impl StorePiece {
    fn write(&self, path: PathBuf) -> Result<(), UploadError> {
        let written = fs::create_dir_all(path.parent().unwrap_or(&path)).and_then(|()| {
            let mut options = File::options();
            options.write(true).create(true).truncate(self.offset == 0).mode(files::PRIVATE);
            options.open(&path)?.write_all_at(&self.bytes, self.offset)
        });
        written.map_err(|why| {
            // The sender keeps the whole file, and the space is needed for the report.
            let _ = fs::remove_file(&path);
            UploadError::File(format!("cannot write {} on the first host: {why}", path.display()))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_from_another_host_stays_in_its_rank_s_folder() {
        let receiver = Receiver::new("/run".into(), 0..2);
        let place = |rank, name: &str| {
            receiver.place(&StorePiece { rank, name: name.into(), offset: 0, bytes: Bytes::new() })
        };
        assert_eq!(place(2, "a/b..json").unwrap(), PathBuf::from("/run/2/a/b..json"));
        for name in ["", ".", "..", "../x", "a/../../x", "/etc/x", "a/.."] {
            assert!(place(2, name).is_err(), "{name}");
        }
        assert!(place(1, "x").is_err(), "a local program may have put links in its own folder");
    }
}
