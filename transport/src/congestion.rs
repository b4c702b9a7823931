//! A congestion controller that follows the delivery rate.
//!
//! Cubic reads every lost packet as congestion, and crawls on a long link that drops a few at
//! random. This one keeps twice the measured bandwidth-delay product in flight, as BBR does
//! (Cardwell et al., 2016), and backs off only when loss is too heavy to be noise. Unlike BBR it
//! never pauses to probe the round trip, which would stall every rank of a collective.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use quinn_proto::RttEstimator;
use quinn_proto::congestion::{Controller, ControllerFactory};

const INITIAL_WINDOW: u64 = 128 << 10;
/// The least that the rate alone asks for. It keeps enough packets in flight to expose a loss.
const RATE_FLOOR: u64 = 64 << 10;
/// The least that heavy loss leaves.
const MIN_WINDOW: u64 = 16 << 10;
const MAX_WINDOW: u64 = 16 << 20;
/// A peer may be busy for this long before it acknowledges.
const HOST_DELAY: Duration = Duration::from_millis(1);
/// Shorter rounds would measure a shaper's burst allowance, not its rate.
const MIN_ROUND: Duration = Duration::from_millis(4);
const RATE_ROUNDS: usize = 8;
/// Loss is judged over this much traffic, so that two unlucky packets decide nothing.
const LOSS_SAMPLE_BYTES: u64 = 192 << 10;
const HEAVY_LOSS_PERCENT: u64 = 5;

pub(crate) struct ByDeliveryRate;

impl ControllerFactory for ByDeliveryRate {
    fn build(self: Arc<Self>, now: Instant, _mtu: u16) -> Box<dyn Controller> {
        Box::new(DeliveryRate::new(now))
    }
}

#[derive(Clone)]
struct DeliveryRate {
    /// What the rate asks for.
    target: u64,
    /// What loss allows.
    ceiling: u64,
    /// Bytes per second in the latest rounds.
    rates: [f64; RATE_ROUNDS],
    round: Round,
    sample: LossSample,
}

#[derive(Clone)]
struct Round {
    start: Instant,
    delivered: u64,
    /// The sender ran out of data, so the round shows only a lower bound of the rate.
    idled: bool,
}

#[derive(Clone)]
struct LossSample {
    /// Packets sent before this were sent under an older ceiling, and do not count.
    since: Instant,
    delivered: u64,
    lost: u64,
}

impl DeliveryRate {
    fn new(now: Instant) -> Self {
        Self {
            target: INITIAL_WINDOW,
            ceiling: MAX_WINDOW,
            rates: [0.0; RATE_ROUNDS],
            round: Round { start: now, delivered: 0, idled: false },
            sample: LossSample { since: now, delivered: 0, lost: 0 },
        }
    }

    fn delivered(&mut self, now: Instant, sent: Instant, bytes: u64, idle: bool, rtt: Duration) {
        self.round.delivered += bytes;
        self.round.idled |= idle;
        if sent >= self.sample.since {
            self.sample.delivered += bytes;
        }
        if sent >= self.round.start && now >= self.round.start + MIN_ROUND {
            self.end_round(now, rtt);
        }
    }

    fn end_round(&mut self, now: Instant, min_rtt: Duration) {
        let rate = self.round.delivered as f64 / (now - self.round.start).as_secs_f64();
        if !self.round.idled || rate > self.best_rate() {
            self.rates.rotate_right(1);
            self.rates[0] = rate;
            let wanted = (2.0 * self.best_rate() * (min_rtt + HOST_DELAY).as_secs_f64()) as u64;
            let floor = if self.round.idled { self.target } else { RATE_FLOOR };
            self.target = wanted.clamp(floor, MAX_WINDOW);
        }
        self.round = Round { start: now, delivered: 0, idled: false };
        if self.sample.delivered >= LOSS_SAMPLE_BYTES && !self.loss_is_heavy() {
            self.ceiling = (self.ceiling + self.ceiling / 16).min(MAX_WINDOW);
            (self.sample.delivered, self.sample.lost) = (0, 0);
        }
    }

    fn best_rate(&self) -> f64 {
        self.rates.into_iter().fold(0.0, f64::max)
    }

    fn loss_is_heavy(&self) -> bool {
        let traffic = (self.sample.delivered + self.sample.lost).max(LOSS_SAMPLE_BYTES);
        self.sample.lost * 100 > traffic * HEAVY_LOSS_PERCENT
    }
}

impl Controller for DeliveryRate {
    fn on_ack(&mut self, now: Instant, sent: Instant, bytes: u64, idle: bool, rtt: &RttEstimator) {
        self.delivered(now, sent, bytes, idle, rtt.min());
    }

    fn on_congestion_event(&mut self, now: Instant, sent: Instant, persistent: bool, lost: u64) {
        if sent < self.sample.since {
            return;
        }
        self.sample.lost += lost;
        if persistent || self.loss_is_heavy() {
            self.ceiling = (self.window() * 7 / 10).max(MIN_WINDOW);
            self.sample = LossSample { since: now, delivered: 0, lost: 0 };
        }
    }

    fn on_mtu_update(&mut self, _mtu: u16) {}

    fn window(&self) -> u64 {
        self.target.min(self.ceiling)
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(self.clone())
    }

    fn initial_window(&self) -> u64 {
        INITIAL_WINDOW
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RTT: Duration = Duration::from_millis(40);
    const PIPE: u64 = 1 << 20;

    /// The window after a hundred round trips through a pipe with a queue and random loss.
    fn settled_window(queue: u64, loss_percent: u64) -> u64 {
        let mut now = Instant::now();
        let mut controller = DeliveryRate::new(now);
        for _ in 0..100 {
            let (sent, window) = (now, controller.window());
            let passed = window.min(PIPE + queue);
            let delivered = passed * (100 - loss_percent) / 100;
            now += RTT.mul_f64(passed.max(PIPE) as f64 / PIPE as f64);
            controller.sample.delivered += delivered;
            controller.on_congestion_event(now, sent, false, window - delivered);
            controller.sample.delivered = controller.sample.delivered.saturating_sub(delivered);
            controller.delivered(now, sent, delivered, false, RTT);
        }
        controller.window()
    }

    #[test]
    fn random_loss_does_not_empty_the_pipe() {
        assert!((PIPE..3 * PIPE).contains(&settled_window(4 * PIPE, 1)));
    }

    #[test]
    fn a_shallow_queue_holds_the_window_near_the_pipe() {
        assert!((PIPE * 7 / 10..PIPE * 13 / 10).contains(&settled_window(PIPE / 16, 0)));
    }
}
