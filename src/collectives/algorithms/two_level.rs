//! Within hosts, then between them, then within them again.
//!
//! The buffer is cut into slices, and on every host one rank owns each. Only owners use the
//! network, so a host sends 2(h-1)/h of the buffer however many ranks it has, and they share the
//! work of encrypting it. Hosts need not have equal rank counts.

use std::ops::Range;

use super::{doubling, ring, tree};
use crate::collectives::schedule::Action::{Receive, Reduce, Send};
use crate::collectives::schedule::{Blocks, Schedule, Team};

/// More owners than this add links faster than they add speed.
const MAX_SLICES: usize = 8;

/// `hosts` lists each host's ranks. A `small` buffer goes whole, by the fewest steps.
pub(crate) fn all_reduce(
    schedule: &mut Schedule,
    hosts: &[Vec<usize>],
    rank: usize,
    range: Range<usize>,
    small: bool,
) -> Option<()> {
    let neighbours = hosts.iter().find(|ranks| ranks.contains(&rank))?;
    let count = if small { 1 } else { hosts.iter().map(Vec::len).min()?.min(MAX_SLICES) };
    let slices = Blocks::even(range.clone(), count);

    let mut host = Team::new(neighbours, rank, schedule)?;
    let place = host.me;
    let foreign_slices = (0..count).filter(|&owner| owner != place);
    let own_slice = (place < count).then(|| slices.one(place));
    if count == 1 {
        tree::reduce(&mut host, range.clone(), 0);
    } else {
        foreign_slices.clone().for_each(|owner| host.push(Send, owner, slices.one(owner)));
        own_slice.iter().for_each(|slice| {
            host.others().for_each(|peer| host.push(Reduce, peer, slice.clone()))
        });
    }

    if let Some(slice) = own_slice.clone() {
        let owners: Vec<usize> = hosts.iter().map(|ranks| ranks[place]).collect();
        let between =
            if small || hosts.len() == 2 { doubling::all_reduce } else { ring::all_reduce };
        between(&mut Team::new(&owners, rank, schedule)?, slice);
    }

    let mut host = Team::new(neighbours, rank, schedule)?;
    if count == 1 {
        tree::broadcast(&mut host, range, 0);
    } else {
        own_slice
            .iter()
            .for_each(|slice| host.others().for_each(|peer| host.push(Send, peer, slice.clone())));
        foreign_slices.for_each(|owner| host.push(Receive, owner, slices.one(owner)));
    }
    Some(())
}
