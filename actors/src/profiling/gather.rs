//! The fan-in of records: a host's ranks to its first rank, and those to rank 0.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use noderun_transport::{Links, MeshId, codec, random_u64};

use super::Station;
use super::actor::{Deposit, JoinGather, TakeReport};
use super::record::{Missing, NodeRecord, missing, node_record};
use super::station::Report;
use crate::{Member, RpcError};

/// Group ids with this bit are kept for profiling.
const RESERVED_GROUP: u64 = 1 << 63;
/// The most that one host's reports take.
const MAX_HOST_BYTES: u64 = 256 << 20;
/// How long a rank that finishes waits for those whose reports pass through it. It may be ending
/// with an error while they wait for it in a call, so this is short.
pub(super) const GRACE: Duration = Duration::from_secs(5);
/// For the last exchanges of a job that has failed.
const HASTE: Duration = Duration::from_secs(1);
pub(super) const POLL: Duration = Duration::from_millis(2);

/// Each rank's report, or why there is none.
type Answers = BTreeMap<usize, Result<Report, String>>;

/// What a gather brought.
pub struct Gathered {
    /// How many nodes the job has had.
    pub node_count: usize,
    /// The nodes of which any rank answered.
    pub nodes: Vec<NodeRecord>,
    /// The ranks that did not.
    pub missing: Vec<Missing>,
}

impl Station {
    /// Brings every rank's totals here, or names it as missing, within `timeout`.
    pub fn gather(self: &Arc<Self>, timeout: Duration) -> Gathered {
        let deadline = Instant::now() + timeout;
        let nodes = self.layout().nodes();
        let mut answers = self.deposited();
        let mut unheard = self.peers();
        unheard.retain(|peer| peer.rank().is_some_and(|rank| !answers.contains_key(&rank)));
        // A silent first rank hides its host's others, so the next in line gets a turn.
        for share in [2, 1] {
            let first_of = |ranks: &[usize]| {
                let peers = unheard.iter().filter(|p| p.rank().is_some_and(|r| ranks.contains(&r)));
                peers.min_by_key(|peer| peer.id != self.node.id()).cloned()
            };
            let firsts: Vec<_> = nodes.values().filter_map(|node| first_of(&node.ranks)).collect();
            let allowance = deadline.saturating_duration_since(Instant::now()) / share;
            for (rank, answer) in self.fan_in(firsts, allowance) {
                answers.entry(rank).or_insert(answer);
            }
            unheard.retain(|peer| peer.rank().is_some_and(|rank| !answers.contains_key(&rank)));
        }
        // A rank may have finished just as it was asked.
        answers.extend(self.deposited());

        let node_count = nodes.last_key_value().map_or(0, |(node, _)| node + 1);
        let mut gathered = Gathered { node_count, nodes: Vec::new(), missing: Vec::new() };
        for (number, node) in nodes {
            let (mut records, mut clock, mut absent) = (Vec::new(), Vec::new(), BTreeMap::new());
            for rank in node.ranks {
                let hidden = unheard.iter().any(|peer| peer.rank() == Some(rank));
                let reason = if hidden { RpcError::Silent(timeout) } else { RpcError::Gone };
                match answers.remove(&rank).unwrap_or_else(|| Err(format!("it {reason}"))) {
                    Ok(report) => {
                        clock = std::cmp::max_by_key(report.clock, clock, Vec::len);
                        records.push(report.record);
                    }
                    Err(reason) => absent.entry(reason).or_insert_with(Vec::new).push(rank),
                }
            }
            let absent =
                absent.into_iter().map(|(why, ranks)| missing(number, &node.host, ranks, why));
            gathered.missing.extend(absent);
            if !records.is_empty() {
                gathered.nodes.push(node_record(number, node.host, clock, records));
            }
        }
        gathered
    }

    fn deposited(&self) -> Answers {
        self.deposits.lock().iter().map(|(&rank, report)| (rank, Ok(report.clone()))).collect()
    }

    /// Forms a group of `firsts` and this rank, receives their hosts' answers, and releases it.
    fn fan_in(self: &Arc<Self>, mut firsts: Vec<Member>, timeout: Duration) -> Answers {
        let deadline = Instant::now() + timeout;
        let Some(roster) = self.node.roster() else { return Answers::new() };
        let Some(me) = roster.member(self.node.id()) else { return Answers::new() };
        let collects_here = firsts.extract_if(.., |first| first.id == me.id).count() > 0;
        let id = MeshId { epoch: roster.epoch, group: RESERVED_GROUP | random_u64() };
        let request = JoinGather { root: me.id, mesh: id, timeout };
        let (station, ids) =
            (self.clone(), firsts.iter().map(|first| first.id).collect::<Vec<_>>());
        let Some((sizes, own)) = self.node.rpc().run(async move {
            let own = async {
                if collects_here { station.collect_host(timeout / 2).await } else { Answers::new() }
            };
            tokio::join!(station.node.rpc().ask_all(ids, request, timeout.mul_f64(0.75)), own)
        }) else {
            return Answers::new();
        };

        let mut mesh = self.node.mesh(id, [me].into_iter().chain(&firsts));
        if let Ok(mesh) = &mut mesh {
            // Opens all links at once, rather than each in its turn.
            (1..)
                .zip(&sizes)
                .filter(|(_, size)| size.is_ok())
                .for_each(|(peer, _)| _ = mesh.link(peer));
        }
        let mut receive = |peer: usize, size: u64| -> Result<Answers, Box<dyn std::error::Error>> {
            let mesh = mesh.as_mut().map_err(|error| error.to_string())?;
            let mut bytes = vec![0; size.min(MAX_HOST_BYTES) as usize];
            mesh.receive(peer, &mut bytes, deadline)?;
            let _ = mesh.send(peer, &[0], deadline);
            decode(&bytes)
        };
        let mut answers = own;
        for ((peer, first), size) in (1..).zip(&firsts).zip(sizes) {
            let received = size.map_err(|error| format!("it {error}")).flatten().and_then(|size| {
                receive(peer, size).map_err(|error| format!("its records did not arrive: {error}"))
            });
            answers.extend(
                received
                    .unwrap_or_else(|why| first.ranks().map(|r| (r, Err(why.clone()))).collect()),
            );
        }
        answers
    }

    /// On a host's first rank: its part of [`Station::fan_in`].
    pub(super) async fn join_gather(self: Arc<Self>, request: JoinGather) -> Result<u64, String> {
        let timeout = request.timeout.min(crate::units::MAX_DURATION);
        let deadline = Instant::now() + timeout;
        let bytes = encode(&self.collect_host(timeout / 2).await)?;
        let roster = self.node.roster().ok_or("it has not joined")?;
        let members = [request.root, self.node.id()].map(|id| roster.member(id));
        let [Some(root), Some(me)] = members else { return Err("it is in another epoch".into()) };
        let mut mesh =
            self.node.mesh(request.mesh, [root, me]).map_err(|error| error.to_string())?;
        let size = bytes.len() as u64;
        tokio::task::spawn_blocking(move || {
            // Rank 0's receipt says that the group may go. If none comes, rank 0 reports that.
            mesh.send(0, &bytes, deadline).and_then(|()| mesh.receive(0, &mut [0], deadline))
        });
        Ok(size)
    }

    /// The answers of this host's ranks, this one with a fresh clock offset.
    async fn collect_host(self: &Arc<Self>, timeout: Duration) -> Answers {
        let mut answers = self.deposited();
        let ranks = self.layout().neighbours(self.subject().rank);
        let mut others = self.peers();
        others.retain(|peer| peer.id != self.node.id());
        others.retain(|peer| {
            peer.rank().is_some_and(|r| ranks.contains(&r) && !answers.contains_key(&r))
        });
        let asking =
            self.node.rpc().ask_all(others.iter().map(|peer| peer.id), TakeReport, timeout);
        let (replies, _) =
            tokio::join!(asking, tokio::time::timeout(timeout, self.clone().note_clock()));
        let replies = replies.into_iter().map(|reply| reply.map_err(|error| format!("it {error}")));
        answers.extend(others.iter().filter_map(Member::rank).zip(replies));
        answers.extend(self.deposited());
        answers.insert(self.subject().rank, Ok(self.report()));
        answers
    }

    /// The last gather, as a rank finishes. The lowest rank gets the result. Any other hands its
    /// report on, after those of its host if it is the first there, and is then free to go.
    pub fn finish(self: &Arc<Self>) -> Option<Gathered> {
        let (peers, neighbours) = (self.peers(), self.layout().neighbours(self.subject().rank));
        let is_near = |peer: &&Member| peer.rank().is_some_and(|rank| neighbours.contains(&rank));
        let (lowest, first) = (peers.first()?.id, peers.iter().find(is_near)?.id);
        let me = self.node.id();
        let has_failed = || std::thread::panicking() || self.node.view().failure.is_some();
        let deadline = Instant::now() + GRACE;
        let is_awaited = |peer: &Member| {
            let passes_here = me == lowest || me == first && is_near(&peer);
            let has_come = peer.rank().is_some_and(|rank| self.deposits.lock().contains_key(&rank));
            passes_here && peer.id != me && !has_come
        };
        while Instant::now() < deadline && !has_failed() && self.peers().iter().any(is_awaited) {
            std::thread::sleep(POLL);
        }
        let timeout = if has_failed() { HASTE } else { GRACE };
        if me == lowest {
            return Some(self.gather(2 * timeout));
        }
        let station = self.clone();
        self.node.rpc().run(async move {
            let reports = if me == first {
                station.collect_host(timeout).await.into_values().flatten().collect()
            } else {
                vec![station.report()]
            };
            for report in reports {
                for to in [first, lowest].into_iter().filter(|&to| to != me) {
                    match station.node.rpc().ask(to, Deposit(report.clone()), timeout).await {
                        Ok(()) => break,
                        Err(_) if to == lowest => return,
                        Err(_) => {}
                    }
                }
            }
        });
        None
    }
}

/// The codec limits each value, so the answers travel as a row of frames.
fn encode(answers: &Answers) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    for answer in answers {
        let encoded = codec::encode(&answer).map_err(|error| error.to_string())?;
        bytes.extend((encoded.len() as u32).to_le_bytes());
        bytes.extend(encoded);
    }
    Ok(bytes)
}

fn decode(mut bytes: &[u8]) -> Result<Answers, Box<dyn std::error::Error>> {
    let mut answers = Vec::new();
    while let Some((length, rest)) = bytes.split_first_chunk() {
        let length = u32::from_le_bytes(*length) as usize;
        let (encoded, rest) = rest.split_at_checked(length).ok_or("they are cut off")?;
        answers.push(codec::decode(encoded)?);
        bytes = rest;
    }
    Ok(answers.into_iter().collect())
}
