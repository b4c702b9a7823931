//! Where opened links wait for their mesh, which may not exist yet.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::doorbell::Doorbell;
use crate::{Link, LinkKind, MeshId, NodeId};

/// Meshes on one node, including those that only a peer has asked for so far.
const MAX_MESHES: usize = 4096;

/// A link, or why there is none.
type Arrival = Result<(LinkKind, Box<dyn Link>), String>;

pub(crate) struct Inbox {
    pub bell: Arc<Doorbell>,
    arrivals: Mutex<HashMap<NodeId, Arrival>>,
}

impl Inbox {
    pub fn take(&self, peer: NodeId) -> Option<Arrival> {
        self.arrivals.lock().remove(&peer)
    }

    pub(super) fn put(&self, peer: NodeId, arrival: Arrival) {
        self.arrivals.lock().insert(peer, arrival);
        self.bell.ring();
    }
}

/// Each inbox, and whether a mesh has claimed it.
#[derive(Default)]
pub(super) struct Inboxes(HashMap<MeshId, (Arc<Inbox>, bool)>);

impl Inboxes {
    pub fn expect(&mut self, mesh: MeshId) -> io::Result<Arc<Inbox>> {
        if let Some((inbox, _)) = self.0.get(&mesh) {
            return Ok(inbox.clone());
        }
        if self.0.len() >= MAX_MESHES {
            return Err(io::Error::other(format!(
                "this rank has {MAX_MESHES} groups and point-to-point channels, the most that it \
                 may; drop the groups that it no longer needs"
            )));
        }
        let inbox =
            Arc::new(Inbox { bell: Arc::new(Doorbell::new()?), arrivals: Mutex::default() });
        self.0.insert(mesh, (inbox.clone(), false));
        Ok(inbox)
    }

    pub fn claim(&mut self, mesh: MeshId) -> io::Result<Arc<Inbox>> {
        let inbox = self.expect(mesh)?;
        self.0.insert(mesh, (inbox.clone(), true));
        Ok(inbox)
    }

    pub fn release(&mut self, mesh: MeshId) -> Option<Arc<Inbox>> {
        self.0.remove(&mesh).map(|(inbox, _)| inbox)
    }

    pub fn drop_unclaimed_before(&mut self, epoch: u64) {
        self.0.retain(|mesh, (_, claimed)| *claimed || mesh.epoch >= epoch);
    }
}
