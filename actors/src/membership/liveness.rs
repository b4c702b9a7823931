//! Which neighbours have fallen silent.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use noderun_transport::NodeId;

use super::BEAT;
use crate::Loss;

pub(super) struct Liveness {
    timeout: Duration,
    /// How long this node has been running. Time that it spent frozen does not count, or it would
    /// wake up and blame everybody else.
    now: Duration,
    last_heard: BTreeMap<NodeId, Duration>,
    gone: BTreeMap<NodeId, Loss>,
}

impl Liveness {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, now: Duration::ZERO, last_heard: BTreeMap::new(), gone: BTreeMap::new() }
    }

    pub fn now(&self) -> Duration {
        self.now
    }

    pub fn advance(&mut self, elapsed: Duration) {
        self.now += elapsed.min(2 * BEAT);
    }

    /// Watches exactly these. A new one's silence counts from now.
    pub fn watch(&mut self, nodes: BTreeSet<NodeId>) {
        self.last_heard.retain(|node, _| nodes.contains(node));
        for node in nodes {
            self.last_heard.entry(node).or_insert(self.now);
        }
    }

    pub fn watched(&self) -> Vec<NodeId> {
        self.last_heard.keys().copied().collect()
    }

    pub fn is_watched(&self, node: NodeId) -> bool {
        self.last_heard.contains_key(&node)
    }

    /// Returns whether that clears a suspicion.
    pub fn heard(&mut self, node: NodeId) -> bool {
        let was_suspected = self.suspicion(node).is_some();
        self.gone.remove(&node);
        if was_suspected {
            // It may be this node that was cut off, so the others get a moment to be heard too.
            let recently = (self.now + BEAT).saturating_sub(self.timeout).min(self.now);
            for time in self.last_heard.values_mut() {
                *time = recently.max(*time);
            }
        }
        self.last_heard.entry(node).and_modify(|time| *time = self.now);
        was_suspected
    }

    pub fn heard_since(&self, node: NodeId, time: Duration) -> bool {
        self.last_heard.get(&node).is_some_and(|&heard| heard > time)
    }

    pub fn note_gone(&mut self, node: NodeId, how: Loss) {
        self.gone.insert(node, how);
    }

    pub fn forget_gone(&mut self, keep: impl Fn(NodeId) -> bool) {
        self.gone.retain(|&node, _| keep(node));
    }

    pub fn suspicion(&self, node: NodeId) -> Option<Loss> {
        if let Some(how) = self.gone.get(&node) {
            return Some(how.clone());
        }
        // Messages are stamped with the tick before them, hence the extra beat.
        let silent = self.now - *self.last_heard.get(&node)? > self.timeout + BEAT;
        silent.then_some(Loss::Silent(self.timeout))
    }
}
