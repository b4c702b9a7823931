//! What starts again after a failure: a whole strict job, or one rank of an elastic job. No I/O.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use noderun_actors::{Failure, NodeId, Roster};

/// Whether the job meets again after `cause` has ended an attempt with this roster.
///
/// Every launcher and server decides this alone, and all must agree. Only ranks are started again,
/// so a job that has lost a launcher or a server could never be complete.
pub fn restarts_job(cause: &Failure, roster: &Roster, restarts: u32, max_restarts: u32) -> bool {
    // A rank may have joined in a roster that has not arrived here.
    let is_rank = |&id: &NodeId| roster.member(id).is_none_or(|member| member.rank().is_some());
    let lost_only_ranks = match cause {
        Failure::Exited { .. } => true,
        Failure::Lost { members, .. } => members.iter().all(is_rank),
        _ => false,
    };
    lost_only_ranks && roster.min_world_size.is_none() && restarts < max_restarts
}

/// How many hosts are to meet again under `--nnodes MIN:MAX`, if `cause` is one's coming or going.
pub fn hosts_after_change(cause: &Failure, roster: &Roster) -> Option<usize> {
    let hosts = roster.launchers().count();
    match cause {
        Failure::Newcomer { .. } => Some(hosts + 1),
        Failure::Interrupted { .. } => Some(hosts.saturating_sub(1)),
        Failure::Lost { members, .. } => {
            let left = roster.launchers().filter(|host| !members.contains(&host.id)).count();
            (left < hosts).then_some(left)
        }
        _ => None,
    }
}

/// Which of its ranks the launcher of an elastic job starts again.
#[derive(Default)]
pub struct RankRestarts {
    max_restarts: u32,
    silence_timeout: Duration,
    /// A rank has finished its work, so a new process would find none.
    pub is_closing: bool,
    /// How often each rank was started again, and when last.
    restarts: HashMap<usize, (u32, Instant)>,
    /// Running ranks that the job has gone on without. They may be frozen, so nobody waits for them.
    pub dropped: BTreeSet<usize>,
}

impl RankRestarts {
    pub fn new(max_restarts: u32, silence_timeout: Duration) -> Self {
        Self { max_restarts, silence_timeout, ..Self::default() }
    }

    /// Notes a rank's failure, and gives the number of its restart if it gets one.
    pub fn failed(&mut self, rank: usize, now: Instant) -> Option<u32> {
        let count = self.next_restart(rank)?;
        self.restarts.insert(rank, (count, now));
        Some(count)
    }

    /// Notes that the job has dropped a running rank, and says whether to kill it for a successor's
    /// sake. With no successor to come, it is left to wake up and be told.
    pub fn replaces_dropped(&mut self, rank: usize, now: Instant) -> bool {
        // A process this young cannot have been silent for long: the news is of its predecessor.
        if self.restarts.get(&rank).is_some_and(|&(_, at)| now < at + self.silence_timeout) {
            return false;
        }
        let is_replaced = self.next_restart(rank).is_some();
        // A killed process is waited for after all, since its exit starts the successor.
        if !is_replaced {
            self.dropped.insert(rank);
        }
        is_replaced
    }

    fn next_restart(&self, rank: usize) -> Option<u32> {
        let so_far = self.restarts.get(&rank).map_or(0, |&(count, _)| count);
        (so_far < self.max_restarts && !self.is_closing).then(|| so_far + 1)
    }
}

#[cfg(test)]
mod tests {
    use noderun_actors::{Exit, ExitStatus, Loss, Member, Role, membership};

    use super::*;

    const SILENCE: Duration = Duration::from_secs(5);

    #[test]
    fn only_a_strict_job_that_lost_only_ranks_starts_again() {
        let roles = [
            Role::Launcher { node_rank: 0, ranks: 0..1 },
            Role::Server { schedules: false, sums: true },
            Role::Rank { rank: 0, launcher: Some(NodeId(0)) },
        ];
        let member = |(role, id)| Member {
            id: NodeId(id),
            role,
            host: "a".into(),
            pid: 1,
            contact: Default::default(),
        };
        let members = roles.into_iter().zip(0..).map(member).collect();
        let strict = Roster { members, ..Roster::default() };
        let lost = |index: usize| membership::lost(&strict.members[index], Loss::Vanished).failure;
        let exit = Exit { pid: 1, status: ExitStatus::Code(3), last_lines: Vec::new() };
        let exited = Failure::Exited { rank: 0, host: "a".into(), exit };

        for cause in [&exited, &lost(2)] {
            assert!(restarts_job(cause, &strict, 1, 2), "{cause}");
            assert!(!restarts_job(cause, &strict, 2, 2), "{cause}");
            let elastic = Roster { min_world_size: Some(1), ..strict.clone() };
            assert!(!restarts_job(cause, &elastic, 1, 2), "{cause}");
        }
        for cause in [lost(0), lost(1), Failure::Interrupted { host: "a".into(), signal: 2 }] {
            assert!(!restarts_job(&cause, &strict, 1, 2), "{cause}");
        }
        let newcomer = Failure::Newcomer { host: "b".into() };
        let hosts = [lost(0), newcomer, lost(2), exited].map(|it| hosts_after_change(&it, &strict));
        assert_eq!(hosts, [Some(0), Some(2), None, None]);
    }

    #[test]
    fn each_rank_has_its_own_restarts_until_the_job_closes() {
        let (mut restarts, now) = (RankRestarts::new(1, SILENCE), Instant::now());
        assert_eq!([0, 1, 1].map(|rank| restarts.failed(rank, now)), [Some(1), Some(1), None]);
        restarts.is_closing = true;
        assert_eq!(restarts.failed(2, now), None);
    }

    #[test]
    fn late_news_of_a_dropped_rank_spares_its_successor() {
        let (mut restarts, now) = (RankRestarts::new(9, SILENCE), Instant::now());
        restarts.failed(0, now);
        assert!(!restarts.replaces_dropped(0, now + SILENCE / 100) && restarts.dropped.is_empty());
        assert!(restarts.replaces_dropped(0, now + SILENCE));
    }
}
