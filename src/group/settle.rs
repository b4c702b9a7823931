//! A rank that only sends in a call learns nothing of its peers' arguments. If that call is its
//! last, it asks them before it reports success.

use std::time::{Duration, Instant};

use noderun_actors::RpcError;
use noderun_actors::worker::{CallLog, Describe, Trouble};

use super::GroupState;
use super::watch::Watch;
use crate::Result;

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
const ANSWER_TIMEOUT: Duration = Duration::from_millis(500);

impl GroupState {
    /// Waits for the group's started calls to end.
    pub fn drain(&self) {
        self.queue.wait_until_empty();
    }

    /// Waits until each peer that the last call only sent to has made that call alike, or is gone.
    pub fn settle(&self) -> Result<()> {
        let channel = &self.channel;
        let (number, mut peers) = (channel.log.ended(), channel.unheard_from());
        let system = &channel.epoch.job.system;
        let own = channel.log.report(number).recent.pop().map(|call| call.fields);
        let (started, mut pause) = (Instant::now(), FIRST_PAUSE);
        while let Some(&peer) = peers.last() {
            let answer = system.rpc().ask_blocking(
                channel.members[peer].id,
                Describe(Some((channel.id, number))),
                ANSWER_TIMEOUT,
            );
            let is_settled = match answer.map(|activity| activity.group.unwrap_or_default()) {
                Ok(group) => match group.recent.last().filter(|call| call.number == number) {
                    Some(call) if Some(&call.fields) != own.as_ref() => {
                        return Err(Watch::new(channel, number, false).foreign_header(peer));
                    }
                    _ => group.begun >= number || group.dropped,
                },
                Err(cause) => matches!(cause, RpcError::Gone),
            };
            if is_settled {
                peers.pop();
                continue;
            }
            if started.elapsed() >= system.settings().call_timeout() {
                return Err(Watch::since(channel, number, started).expire(&[peer]));
            }
            if pause == LONGEST_PAUSE {
                Watch::since(channel, number, started).inquire(Trouble::Waiting, &[peer]);
            }
            if let Some(error) = channel.epoch.await_end(pause) {
                return Err(error);
            }
            pause = (2 * pause).min(LONGEST_PAUSE);
        }
        Ok(())
    }
}
