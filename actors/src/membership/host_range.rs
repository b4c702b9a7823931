//! `--nnodes MIN:MAX`: a strict job is founded with the hosts that are there, and ends when another
//! comes. Its launchers then found it anew, as they do after losing a host.

use std::time::Duration;

use super::Membership;
use super::message::{FailureReport, JobConfig, JoinRequest};
use crate::units::show_duration;
use crate::{Failure, HostRange};

/// The last call once all the expected hosts are there: time for a spare host to dial again.
const SHORT_LAST_CALL: Duration = Duration::from_secs(1);

/// The founder's wait for more hosts than the job needs.
#[derive(Default)]
pub(super) struct LastCall {
    since: Option<Duration>,
}

impl LastCall {
    pub fn has_begun(&self) -> bool {
        self.since.is_some()
    }
}

impl Membership {
    /// For the founder: the job to found now, or else what it waits for.
    pub(super) fn step_last_call(&mut self, range: HostRange) -> Result<JobConfig, String> {
        let (least, most) = (range.min_nodes, self.max_nodes());
        let present = 1 + self.waiting_launchers().count();
        // A launcher that another founder has answered only took itself for the rendezvous.
        if present < least || self.told.0.is_some() {
            self.last_call.since = None;
            return Err(format!("{present} of at least {least} hosts joined"));
        }
        let now = self.liveness.now();
        let waited = now - *self.last_call.since.get_or_insert(now);
        let last_call = match range.expected {
            Some(expected) if present >= expected => range.last_call.min(SHORT_LAST_CALL),
            _ => range.last_call,
        };
        match self.me.job_config.clone() {
            Some(job_config) if present >= most || waited >= last_call => {
                Ok(JobConfig { nnodes: Some(present.min(most)), ..job_config })
            }
            _ => Err(format!(
                "{present} of up to {most} hosts joined, and the job starts after a last call of {}",
                show_duration(last_call)
            )),
        }
    }

    /// For the coordinator: the reason to end the job, if a host is waiting that it has room for.
    pub(super) fn newcomer(&self) -> Option<FailureReport> {
        self.me.seat.host_range()?;
        let host = self.waiting_launchers().next()?.host.clone();
        self.why_spare().is_none().then(|| FailureReport::fatal(Failure::Newcomer { host }))
    }

    /// Why a running job with a range of hosts has no use for another host.
    pub(super) fn why_spare(&self) -> Option<String> {
        self.me.seat.host_range()?;
        let hosts = self.roster.as_ref()?.launchers().count();
        if hosts >= self.max_nodes() {
            return Some(format!("the job has all its {hosts} hosts, so this one is a spare"));
        }
        // Starting again would repeat finished work.
        (!self.done.is_empty()).then(|| "some of the job's ranks have finished".into())
    }

    /// Whether this node, which waits to join, goes on waiting when the job ends for this cause.
    pub(super) fn awaits_successor(&self, cause: &Failure) -> bool {
        use Failure::{Exited, Interrupted, Lost, Newcomer};
        self.roster.is_none()
            && self.me.seat.host_range().is_some()
            && matches!(cause, Newcomer { .. } | Interrupted { .. } | Lost { .. } | Exited { .. })
    }

    fn waiting_launchers(&self) -> impl Iterator<Item = &JoinRequest> {
        self.eligible_requests().filter(|request| request.seat.host_range().is_some())
    }

    fn max_nodes(&self) -> usize {
        self.me.job_config.as_ref().and_then(|job_config| job_config.nnodes).unwrap_or(1)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::super::message::Message;
    use super::super::{BEAT, Event, Output};
    use super::*;
    use crate::{Dynamic, NodeId, Seat, Settings};

    const LAST_CALL: Duration = Duration::from_secs(30);

    /// A launcher with `--nnodes 2:3`.
    fn request(id: u64, node_rank: Option<usize>, expected: Option<usize>) -> JoinRequest {
        let range = HostRange { min_nodes: 2, last_call: LAST_CALL, expected, restarts: id as u32 };
        let dynamic = Some(Dynamic { is_host: None, host_range: Some(range) });
        let seat = Seat::Launcher { node_rank, nnodes: 3, world_size: None, slots: None, dynamic };
        let process = (format!("host{id}"), 1);
        JoinRequest::new(NodeId(id), seat, &Settings::default(), process, Arc::default())
    }

    /// The founder once it has a roster or has given up, and how long that took.
    fn found(me: JoinRequest, others: &[JoinRequest]) -> (Membership, Duration) {
        let mut founder = Membership::new(me, Some((1, 1)), Settings::default());
        let mut waited = Duration::ZERO;
        loop {
            for other in others {
                founder.handle_message(other.id, Message::Join(other.clone()));
            }
            if founder.roster().is_some() || founder.is_over() {
                return (founder, waited);
            }
            founder.handle_tick(BEAT);
            waited += BEAT;
        }
    }

    fn failure(node: &mut Membership) -> Option<Failure> {
        node.poll_outputs().into_iter().find_map(|output| match output {
            Output::Event(Event::Failed(failure)) => Some(failure),
            _ => None,
        })
    }

    #[test]
    fn the_fewest_hosts_wait_for_the_last_call_unless_no_more_are_expected() {
        let others = [1, 2].map(|id| request(id, None, None));
        assert_eq!(found(request(0, None, None), &others).1, Duration::ZERO);
        assert_eq!(found(request(0, None, None), &others[..1]).1, LAST_CALL);
        assert_eq!(found(request(0, None, Some(3)), &others[..1]).1, LAST_CALL);
        assert_eq!(found(request(0, None, Some(2)), &others[..1]).1, SHORT_LAST_CALL);
    }

    #[test]
    fn too_few_hosts_wait_ten_minutes() {
        let (mut founder, waited) = found(request(0, None, Some(1)), &[]);
        assert_eq!(waited, Duration::from_secs(600));
        assert!(failure(&mut founder).unwrap().to_string().contains("1 of at least 2 hosts"));
    }

    #[test]
    fn hosts_get_the_node_ranks_that_they_wish_for_unless_those_clash() {
        for (wishes, expected) in [
            ([0, 0, 0], [0, 1, 2]),
            ([2, 0, 1], [1, 2, 0]),
            ([1, 1, 0], [2, 0, 1]),
            ([9, 2, 9], [0, 2, 1]),
        ] {
            let [me, others @ ..] =
                [0, 1, 2].map(|id| request(id, Some(wishes[id as usize]), None));
            let (founder, _) = found(me, &others);
            let roster = founder.roster().unwrap();
            assert!(roster.launchers().map(|launcher| launcher.id.0).eq(expected), "{wishes:?}");
            assert_eq!(roster.restarts, 2);
        }
    }

    #[test]
    fn a_newcomer_ends_a_job_that_has_room_and_work_left() {
        let others = [1, 2].map(|id| request(id, None, None));
        for (hosts, has_finished, ends) in [(2, false, true), (3, false, false), (2, true, false)] {
            let (mut founder, _) = found(request(0, None, None), &others[..hosts - 1]);
            if has_finished {
                founder.finish();
            }
            founder.handle_message(NodeId(7), Message::Join(request(7, None, None)));
            let expected = ends.then(|| Failure::Newcomer { host: "host7".into() });
            assert_eq!(failure(&mut founder), expected);
        }
    }
}
