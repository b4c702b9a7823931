//! Builds `stingy_kernel.c`, with the compiler that Rust links through.

use std::path::PathBuf;
use std::sync::LazyLock;

use crate::support::Cmd;

/// The value for `LD_PRELOAD`.
pub static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/network/stingy_kernel.c");
    let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR"));
    // Another run of these tests may be loading the library, so it is replaced whole.
    let draft = tempfile::NamedTempFile::new_in(&folder).unwrap().into_temp_path();
    let flags = ["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", source, "-o"];
    Cmd::new("cc").args(flags).arg(&*draft).run().succeeds();
    let library = folder.join("stingy_kernel.so");
    draft.persist(&library).unwrap();
    library
});
