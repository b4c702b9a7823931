//! Carries trace files to the first host, since hosts may share no disk.
//!
//! Every holder of traces (a launcher, or a rank that has none) keeps them in a folder laid out as
//! a profile. At the end the others send theirs to the first, whose folder becomes the profile.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::Station;
use super::actor::{Delivered, ReadClock, Store};
use super::clock::History;
use super::format::{Kind, ORIGINS_FILE, Origin, Origins, RANKS_FOLDER, Stamp};
use super::gather::{GRACE, POLL};
use crate::units::show_duration;
use crate::{Failure, MAX_WORLD_SIZE, Member, NodeId, RpcError, files};

/// The folder in which the lowest rank leaves the node records, within its own.
pub const RECORDS_FOLDER: &str = "noderun-records";
const PROFILE_FOLDER: &str = "profile";
const PIECE_BYTES: u64 = 512 << 10;
/// A rank's folder may hold this many files and folders, and this much in each file.
const MAX_ENTRIES: usize = 4096;
const MAX_FILE_BYTES: u64 = 64 << 30;
/// Often enough to follow drift, and to see the wall clock being set.
const CLOCK_PERIOD: Duration = Duration::from_secs(5);
/// After a failure, how long a launcher that still answers gets to stop its ranks and send.
const STOPPING_TIMEOUT: Duration = Duration::from_secs(60);
const CLOSED: &str = "the first host takes no more traces";

/// The receiving end.
pub(super) struct Depot {
    ranks_folder: PathBuf,
    own_ranks: Range<usize>,
    deliveries: Vec<Delivery>,
    last_arrival: Instant,
}

/// What a holder says once it has sent all that it can.
#[derive(Serialize, Deserialize)]
pub(super) struct Delivery {
    ranks: Range<usize>,
    clock: History,
    problem: Option<String>,
}

/// One holder's traces.
pub struct Holding {
    station: Arc<Station>,
    run_dir: PathBuf,
    folder: PathBuf,
    ranks: Range<usize>,
    /// The folders that were made to hold this one, innermost first.
    made: Vec<PathBuf>,
}

/// Where a holder's traces ended up.
pub enum Carried {
    /// On the first host.
    Away,
    /// On this host, with all others that could be had.
    Here {
        /// The profile.
        folder: PathBuf,
        /// The new name of the profile that had this one's before.
        earlier: Option<PathBuf>,
    },
}

impl Holding {
    /// Makes a folder for each of `ranks` under `run_dir`, and starts to follow the clock.
    pub fn open(station: Arc<Station>, run_dir: &Path, ranks: Range<usize>) -> io::Result<Self> {
        let run_dir = std::path::absolute(run_dir)?;
        let made =
            run_dir.ancestors().take_while(|path| !path.exists()).map(Path::to_owned).collect();
        let folder = run_dir.join(format!("{PROFILE_FOLDER}.partial-{}", station.node.id()));
        let ranks_folder = folder.join(RANKS_FOLDER);
        fs::create_dir_all(&ranks_folder)?;
        ranks.clone().try_for_each(|rank| fs::create_dir(ranks_folder.join(rank.to_string())))?;

        let (own_ranks, last_arrival) = (ranks.clone(), Instant::now());
        *station.depot.lock() =
            Some(Depot { ranks_folder, own_ranks, deliveries: vec![], last_arrival });
        station.layout();
        let holding = Self { station: station.clone(), run_dir, folder, ranks, made };
        // Before the ranks start and make the host busy.
        holding.measure_clock();
        holding.station.node.rpc().spawn(async move {
            loop {
                tokio::time::sleep(CLOCK_PERIOD).await;
                if station.depot.lock().is_none() {
                    break;
                }
                station.measure_clock().await;
            }
        });
        Ok(holding)
    }

    fn measure_clock(&self) {
        let station = self.station.clone();
        self.station.node.rpc().run(async move { station.measure_clock().await });
    }

    /// Where the traces lie until they are carried.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The folder of one of this holder's ranks.
    pub fn rank_folder(&self, rank: usize) -> PathBuf {
        self.folder.join(RANKS_FOLDER).join(rank.to_string())
    }

    /// Sends the traces to the first holder that answers, or receives the others' if that is this
    /// one. Stops waiting once `give_up` says so. After an error they are still in
    /// [`Holding::folder`].
    pub fn finish(&self, give_up: &dyn Fn() -> bool) -> Result<Carried, String> {
        let node = &self.station.node;
        let mut earlier = self.station.peers();
        earlier.truncate(earlier.iter().position(|peer| peer.id == node.id()).unwrap_or(0));
        let mut silent = self.find_silent(earlier.iter().take(1));
        if silent.is_empty() {
            self.measure_clock();
        } else {
            silent.extend(self.find_silent(&earlier[1..]));
        }
        match earlier.iter().find(|peer| !silent.contains_key(&peer.id)) {
            Some(first) => self.send(first.id, give_up).map(|()| Carried::Away),
            None => self.receive(silent, give_up).map_err(|why| why.to_string()),
        }
    }

    fn find_silent<'a>(
        &self,
        peers: impl IntoIterator<Item = &'a Member>,
    ) -> BTreeMap<NodeId, String> {
        let (rpc, timeout) = (self.station.node.rpc().clone(), self.timeout());
        let ids: Vec<_> = peers.into_iter().map(|peer| peer.id).collect();
        let asked = ids.clone();
        let replies = rpc.clone().run(async move { rpc.ask_all(asked, ReadClock, timeout).await });
        let silent =
            |(id, reply): (_, Result<_, _>)| Some((id, format!("that host {}", reply.err()?)));
        let replies = replies.unwrap_or_else(|| vec![Err(RpcError::Gone); ids.len()]);
        ids.into_iter().zip(replies).filter_map(silent).collect()
    }

    fn timeout(&self) -> Duration {
        self.station.node.settings().silence_timeout()
    }

    fn delivery(&self, problem: Option<String>) -> Delivery {
        Delivery { ranks: self.ranks.clone(), clock: self.station.clock_history(), problem }
    }

    fn send(&self, to: NodeId, give_up: &dyn Fn() -> bool) -> Result<(), String> {
        self.station.depot.lock().take();
        let rpc = self.station.node.rpc();
        let unheard = |error| format!("the first host {error}");
        let store = |piece| match give_up() {
            true => Err("it was interrupted".to_owned()),
            false => rpc.ask_blocking(to, piece, self.timeout().max(GRACE)).map_err(unheard)?,
        };
        let sent = self
            .ranks
            .clone()
            .try_for_each(|rank| send_folder(&self.rank_folder(rank), rank, &store));
        let problem = sent.as_ref().err().map(|why| {
            format!(
                "its traces could not be carried ({why}), and lie in {} there",
                self.folder.display()
            )
        });
        let told = rpc.ask_blocking(to, Delivered(self.delivery(problem)), self.timeout());
        sent.and(told.map_err(unheard).flatten())?;
        let _ = fs::remove_dir_all(&self.folder);
        let _ = self.made.iter().try_for_each(fs::remove_dir);
        Ok(())
    }

    fn receive(
        &self,
        mut silent: BTreeMap<NodeId, String>,
        give_up: &dyn Fn() -> bool,
    ) -> io::Result<Carried> {
        let (station, me) = (&self.station, self.station.node.id());
        let everyone = station.peers();
        let is_rank = everyone.iter().any(|peer| peer.rank().is_some());
        // A launcher may wait as long as the job runs. A rank cannot know that it does.
        let (mut since, mut pinged) = (Instant::now(), Instant::now());
        let limit = if is_rank { GRACE } else { STOPPING_TIMEOUT };
        loop {
            let mut awaited = station.peers();
            if let Some(depot) = &*station.depot.lock() {
                awaited.retain(|peer| depot.deliveries.iter().all(|d| d.ranks != peer.ranks()));
                since = since.max(depot.last_arrival);
            }
            awaited.retain(|peer| peer.id != me && !silent.contains_key(&peer.id));
            if !is_rank && station.node.view().failure.is_none() {
                since = Instant::now();
            }
            if awaited.is_empty() || give_up() || since.elapsed() > limit {
                let why =
                    format!("its traces had not come after {}", show_duration(since.elapsed()));
                silent.extend(awaited.iter().map(|peer| (peer.id, why.clone())));
                break;
            }
            if pinged.elapsed() > Duration::from_secs(1) {
                silent.extend(self.find_silent(&awaited));
                pinged = Instant::now();
            }
            std::thread::sleep(5 * POLL);
        }
        let deliveries =
            station.depot.lock().take().map_or_else(Vec::new, |depot| depot.deliveries);
        let excuse =
            |rank| silent.get(&everyone.iter().find(|peer| peer.ranks().contains(&rank))?.id);
        let origins = self.origins(deliveries, |rank| excuse(rank).cloned());
        let ranks_folder = self.folder.join(RANKS_FOLDER);
        files::write(&ranks_folder.join(ORIGINS_FILE), &serde_json::to_vec(&origins)?)?;
        for origin in &origins.ranks {
            let _ = fs::rename(
                self.rank_folder(origin.rank).join(RECORDS_FOLDER),
                self.folder.join("nodes"),
            );
        }
        self.publish()
    }

    fn origins(
        &self,
        mut deliveries: Vec<Delivery>,
        excuse: impl Fn(usize) -> Option<String>,
    ) -> Origins {
        deliveries.insert(0, self.delivery(None));
        let failure = self.station.node.view().failure;
        let blame = |rank| match &failure {
            Some(failure @ Failure::Exited { rank: culprit, .. }) if *culprit == rank => {
                Some(failure)
            }
            Some(failure @ Failure::Lost { ranks, .. }) if ranks.contains(&rank) => Some(failure),
            _ => None,
        };
        let mut ranks = Vec::new();
        for node in self.station.layout().nodes().into_values() {
            for rank in node.ranks {
                let delivery = deliveries.iter().rfind(|delivery| delivery.ranks.contains(&rank));
                let lost = || excuse(rank).unwrap_or_else(|| "it was lost, with its traces".into());
                let problem = delivery.map_or_else(|| Some(lost()), |d| d.problem.clone());
                ranks.push(Origin {
                    rank,
                    host: node.host.clone(),
                    clock: delivery.map(|d| d.clock.identity.clone()).unwrap_or_default(),
                    problem: blame(rank).map(Failure::to_string).or(problem),
                });
            }
        }
        ranks.sort_by_key(|origin| origin.rank);
        let clocks = deliveries.into_iter().map(|delivery| delivery.clock).collect();
        Origins { noderun: Stamp::new(Kind::Origins), ranks, clocks }
    }

    /// Renames the folder to `profile`, and an earlier one of that name to `profile.<n>`.
    fn publish(&self) -> io::Result<Carried> {
        let folder = self.run_dir.join(PROFILE_FOLDER);
        let mut spare = (1..u32::MAX).map(|n| self.run_dir.join(format!("{PROFILE_FOLDER}.{n}")));
        let earlier = if folder.exists() { spare.find(|path| !path.exists()) } else { None };
        if let Some(earlier) = &earlier {
            fs::rename(&folder, earlier)?;
        }
        fs::rename(&self.folder, &folder)?;
        Ok(Carried::Here { folder, earlier })
    }
}

/// Hands `store` each regular file under `folder`, piece by piece. Links to folders are not followed.
fn send_folder(
    folder: &Path,
    rank: usize,
    store: &dyn Fn(Store) -> Result<(), String>,
) -> Result<(), String> {
    let (mut pending, mut entries) = (vec![PathBuf::new()], 0);
    while let Some(name) = pending.pop() {
        let path = folder.join(&name);
        let failed = |error: io::Error| format!("{}: {error}", path.display());
        if path.is_dir() && !path.is_symlink() {
            for entry in fs::read_dir(&path).map_err(failed)? {
                pending.push(name.join(entry.map_err(failed)?.file_name()));
                entries += 1;
                if entries > MAX_ENTRIES {
                    return Err(format!("rank {rank} left more than {MAX_ENTRIES} files"));
                }
            }
        } else if path.is_file() {
            let file = File::open(&path).map_err(failed)?;
            let name = PathBuf::from(&*name.to_string_lossy());
            for offset in (0..file.metadata().map_err(failed)?.len()).step_by(PIECE_BYTES as usize)
            {
                let mut bytes = Vec::with_capacity(PIECE_BYTES as usize);
                (&file).take(PIECE_BYTES).read_to_end(&mut bytes).map_err(failed)?;
                store(Store { rank, name: name.clone(), offset, bytes: bytes.into() })?;
            }
        } else {
            tracing::warn!("skipped {}: it is not a regular file", path.display());
        }
    }
    Ok(())
}

impl Station {
    /// Writes a piece of another holder's file. Blocks.
    pub(super) fn store(&self, piece: &Store) -> Result<(), String> {
        let path = {
            let mut depot = self.depot.lock();
            let depot = depot.as_mut().ok_or(CLOSED)?;
            depot.last_arrival = Instant::now();
            depot.place(piece)?
        };
        let write = || {
            fs::create_dir_all(path.parent().unwrap_or(&path))?;
            let mut options = File::options();
            options.write(true).create(true).truncate(piece.offset == 0).mode(files::PRIVATE);
            options.open(&path)?.write_all_at(&piece.bytes, piece.offset)
        };
        write().map_err(|error| {
            // The sender keeps the whole file, and the space is needed for the report.
            let _ = fs::remove_file(&path);
            format!("cannot write {} on the first host: {error}", path.display())
        })
    }

    pub(super) fn accept(&self, delivery: Delivery) -> Result<(), String> {
        self.depot.lock().as_mut().ok_or(CLOSED)?.deliveries.push(delivery);
        Ok(())
    }
}

impl Depot {
    /// Where a piece belongs. Only this code makes files in another holder's rank folders, so they
    /// hold no links, and a name of plain parts stays inside.
    fn place(&self, Store { rank, name, offset, .. }: &Store) -> Result<PathBuf, String> {
        let is_plain = name.file_name().is_some()
            && name.components().all(|part| matches!(part, Component::Normal(_)));
        if !is_plain || *rank >= MAX_WORLD_SIZE || self.own_ranks.contains(rank) {
            return Err(format!("{name:?} of rank {rank} has no place in the profile"));
        }
        if *offset >= MAX_FILE_BYTES {
            return Err(format!("{name:?} is larger than the limit of 64 GiB"));
        }
        Ok(self.ranks_folder.join(rank.to_string()).join(name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_from_another_host_stays_in_its_rank_s_folder() {
        let (deliveries, last_arrival) = (Vec::new(), Instant::now());
        let depot =
            Depot { ranks_folder: "/run".into(), own_ranks: 0..2, deliveries, last_arrival };
        let place = |rank, name: &str| {
            depot.place(&Store { rank, name: name.into(), offset: 0, bytes: Default::default() })
        };
        assert_eq!(place(2, "a/b..json"), Ok("/run/2/a/b..json".into()));
        for name in ["", ".", "..", "../x", "a/../../x", "/etc/x", "a/.."] {
            assert!(place(2, name).is_err(), "{name}");
        }
        assert!(place(1, "x").is_err(), "a local program may have put links in its own folder");
    }
}
