//! The way from a [`Node`] to its launcher's topology actor, for `noderun topology`.

use noderun_actors::Member;
use noderun_actors::topology::{Describe, HostMap};

use crate::{Error, Node, Result};

/// What this rank's launcher says of their host. Not part of the public API.
pub fn describe_host(node: &Node, request: Describe) -> Result<HostMap> {
    let system = node.system();
    let launcher =
        system.roster().and_then(|roster| roster.member(system.id()).and_then(Member::launcher));
    let launcher = launcher.ok_or_else(|| Error::invalid("this rank has no launcher to ask"))?;
    let silent = |cause| Error::Aborted { message: format!("this rank's launcher {cause}") };
    system.ask(launcher, request, Describe::PATIENCE).map_err(silent)?.map_err(Error::invalid)
}
