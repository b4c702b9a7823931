//! Sums on spare machines: each rank sends every server its share, and gets the sum back.
//!
//! A rank moves the buffer once each way, where a ring moves it nearly twice (Jiang et al., 2020).
//! Each of s servers moves p/s of it, so this wins only with about as many servers as ranks.

use crate::collectives::schedule::Action::{Receive, Reduce, Send};
use crate::collectives::schedule::{Blocks, Team};

/// The team is the ranks and then the servers. A server's buffer holds only its share.
pub(crate) fn all_reduce(team: &mut Team, ranks: usize, len: usize) {
    let servers = team.size() - ranks;
    let shares = Blocks::even(0..len, servers);
    if let Some(server) = team.me.checked_sub(ranks) {
        let share = 0..shares.one(server).len();
        (0..ranks).for_each(|rank| {
            team.push(if rank == 0 { Receive } else { Reduce }, rank, share.clone())
        });
        (0..ranks).for_each(|rank| team.push(Send, rank, share.clone()));
    } else {
        for action in [Send, Receive] {
            (0..servers).for_each(|server| team.push(action, ranks + server, shares.one(server)));
        }
    }
}
