//! Within hosts, then between them, then within them again.
//!
//! The buffer is cut into slices, and on every host one rank owns each. Only owners use the
//! network, so a host sends 2(h-1)/h of the buffer however many ranks it has, and they share the
//! work of encrypting it. Hosts need not have equal rank counts.

use std::ops::Range;

use super::{doubling, ring, tree};
use crate::collectives::schedule::Action::{Receive, Reduce, Send};
use crate::collectives::schedule::{Blocks, Team};

/// More owners than this add links faster than they add speed.
const MAX_SLICES: usize = 8;

/// `hosts` lists each host's ranks. A `small` buffer goes whole, by the fewest steps.
pub(crate) fn all_reduce(all: &mut Team, hosts: &[Vec<usize>], range: Range<usize>, small: bool) {
    let fewest = hosts.iter().map(Vec::len).min().unwrap_or(1);
    let count = if small { 1 } else { fewest.min(MAX_SLICES) };
    let slices = Blocks::even(range, count);

    on_own_host(all, hosts, |host| reduce_to_owners(host, &slices, count));
    for slice in 0..count {
        let owners: Vec<usize> = hosts.iter().map(|ranks| ranks[slice]).collect();
        match all.among(&owners).as_mut() {
            Some(owners) if small || hosts.len() == 2 => {
                doubling::all_reduce(owners, slices.one(slice))
            }
            Some(owners) => ring::all_reduce(owners, slices.one(slice)),
            None => {}
        }
    }
    on_own_host(all, hosts, |host| spread_from_owners(host, &slices, count));
}

fn on_own_host(all: &mut Team, hosts: &[Vec<usize>], write: impl Fn(&mut Team)) {
    for ranks in hosts {
        if let Some(mut host) = all.among(ranks) {
            write(&mut host);
        }
    }
}

fn reduce_to_owners(host: &mut Team, slices: &Blocks, count: usize) {
    let me = host.me;
    if count == 1 {
        return tree::reduce(host, slices.one(0), 0);
    }
    for owner in (0..count).filter(|&owner| owner != me) {
        host.push(Send, owner, slices.one(owner));
    }
    if me < count {
        for peer in host.others() {
            host.push(Reduce, peer, slices.one(me));
        }
    }
}

fn spread_from_owners(host: &mut Team, slices: &Blocks, count: usize) {
    let me = host.me;
    if count == 1 {
        return tree::broadcast(host, slices.one(0), 0);
    }
    if me < count {
        for peer in host.others() {
            host.push(Send, peer, slices.one(me));
        }
    }
    for owner in (0..count).filter(|&owner| owner != me) {
        host.push(Receive, owner, slices.one(owner));
    }
}
