//! This launcher's place in the job, from its options and from whatever started it.

use anyhow::{Context, Result, bail, ensure};
use noderun_actors::Settings;
use noderun_actors::environment::{self, Address, Dmlc, DmlcRole, Kind, Outer, Variables};
use noderun_actors::topology::Survey;

use super::ssh::Assignment;
use crate::cli::{Backend, Options, PerNode};

/// What `--master-addr` alone implies, as in torchrun.
const DEFAULT_MASTER_PORT: u16 = 29500;

#[derive(Debug, Default)]
pub struct Layout {
    /// `None` leaves it to the rendezvous.
    pub node_rank: Option<usize>,
    pub nnodes: usize,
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

impl Layout {
    pub fn new(
        options: &Options,
        assignment: Option<Assignment>,
        variables: &Variables,
        settings: &Settings,
        survey: &Survey,
    ) -> Result<Self> {
        let mut layout = Self {
            node_rank: options.node_rank,
            nnodes: options.nnodes.unwrap_or(1),
            world_size: options.world_size,
            slots: options.nproc_per_node.map(|each| count(each, survey)).transpose()?,
            rendezvous: options.rendezvous.clone(),
            ..Self::default()
        };
        // A rank of another noderun job inherits variables that are not about the job it starts.
        let is_nested = variables.has(environment::LAUNCHER);
        if let Some(Assignment { node_rank, nnodes, slots, .. }) = assignment {
            (layout.node_rank, layout.nnodes) = (Some(node_rank), nnodes);
            layout.slots = slots.or(layout.slots);
            if layout.rendezvous.is_empty() {
                layout.rendezvous = environment::rendezvous(variables, None, settings)?;
            }
        } else if options.standalone {
            ensure!(
                layout.nnodes == 1,
                "--standalone means one host, but --nnodes is {}",
                layout.nnodes
            );
            layout.rendezvous.clear();
        } else if !is_nested {
            layout.follow_environment(options, variables, survey)?;
        }
        if assignment.is_none() {
            layout.find_rendezvous(options, variables, settings, is_nested)?;
            layout.find_node_rank(options, variables, settings)?;
        }
        let is_found = !layout.rendezvous.is_empty() || layout.dmlc.is_some();
        ensure!(
            is_found || !settings.scheduler && settings.servers == 0,
            "--scheduler and --servers need --rendezvous HOST:PORT, the same that `noderun serve` is given"
        );
        let chosen = options.job_id.as_deref().or(variables.get(environment::JOB_ID));
        layout.job_name = environment::job_name(chosen, layout.outer.as_ref());
        layout.check_counts()?;
        Ok(layout)
    }

    /// Takes from BytePS's variables or an outer launcher's what the options leave open.
    fn follow_environment(
        &mut self,
        options: &Options,
        variables: &Variables,
        survey: &Survey,
    ) -> Result<()> {
        if let Some(dmlc) = Dmlc::detect(variables)?
            && let DmlcRole::Worker { id } = dmlc.role
        {
            ensure!(
                options.nnodes.is_none()
                    && options.node_rank.is_none()
                    && options.rendezvous.is_empty(),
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
        let is_sized = options.world_size.is_some() && variables.has("RANK");
        if options.nnodes == Some(1) || (options.node_rank.is_some() && options.has_rendezvous()) {
            return Ok(());
        }
        let outer = match Outer::detect(variables) {
            Ok(Some(Outer { kind: Kind::Torchrun, .. })) | Err(_) if is_sized => None,
            found => found?,
        };
        let is_whole_job =
            |outer: &Outer| options.nnodes.is_none_or(|nnodes| nnodes == outer.world_size);
        if let Some(outer) = outer.filter(|outer| outer.world_size > 1 && is_whole_job(outer)) {
            (self.node_rank, self.nnodes) = (self.node_rank.or(Some(outer.rank)), outer.world_size);
            self.outer = Some(outer);
        }
        Ok(())
    }

    fn find_rendezvous(
        &mut self,
        options: &Options,
        variables: &Variables,
        settings: &Settings,
        is_nested: bool,
    ) -> Result<()> {
        if self.nnodes > 1 && self.rendezvous.is_empty() && options.has_rendezvous() {
            let host = options.master_addr.as_deref().unwrap_or("127.0.0.1");
            let address = Address::new(host, options.master_port.unwrap_or(DEFAULT_MASTER_PORT));
            let address = Address::parse(&address.to_string()).map_err(anyhow::Error::msg);
            self.rendezvous.push(address.context("--master-addr")?);
        }
        if self.rendezvous.is_empty() && !options.standalone && !is_nested {
            self.rendezvous = environment::rendezvous(variables, self.outer.as_ref(), settings)?;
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

    fn find_node_rank(
        &mut self,
        options: &Options,
        variables: &Variables,
        settings: &Settings,
    ) -> Result<()> {
        let nnodes = self.nnodes;
        if self.node_rank.is_none() {
            // Kubernetes numbers the pods of an indexed Job.
            self.node_rank =
                if nnodes == 1 { Some(0) } else { variables.number("JOB_COMPLETION_INDEX")? };
        }
        match self.node_rank {
            // An elastic job takes further hosts once it runs.
            Some(rank) if rank >= nnodes && settings.min_world_size.is_none() => {
                bail!("the node rank is {rank}, but --nnodes is {nnodes}; hosts count from 0")
            }
            None if options.rdzv_backend != Some(Backend::C10d) => bail!(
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
