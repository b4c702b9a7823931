//! Binomial trees: data goes up to a root, and down again.
//!
//! An all-reduce takes 2⌈log p⌉ steps and only 2(p-1) messages in all, but the root moves the
//! buffer ⌈log p⌉ times each way. Best for small buffers where ranks share CPUs.

use std::ops::Range;

use crate::collectives::schedule::Action::{Receive, Reduce, Send};
use crate::collectives::schedule::{Blocks, Team};

/// How far back the parent is, and how far ahead the children are, nearest first.
fn family(team: &Team, root: usize) -> (Option<usize>, Vec<usize>) {
    let place = team.before(root);
    let parent = (place > 0).then(|| 1 << place.trailing_zeros());
    let reach = parent.unwrap_or(usize::MAX).min(team.size() - place);
    (parent, super::powers_of_two_below(reach).collect())
}

pub(crate) fn reduce(team: &mut Team, range: Range<usize>, root: usize) {
    let (parent, children) = family(team, root);
    for child in children {
        team.push(Reduce, team.after(child), range.clone());
    }
    if let Some(parent) = parent {
        team.push(Send, team.before(parent), range);
    }
}

pub(crate) fn broadcast(team: &mut Team, range: Range<usize>, root: usize) {
    let (parent, children) = family(team, root);
    if let Some(parent) = parent {
        team.push(Receive, team.before(parent), range.clone());
    }
    for child in children.into_iter().rev() {
        team.push(Send, team.after(child), range.clone());
    }
}

pub(crate) fn all_reduce(team: &mut Team, range: Range<usize>) {
    reduce(team, range.clone(), 0);
    broadcast(team, range, 0);
}

pub(crate) fn all_gather(team: &mut Team, blocks: &Blocks) {
    let (size, (parent, children)) = (team.size(), family(team, 0));
    let subtree = |top: usize, width: usize| blocks.span(top..size.min(top + width));
    for child in children {
        team.push(Receive, team.me + child, subtree(team.me + child, child));
    }
    if let Some(parent) = parent {
        team.push(Send, team.me - parent, subtree(team.me, parent));
    }
    broadcast(team, blocks.span(0..size), 0);
}
