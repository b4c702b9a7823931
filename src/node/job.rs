//! What all of a node's groups share, and how news of the job reaches calls that are waiting.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::task::Waker;

use noderun_actors::profiling::Recorder;
use noderun_actors::worker::CallLog;
use noderun_actors::{Failure, System};
use noderun_transport::MeshId;
use parking_lot::Mutex;

use crate::{Error, group};

pub(crate) struct Job {
    pub system: Arc<System>,
    pub recorder: Arc<Recorder>,
    pub alerts: Arc<Alerts>,
    /// An epoch that only adds members does not end the one before it.
    pub defers_newcomers: AtomicBool,
    groups: Mutex<Vec<Weak<group::GroupState>>>,
}

/// Counts changes that calls must look at, so that the fast path reads one word.
#[derive(Default)]
pub(crate) struct Alerts {
    count: AtomicU64,
    sleepers: Mutex<HashMap<MeshId, Waker>>,
}

impl Alerts {
    #[inline]
    pub fn count(&self) -> u64 {
        self.count.load(Ordering::Acquire)
    }

    pub fn raise(&self) {
        self.count.fetch_add(1, Ordering::Release);
        self.sleepers.lock().values().for_each(Waker::wake_by_ref);
    }
}

impl Job {
    pub fn new(system: Arc<System>) -> Arc<Self> {
        let alerts = Arc::<Alerts>::default();
        let raised = alerts.clone();
        system.subscribe(move |_| raised.raise());
        let recorder = system.profiling().recorder().clone();
        Arc::new(Self {
            system,
            recorder,
            alerts,
            defers_newcomers: false.into(),
            groups: Mutex::default(),
        })
    }

    pub fn register(&self, mesh: MeshId, waker: Waker, log: Arc<dyn CallLog>) {
        self.alerts.sleepers.lock().insert(mesh, waker);
        self.system.worker().journal().open(mesh, log);
    }

    pub fn unregister(&self, mesh: MeshId) {
        self.alerts.sleepers.lock().remove(&mesh);
        self.system.worker().journal().retire(mesh);
    }

    pub fn track(&self, group: &Arc<group::GroupState>) {
        let mut groups = self.groups.lock();
        groups.retain(|group| group.strong_count() > 0);
        groups.push(Arc::downgrade(group));
    }

    pub fn groups(&self) -> Vec<Arc<group::GroupState>> {
        self.groups.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Ends the job, with this node's `error` as the cause.
    pub fn abort(&self, error: &Error) {
        let roster = self.system.roster();
        let me = roster.as_ref().and_then(|roster| roster.member(self.system.id()));
        let me = me.map_or_else(|| "a rank".into(), ToString::to_string);
        self.system.fail(Failure::Raised { who: me, error: error.to_string() });
    }
}
