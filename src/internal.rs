//! What the `noderun` program needs of the library beyond its public API. It promises no stability.

use noderun_actors::Member;
use noderun_actors::topology::{ANSWER_TIMEOUT, DescribeHost, HostMap};

pub use crate::group::server::serve;
use crate::{Error, Node, Result};

/// What this rank's launcher says of their host.
pub fn describe_host(node: &Node, request: DescribeHost) -> Result<HostMap> {
    let system = node.system();
    let launcher =
        system.roster().and_then(|roster| roster.member(system.id()).and_then(Member::launcher));
    let launcher = launcher.ok_or_else(|| Error::invalid("this rank has no launcher to ask"))?;
    let silent = |cause| Error::Aborted { message: format!("this rank's launcher {cause}") };
    system
        .rpc()
        .ask_blocking(launcher, request, ANSWER_TIMEOUT)
        .map_err(silent)?
        .map_err(Error::invalid)
}

/// The figures behind an [`Analysis`](crate::profile::Analysis), for the tables and the report.
pub mod analysis {
    pub use crate::profile::analysis::*;
}

/// Figures and lists in the words of a profile's warnings.
pub mod show {
    pub use crate::profile::show::*;
}
