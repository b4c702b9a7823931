//! Data files. They have no name, so they cannot clash with anything, and the kernel frees them
//! however the process ends.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use nix::errno::Errno;
use nix::fcntl::{self, FallocateFlags, FcntlArg, OFlag, PosixFadviseAdvice};

use super::data::Stamp;

pub struct Scratch {
    pub file: Arc<File>,
    pub stamp: Stamp,
}

impl Scratch {
    /// A new file of `len` bytes in `dir`.
    ///
    /// Its blocks are reserved first. File systems take writes that extend a file one at a time,
    /// which would make the queue depth meaningless.
    pub fn create(dir: &Path, len: u64) -> io::Result<Self> {
        let file = tempfile::tempfile_in(dir)?;
        match fcntl::fallocate(&file, FallocateFlags::empty(), 0, len as i64) {
            Err(Errno::EOPNOTSUPP | Errno::ENOSYS | Errno::EINTR) => file.set_len(len)?,
            reserved => reserved?,
        }
        Ok(Self { file: Arc::new(file), stamp: Stamp::random() })
    }

    /// Turns on `O_DIRECT`. A file system that lacks it answers `EINVAL`.
    pub fn bypass_cache(&self) -> io::Result<()> {
        fcntl::fcntl(&self.file, FcntlArg::F_SETFL(OFlag::O_DIRECT))?;
        Ok(())
    }

    /// Drops this file, and no other, from the page cache. It must have been synced.
    pub fn evict(&self) -> io::Result<()> {
        Ok(fcntl::posix_fadvise(&self.file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?)
    }
}
