//! What the first release promised to programs and scripts, and every later one must keep.
//!
//! `.ci/semver` checks the rest of the library's API, and runs that release's examples.

#[path = "../topology/fakes.rs"]
#[allow(dead_code)]
mod fakes;
mod flags;
mod json;
#[path = "../support/mod.rs"]
mod support;
mod types;
mod variables;

/// The lines of a fixture, without its comments.
fn entries(fixture: &str) -> impl Iterator<Item = &str> {
    fixture.lines().filter(|line| !line.is_empty() && !line.starts_with('#'))
}
