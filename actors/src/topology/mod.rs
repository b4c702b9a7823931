//! This host's CPUs and devices, and where ranks run.
//!
//! A [`Survey`] reads the host, and makes a [`HostPlan`] with one [`Placement`] per local rank. The
//! readers take a root folder and the planners are pure functions, so both also work on a snapshot
//! of another machine. Only `affinity` and `claims` change anything.
//!
//! A node's actor owns the survey and the plan, and a [`TopologyHandle`] asks it for them.

mod actor;
mod affinity;
mod cgroup;
mod claims;
mod cpu_set;
mod devices;
mod drive;
mod host_map;
mod machine;
mod plan;
mod survey;
mod sysfs;
#[cfg(test)]
mod testing;

pub(crate) use actor::Topology;
pub use actor::{ANSWER_TIMEOUT, DescribeHost, TopologyHandle};
pub use affinity::{own_cpus, pin_process, pin_thread, prefer_node, preferred_node};
pub use cpu_set::CpuSet;
pub use devices::{Assigned, Device, Inventory, Kind, has_own_devices};
pub use drive::cpus_near_drive;
pub use host_map::{HostMap, Interface};
pub use machine::{Machine, NumaNode};
pub use plan::{Bind, HOST_CPUS, HostPlan, Placement, PlanRequest, host_cpus};
pub use survey::{Source, Survey};
