//! Which of its ranks the launcher of an elastic job starts again. It does no I/O.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use noderun_actors::Failure;

#[derive(Default)]
pub struct Recovery {
    max_restarts: u32,
    silence_timeout: Duration,
    /// A rank has finished its work, so a new one would find none.
    pub is_closing: bool,
    /// How often each rank was started again, and when last.
    restarts: HashMap<usize, (u32, Instant)>,
    /// Running ranks that the job has gone on without. They may be frozen, so nobody waits for them.
    pub dropped: BTreeSet<usize>,
    /// Each rank's latest failure.
    failures: HashMap<usize, Failure>,
}

impl Recovery {
    pub fn new(max_restarts: u32, silence_timeout: Duration) -> Self {
        Self { max_restarts, silence_timeout, ..Self::default() }
    }

    /// Notes a rank's failure, and gives the number of its restart if it gets one.
    pub fn failed(&mut self, rank: usize, failure: Failure, now: Instant) -> Option<u32> {
        self.failures.insert(rank, failure);
        let restart = self.next_restart(rank);
        self.restarts.extend(restart.map(|count| (rank, (count, now))));
        restart
    }

    /// Notes that the job has dropped a running rank, and says whether to kill it for a successor's
    /// sake. With none to come, it is left to wake up and be told.
    pub fn replaces_dropped(&mut self, rank: usize, now: Instant) -> bool {
        // A process this young cannot have been silent for long: the news is of the one before.
        if self.restarts.get(&rank).is_some_and(|&(_, at)| now < at + self.silence_timeout) {
            return false;
        }
        self.dropped.insert(rank);
        self.next_restart(rank).is_some()
    }

    fn next_restart(&self, rank: usize) -> Option<u32> {
        let so_far = self.restarts.get(&rank).map_or(0, |&(count, _)| count);
        (so_far < self.max_restarts && !self.is_closing).then(|| so_far + 1)
    }

    /// Whether a roster's loss is one of those that [`Recovery::failed`] was given.
    pub fn knows(&self, loss: &str) -> bool {
        self.failures.values().any(|failure| failure.to_string() == loss)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SILENCE: Duration = Duration::from_secs(5);

    fn failure(text: &str) -> Failure {
        Failure::Aborted(text.into())
    }

    #[test]
    fn each_rank_has_its_own_restarts_until_the_job_closes() {
        let (mut recovery, now) = (Recovery::new(1, SILENCE), Instant::now());
        assert_eq!(recovery.failed(0, failure("a"), now), Some(1));
        assert_eq!(recovery.failed(1, failure("b"), now), Some(1));
        assert_eq!(recovery.failed(1, failure("c"), now), None);
        recovery.is_closing = true;
        assert_eq!(recovery.failed(2, failure("d"), now), None);
    }

    #[test]
    fn late_news_of_a_dropped_rank_spares_its_successor() {
        let (mut recovery, now) = (Recovery::new(9, SILENCE), Instant::now());
        recovery.failed(0, failure("killed"), now);
        assert!(!recovery.replaces_dropped(0, now + SILENCE / 100) && recovery.dropped.is_empty());
        assert!(recovery.replaces_dropped(0, now + SILENCE));
    }
}
