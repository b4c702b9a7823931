//! Builds `stingy_kernel.c`, with the compiler that Rust links through.

use std::path::PathBuf;
use std::sync::LazyLock;

use crate::support::Cmd;

/// The value for `LD_PRELOAD`.
pub static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/network/stingy_kernel.c");
    let library = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("stingy_kernel.so");
    let flags = ["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", source, "-o"];
    Cmd::new("cc").args(flags).arg(&library).run().succeeds();
    library
});
