//! One look at a host, and the plans made from it.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::claims::{CpuClaims, Idle, SocketClaims};
use super::plan::{Allotment, LocalRanks};
use super::{
    Assigned, Bind, HostPlan, Inventory, Machine, Placement, PlanRequest, affinity, cgroup,
};
use crate::environment::Variables;

/// What to read in place of this machine. The default is this machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Source {
    /// A folder with a copy of another machine's `sys` and `proc`.
    pub sysroot: Option<PathBuf>,
    /// A saved output of `nvidia-smi` or `xpu-smi`.
    pub smi: Option<PathBuf>,
}

impl Source {
    /// Whether nothing stands in for this machine.
    pub fn is_live(&self) -> bool {
        *self == Self::default()
    }
}

/// A host's processors and devices, as a job there sees them.
#[derive(Clone)]
pub struct Survey {
    /// Its processors.
    pub machine: Machine,
    /// The variables that choose its devices and refine its plans.
    pub variables: Variables,
    pub(super) source: Source,
    /// Filled on first need: waking a GPU driver can take seconds.
    inventory: OnceCell<Inventory>,
}

impl Survey {
    /// Reads `source`. Reading this machine cannot fail.
    pub fn new(source: &Source) -> Result<Self, String> {
        if source.is_live() {
            return Ok(Self::here());
        }
        let saved = source.smi.as_deref().map(Inventory::from_smi_file).transpose()?;
        let (machine, inventory) = match &source.sysroot {
            Some(root) => {
                let machine = Machine::from_snapshot(root)?;
                let inventory = saved.unwrap_or_else(|| Inventory::from_snapshot(root));
                let inventory = inventory.located_on(&machine);
                (machine, inventory)
            }
            // The output may come from another machine, so this one's nodes must not correct it.
            None => (Machine::here(), saved.unwrap_or_default()),
        };
        Ok(Self {
            machine,
            variables: Variables::current(),
            source: source.clone(),
            inventory: inventory.into(),
        })
    }

    /// Reads this machine.
    pub fn here() -> Self {
        let (machine, variables) = (Machine::here(), Variables::current());
        Self { machine, variables, source: Source::default(), inventory: OnceCell::new() }
    }

    /// All of the host's devices.
    pub fn inventory(&self) -> &Inventory {
        self.inventory.get_or_init(|| Inventory::here(&self.machine, &self.variables))
    }

    /// The devices of local ranks 0, 1 and so on.
    pub fn visible_devices(&self) -> Vec<Assigned> {
        self.inventory().visible(&self.variables)
    }

    /// How many devices the job can use.
    pub fn device_count(&self) -> usize {
        self.visible_devices().len()
    }

    /// How many CPUs the job can keep busy.
    pub fn cpu_count(&self) -> usize {
        self.machine.quota.unwrap_or(self.machine.allowed.len())
    }

    /// Places the local ranks, and claims their CPUs. An error is a request that cannot be met.
    pub fn plan(&self, request: PlanRequest) -> Result<HostPlan, String> {
        let PlanRequest { ref bind, ranks, is_shared } = request;
        if !self.source.is_live() && !is_shared {
            return self.preview(bind, ranks);
        }
        // Within one node all devices are equally near, and need not be looked for.
        let machine = &self.machine;
        let one_node = machine.nodes.is_empty() || machine.node_of(&machine.allowed).is_some();
        if !one_node && matches!(bind, Bind::Auto | Bind::Core | Bind::Numa) {
            self.inventory();
        }
        let mut claims = SocketClaims::default();
        let (mut ranks, mut warning) = if is_shared {
            self.place(bind, ranks, true, &mut Idle)?
        } else {
            // A quota is the mark of a container, whose neighbours' claims are in other namespaces.
            self.place(bind, ranks, machine.quota.is_some(), &mut claims)?
        };
        if let Some(refusal) = self.drop_what_is_forbidden(bind, &mut ranks)? {
            warning = join(warning, refusal);
        }
        let host_cpus = Some(machine.allowed.clone());
        Ok(HostPlan { ranks, warning, host_cpus, request, _claims: claims })
    }

    /// The plan that an idle host would give. It claims nothing, and applying it does nothing.
    pub fn preview(&self, bind: &Bind, ranks: usize) -> Result<HostPlan, String> {
        self.inventory();
        let request = PlanRequest { bind: bind.clone(), ranks, is_shared: false };
        let (ranks, warning) = self.place(bind, ranks, self.machine.quota.is_some(), &mut Idle)?;
        Ok(HostPlan { ranks, warning, host_cpus: None, request, _claims: SocketClaims::default() })
    }

    /// Whether this process's mask is narrower than its cpuset: somebody has already bound it.
    pub fn is_bound(&self) -> bool {
        let Machine { cpus, allowed, .. } = &self.machine;
        let cpuset = cgroup::cpus(Path::new("/"));
        !cpuset.map_or(cpus.clone(), |cpuset| cpuset.within(cpus)).is_subset(allowed)
    }

    fn place(
        &self,
        bind: &Bind,
        ranks: usize,
        unseen_neighbours: bool,
        claims: &mut dyn CpuClaims,
    ) -> Result<(Vec<Placement>, Option<String>), String> {
        let inventory = self.inventory.get();
        let devices = &inventory.map(|found| found.visible(&self.variables)).unwrap_or_default();
        let request = LocalRanks { machine: &self.machine, ranks, devices, unseen_neighbours };
        let Allotment { cpus, mut warning } = request.layout(bind, &self.variables, claims)?;
        if let Some(trouble) = inventory.and_then(|found| found.trouble.clone()) {
            warning = join(warning, trouble);
        }
        Ok((request.placements(cpus), warning))
    }

    /// Tries the calls that will bind the ranks, in ways that change nothing, so that a sandbox's
    /// refusal is known before any rank starts. Returns a warning about it.
    fn drop_what_is_forbidden(
        &self,
        bind: &Bind,
        places: &mut Vec<Placement>,
    ) -> Result<Option<String>, String> {
        if places.iter().any(|place| place.pinned)
            && let Err(cause) = affinity::pin_thread(&self.machine.allowed)
        {
            let cause = format!("this system forbids setting CPU affinity ({cause})");
            if *bind != Bind::Auto {
                return Err(format!("--bind {bind} cannot work: {cause}; pass --bind none"));
            }
            *places = self.place(&Bind::None, places.len(), false, &mut Idle)?.0;
            return Ok(Some(format!("no rank is pinned: {cause}")));
        }
        if places.iter().all(|place| place.memory_node.is_none()) {
            return Ok(None);
        }
        let permitted = affinity::may_prefer_node();
        if !matches!(permitted, Ok(true)) {
            for place in places.iter_mut() {
                place.memory_node = None;
            }
        }
        let warn =
            |cause| format!("only CPUs are pinned: this system forbids binding memory ({cause})");
        Ok(permitted.err().map(warn))
    }
}

fn join(warning: Option<String>, more: String) -> Option<String> {
    Some(warning.map_or(more.clone(), |first| format!("{first}; {more}")))
}
