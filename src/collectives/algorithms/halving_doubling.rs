//! Halving and doubling: partners swap half of what they have left, and then retrace their steps.
//!
//! An all-reduce takes 2 log p steps and, if p is a power of two, sends as little as a ring
//! (Rabenseifner, 2004). Otherwise some ranks move the whole buffer twice more. Best for middling
//! buffers on many ranks.

use std::ops::Range;

use super::doubling::among_a_power_of_two;
use super::powers_of_two_below;
use crate::collectives::schedule::Action::{Receive, Reduce, Send};
use crate::collectives::schedule::{Blocks, Team};

pub(crate) fn all_reduce(team: &mut Team, range: Range<usize>) {
    among_a_power_of_two(team, range.clone(), |team, size| {
        // The largest halves go to the nearest partners, which are likeliest to share a host.
        let (mut kept, mut swaps) = (range, Vec::new());
        for distance in powers_of_two_below(size) {
            let (halves, side) = (Blocks::even(kept, 2), usize::from(team.me & distance != 0));
            let (partner, given) = (team.me ^ distance, halves.one(1 - side));
            kept = halves.one(side);
            team.push(Send, partner, given.clone());
            team.push(Reduce, partner, kept.clone());
            swaps.push((partner, kept.clone(), given));
        }
        for (partner, kept, given) in swaps.into_iter().rev() {
            team.push(Send, partner, kept);
            team.push(Receive, partner, given);
        }
    });
}
