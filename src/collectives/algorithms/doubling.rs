//! Recursive doubling: in step k, each rank swaps all it has with a rank 2^k away.
//!
//! An all-reduce takes ⌊log p⌋ steps, the fewest possible, and two more if p is no power of two
//! (Thakur, Rabenseifner and Gropp, 2005). Each step moves the whole buffer. Best for small
//! buffers, and for two ranks on a network.

use std::ops::Range;

use super::powers_of_two_below;
use crate::collectives::schedule::Action::{Receive, Reduce, Send};
use crate::collectives::schedule::{Blocks, Team};

pub(crate) fn all_reduce(team: &mut Team, range: Range<usize>) {
    among_a_power_of_two(team, range.clone(), |team, size| {
        for distance in powers_of_two_below(size) {
            team.push(Send, team.me ^ distance, range.clone());
            team.push(Reduce, team.me ^ distance, range.clone());
        }
    });
}

/// Runs `all_reduce` among the first 2^k ranks. Each of the rest hands its data to one of those
/// beforehand, and gets the result from it.
pub(super) fn among_a_power_of_two(
    team: &mut Team,
    range: Range<usize>,
    all_reduce: impl FnOnce(&mut Team, usize),
) {
    let size = 1 << team.size().ilog2();
    let partner = team.me ^ size;
    if team.me >= size {
        team.push(Send, partner, range.clone());
        team.push(Receive, partner, range);
    } else if partner < team.size() {
        team.push(Reduce, partner, range.clone());
        all_reduce(team, size);
        team.push(Send, partner, range);
    } else {
        all_reduce(team, size);
    }
}

/// Takes ⌈log p⌉ steps for any p (Bruck et al., 1997).
pub(crate) fn all_gather(team: &mut Team, blocks: &Blocks) {
    let size = team.size();
    for distance in powers_of_two_below(size) {
        let count = distance.min(size - distance);
        for (action, peer, first) in [
            (Send, team.before(distance), team.me),
            (Receive, team.after(distance), team.after(distance)),
        ] {
            team.push(action, peer, blocks.span(first..size.min(first + count)));
            if first + count > size {
                team.push(action, peer, blocks.span(0..first + count - size));
            }
        }
    }
}
