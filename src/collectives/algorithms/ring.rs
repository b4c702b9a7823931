//! Rings and chains: each rank sends to the next and hears from the one before.
//!
//! An all-reduce takes 2(p-1) steps and sends 2(p-1)/p of the buffer, which is the least possible
//! (Patarasuk and Yuan, 2009). Best for large buffers.

use std::ops::Range;

use crate::collectives::schedule::Action::{Receive, Reduce, Send};
use crate::collectives::schedule::{Action, Blocks, Team};

pub(crate) fn all_reduce(team: &mut Team, range: Range<usize>) {
    let blocks = Blocks::even(range, team.size());
    // Starting one block back leaves each rank with the sum of its own.
    circulate(team, &blocks, 1, Reduce);
    all_gather(team, &blocks);
}

pub(crate) fn all_gather(team: &mut Team, blocks: &Blocks) {
    circulate(team, blocks, 0, Receive);
}

fn circulate(team: &mut Team, blocks: &Blocks, first: usize, arrival: Action) {
    for turn in first..first + team.size() - 1 {
        team.push(Send, team.after(1), blocks.one(team.before(turn)));
        team.push(arrival, team.before(1), blocks.one(team.before(turn + 1)));
    }
}

/// The executor streams through the chain, so this takes little longer than one hop.
pub(crate) fn broadcast(team: &mut Team, range: Range<usize>, root: usize) {
    if team.me != root {
        team.push(Receive, team.before(1), range.clone());
    }
    if team.after(1) != root {
        team.push(Send, team.after(1), range);
    }
}

pub(crate) fn reduce(team: &mut Team, range: Range<usize>, root: usize) {
    if team.after(1) != root {
        team.push(Reduce, team.after(1), range.clone());
    }
    if team.me != root {
        team.push(Send, team.before(1), range);
    }
}
