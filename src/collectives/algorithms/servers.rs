//! Sums on spare machines: each rank sends every server its share, and gets the sum back.
//!
//! A rank moves the buffer once each way, where a ring moves it nearly twice (Jiang et al., 2020).
//! Each of s servers moves p/s of it, so this wins only with about as many servers as ranks.

use std::collections::HashMap;

use crate::collectives::schedule::Action::{Receive, Reduce, Send};
use crate::collectives::schedule::{Blocks, Team};

/// The team is the ranks and then the servers. A server's buffer holds only its share.
pub(crate) fn all_reduce(team: &mut Team, ranks: usize, len: usize) {
    let servers = team.size() - ranks;
    let shares = Blocks::even(0..len, servers);
    if let Some(server) = team.me.checked_sub(ranks) {
        let share = 0..shares.one(server).len();
        for rank in 0..ranks {
            team.push(if rank == 0 { Receive } else { Reduce }, rank, share.clone());
        }
        for rank in 0..ranks {
            team.push(Send, rank, share.clone());
        }
    } else {
        for action in [Send, Receive] {
            for server in 0..servers {
                team.push(action, ranks + server, shares.one(server));
            }
        }
    }
}

/// Whether the busiest network port moves less than in a ring over the hosts, by a tenth for the
/// extra hop. Each slice gives the host of every such member.
pub(crate) fn beat_a_ring(ranks: &[u64], servers: &[u64]) -> bool {
    // For each host, its ranks and its share of the sums.
    let mut hosts = HashMap::<u64, (f64, f64)>::new();
    for &host in ranks {
        hosts.entry(host).or_default().0 += 1.0;
    }
    let ring = 2.0 * (1.0 - 1.0 / hosts.len() as f64);
    for &host in servers {
        hosts.entry(host).or_default().1 += 1.0 / servers.len() as f64;
    }
    let buffers =
        |&(own, share): &(f64, f64)| own * (1.0 - share) + share * (ranks.len() as f64 - own);
    !servers.is_empty() && hosts.values().all(|host| 1.1 * buffers(host) < ring)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn servers_win_only_with_enough_hosts_of_their_own() {
        let ranks = [0, 1, 2, 3];
        assert!(beat_a_ring(&ranks, &[4, 5, 6, 7]) && beat_a_ring(&ranks, &[4, 5, 6]));
        for servers in [&[][..], &[4, 5], &[4, 4, 4, 4], &ranks] {
            assert!(!beat_a_ring(&ranks, servers), "{servers:?}");
        }
        for ranks in [&[0, 1][..], &[0, 0, 0, 0], &[0, 0, 1, 1, 2, 2]] {
            assert!(!beat_a_ring(ranks, &[4, 5, 6, 7, 8, 9]), "{ranks:?}");
        }
    }
}
