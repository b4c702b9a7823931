//! Lets a test be its own rank program.

// Each test binary uses its own part of this module.
#![allow(dead_code)]

use std::ffi::OsString;

use noderun::{Group, Node, Op, Result};

use crate::support::{DEADLINE, Running, eventually, this_test};

/// The words that start the calling test again, as a rank that runs `body`. Call it first.
pub fn program(body: impl FnOnce(&Node) -> Result<()>) -> Vec<OsString> {
    if std::env::var_os("RANK").is_some() {
        let outcome = Node::from_env().and_then(|node| body(&node).and_then(|()| node.finish()));
        std::process::exit(outcome.map_err(|error| eprintln!("{error}")).map_or(1, |()| 0));
    }
    this_test()
}

/// Leaves a word for the ranks of `launcher`.
pub fn tell(launcher: &Running, word: &str) {
    std::fs::write(launcher.dir().join(word), "").unwrap();
}

/// Whether any rank of `group` has been told `word`.
pub fn is_told(group: &Group, word: &str) -> Result<bool> {
    let mut found = [u8::from(std::fs::exists(word).unwrap())];
    group.all_reduce(&mut found, Op::Max).map(|()| found == [1])
}

/// Waits, without any call, until this rank is told `word`.
pub fn await_word(word: &str) {
    eventually(word, 5 * DEADLINE, || std::fs::exists(word).unwrap().then_some(()));
}

/// Sums `len` numbers that differ by place and rank, and checks every one.
pub fn checked_sum(group: &Group, len: usize) -> Result<()> {
    let term = |rank: usize, index: usize| (index * (rank + 1)) as u32;
    let mut values: Vec<u32> = (0..len).map(|index| term(group.rank(), index)).collect();
    group.all_reduce(&mut values, Op::Sum)?;
    let sum = |index| (0..group.size()).fold(0, |sum, rank| term(rank, index).wrapping_add(sum));
    assert!(values.into_iter().eq((0..len).map(sum)), "a sum is wrong");
    Ok(())
}
