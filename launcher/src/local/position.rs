//! This launcher's place in the job, from its options and from whatever started it.

use anyhow::{Context, Result, bail, ensure};
use noderun_actors::environment::{self, Address, Dmlc, DmlcRole, Kind, Outer, Variables};
use noderun_actors::topology::Survey;
use noderun_actors::{Dynamic, HostRange};

use crate::ssh::protocol::Assignment;
use crate::{Backend, LaunchConfig, PerNode};

/// What `--master-addr` alone implies, as in torchrun.
const DEFAULT_MASTER_PORT: u16 = 29500;

#[derive(Debug, Default)]
pub struct HostPosition {
    /// `None` leaves it to the rendezvous.
    pub node_rank: Option<usize>,
    /// The hosts, or the most of them.
    pub nnodes: usize,
    /// Set if the rendezvous numbers the hosts, and takes `node_rank` as a wish.
    pub dynamic: Option<Dynamic>,
    pub world_size: Option<usize>,
    /// The number of ranks here, unless it is this host's share of `world_size`.
    pub slots: Option<usize>,
    /// Empty for a job that nobody else needs to find, and until a starter has told.
    pub rendezvous: Vec<Address>,
    pub job_name: String,
    /// The launcher that started this one and the others.
    pub outer: Option<Outer>,
    /// The job as BytePS's variables describe it.
    pub dmlc: Option<Dmlc>,
}

impl HostPosition {
    pub fn new(
        config: &LaunchConfig,
        assignment: Option<Assignment>,
        variables: &Variables,
        survey: &Survey,
    ) -> Result<Self> {
        config.check_host_range()?;
        let mut position = Self {
            node_rank: config.node_rank,
            nnodes: config.nnodes.unwrap_or(1),
            world_size: config.world_size,
            slots: config.nproc_per_node.map(|each| count(each, survey)).transpose()?,
            rendezvous: config.rendezvous.to_vec(),
            ..Self::default()
        };
        // A rank of another noderun job inherits variables that are not about the job it starts.
        let is_nested = variables.has(environment::LAUNCHER);
        if let Some(Assignment { node_rank, nnodes, slots, .. }) = assignment {
            (position.node_rank, position.nnodes) = (Some(node_rank), nnodes);
            if config.min_nodes.is_some() {
                position.make_dynamic(config, Some(node_rank == 0), Some(nnodes));
            }
            position.slots = slots.or(position.slots);
            if position.rendezvous.is_empty() {
                position.rendezvous = environment::rendezvous(variables, None, &config.settings)?;
            }
        } else if config.standalone {
            ensure!(
                config.allows_hosts(1),
                "--standalone means one host, but --nnodes is {}",
                position.nnodes
            );
            position.nnodes = 1;
            position.rendezvous.clear();
        } else if !is_nested {
            position.follow_environment(config, variables, survey)?;
        }
        if assignment.is_none() {
            position.find_rendezvous(config, variables, is_nested)?;
            if config.backend == Some(Backend::C10d) || config.min_nodes.is_some() {
                let started = position.outer.as_ref().map(|outer| outer.world_size);
                position.make_dynamic(config, config.is_host, started);
            }
            position.find_node_rank(config, variables)?;
        }
        let is_found = !position.rendezvous.is_empty() || position.dmlc.is_some();
        ensure!(
            is_found || !config.settings.scheduler && config.settings.servers == 0,
            "--scheduler and --servers need --rendezvous HOST:PORT, the same that `noderun serve` is given"
        );
        let chosen = config.job_id.or(variables.get(environment::JOB_ID));
        position.job_name = environment::job_name(chosen, position.outer.as_ref());
        position.check_counts()?;
        Ok(position)
    }

    /// Leaves the node ranks to the rendezvous, at which `expected` hosts are known to meet.
    fn make_dynamic(
        &mut self,
        config: &LaunchConfig,
        is_host: Option<bool>,
        expected: Option<usize>,
    ) {
        if self.nnodes == 1 && (config.min_nodes.is_none() || config.standalone) {
            self.node_rank = None;
            return;
        }
        let last_call = config.last_call;
        let host_range = config.min_nodes.map(|min_nodes| HostRange {
            min_nodes,
            last_call,
            expected,
            restarts: 0,
        });
        self.nnodes = config.nnodes.unwrap_or(self.nnodes);
        self.dynamic = Some(Dynamic { is_host, host_range });
    }

    /// Takes from BytePS's variables or an outer launcher's what the options leave open.
    fn follow_environment(
        &mut self,
        config: &LaunchConfig,
        variables: &Variables,
        survey: &Survey,
    ) -> Result<()> {
        if let Some(dmlc) = Dmlc::detect(variables)?
            && let DmlcRole::Worker { id } = dmlc.role
        {
            ensure!(
                config.nnodes.is_none()
                    && config.node_rank.is_none()
                    && config.rendezvous.is_empty(),
                "DMLC_ROLE is set, so its variables give the hosts; unset it, or drop --nnodes, \
                 --node-rank and --rendezvous"
            );
            (self.node_rank, self.nnodes) = (Some(id), dmlc.workers);
            self.rendezvous.extend(dmlc.scheduler.clone());
            if self.slots.is_none() && self.world_size.is_none() {
                self.slots = Some(visible_devices(variables, survey)?);
            }
            self.dmlc = Some(dmlc);
            return Ok(());
        }
        // RANK is often left over in a shell, and means nothing to somebody who sizes the job.
        let is_sized = config.world_size.is_some() && variables.has("RANK");
        if config.nnodes == Some(1) || (config.node_rank.is_some() && config.has_rendezvous()) {
            return Ok(());
        }
        let outer = match Outer::detect(variables) {
            Ok(Some(Outer { kind: Kind::Torchrun, .. })) | Err(_) if is_sized => None,
            found => found?,
        };
        let is_whole_job = |outer: &Outer| config.allows_hosts(outer.world_size);
        if let Some(outer) = outer.filter(|outer| outer.world_size > 1 && is_whole_job(outer)) {
            (self.node_rank, self.nnodes) = (self.node_rank.or(Some(outer.rank)), outer.world_size);
            self.outer = Some(outer);
        }
        Ok(())
    }

    fn find_rendezvous(
        &mut self,
        config: &LaunchConfig,
        variables: &Variables,
        is_nested: bool,
    ) -> Result<()> {
        if self.nnodes > 1 && self.rendezvous.is_empty() && config.has_rendezvous() {
            let host = config.master_addr.unwrap_or("127.0.0.1");
            let address = Address::new(host, config.master_port.unwrap_or(DEFAULT_MASTER_PORT));
            let address = Address::parse(&address.to_string()).map_err(anyhow::Error::msg);
            self.rendezvous.push(address.context("--master-addr")?);
        }
        if self.rendezvous.is_empty() && !config.standalone && !is_nested {
            self.rendezvous =
                environment::rendezvous(variables, self.outer.as_ref(), &config.settings)?;
        }
        // Older versions of Kubeflow count the pods in `PET_NNODES`, and name no `PET_MASTER_ADDR`.
        if let Some(host) = variables.get("MASTER_ADDR").filter(|_| variables.has("PET_NNODES"))
            && self.nnodes > 1
            && self.rendezvous.is_empty()
        {
            let port = variables.port("MASTER_PORT")?.unwrap_or(DEFAULT_MASTER_PORT);
            self.rendezvous.push(Address::new(host, port));
        }
        if self.nnodes == 1 {
            self.rendezvous.retain(|address| address.port != 0);
            return Ok(());
        }
        ensure!(
            !self.rendezvous.is_empty(),
            "--nnodes is {}, so the launchers need --rendezvous HOST:PORT, with host 0's address",
            self.nnodes
        );
        let has_ports = self.rendezvous.iter().all(|address| address.port != 0);
        ensure!(
            has_ports,
            "the hosts cannot meet at port 0; name the same free port on all of them"
        );
        Ok(())
    }

    fn find_node_rank(&mut self, config: &LaunchConfig, variables: &Variables) -> Result<()> {
        let nnodes = self.nnodes;
        if self.node_rank.is_none() {
            // Kubernetes numbers the pods of an indexed Job.
            self.node_rank =
                if nnodes == 1 { Some(0) } else { variables.number("JOB_COMPLETION_INDEX")? };
        }
        match self.node_rank {
            _ if self.dynamic.is_some() => Ok(()),
            None if config.backend == Some(Backend::Static) => {
                self.node_rank = Some(0);
                Ok(())
            }
            // An elastic job takes further hosts once it runs.
            Some(rank) if rank >= nnodes && !config.is_elastic() => {
                bail!("the node rank is {rank}, but --nnodes is {nnodes}; hosts count from 0")
            }
            None => bail!(
                "--nnodes is {nnodes}, so each launcher needs its own --node-rank, from 0 to {}",
                nnodes - 1
            ),
            _ => Ok(()),
        }
    }

    fn check_counts(&mut self) -> Result<()> {
        let nnodes = self.nnodes;
        let Some(world_size) = self.world_size else {
            self.slots.get_or_insert(1);
            return Ok(());
        };
        let hosts = match &self.outer {
            Some(outer) => {
                format!("{} started {nnodes} launchers (--standalone ignores that)", outer.kind)
            }
            None => format!("there are {nnodes} hosts"),
        };
        ensure!(
            world_size >= nnodes,
            "--world-size is {world_size}, but {hosts}, and each needs a rank"
        );
        if let Some(slots) = self.slots {
            let fits =
                if nnodes == 1 { slots == world_size } else { slots <= world_size - (nnodes - 1) };
            ensure!(
                fits,
                "--world-size {world_size} and {slots} ranks on this host do not agree; give one of the two"
            );
        }
        Ok(())
    }

    /// Whether nobody else needs to find the job.
    pub fn is_private(&self) -> bool {
        self.nnodes == 1 && self.rendezvous.is_empty()
    }

    pub fn is_under(&self, kind: Kind) -> bool {
        self.outer.as_ref().is_some_and(|outer| outer.kind == kind)
    }

    /// How many ranks run here, if that is known before the rendezvous.
    pub fn local_size(&self) -> Option<usize> {
        let share = |world_size: usize| match world_size % self.nnodes {
            0 => Some(world_size / self.nnodes),
            extra => Some(world_size / self.nnodes + usize::from(self.node_rank? < extra)),
        };
        self.slots.or_else(|| share(self.world_size?))
    }

    /// This launcher's place among those on its host, and their number.
    pub fn neighbours(&self) -> (usize, usize) {
        let told = self.outer.as_ref().and_then(|outer| outer.local_rank.zip(outer.local_size));
        told.filter(|(place, count)| place < count).unwrap_or((0, 1))
    }
}

fn count(each: PerNode, survey: &Survey) -> Result<usize> {
    match each {
        PerNode::Count(count) => Ok(count),
        PerNode::Gpu | PerNode::Auto if survey.device_count() > 0 => Ok(survey.device_count()),
        PerNode::Cpu | PerNode::Auto => Ok(survey.cpu_count()),
        PerNode::Gpu => bail!(
            "a rank per GPU was asked for, but none is visible here; see `noderun topology`, or give a number"
        ),
    }
}

/// A BytePS worker has a rank for each device that its container was given.
fn visible_devices(variables: &Variables, survey: &Survey) -> Result<usize> {
    match variables.get("NVIDIA_VISIBLE_DEVICES") {
        None | Some("none" | "void") => Ok(1),
        Some("all") => count(PerNode::Gpu, survey).context("NVIDIA_VISIBLE_DEVICES is \"all\""),
        Some(list) => Ok(list.split(',').filter(|entry| !entry.trim().is_empty()).count().max(1)),
    }
}
