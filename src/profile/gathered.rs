//! The records of all nodes: fused by stage, saved and loaded.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};

use noderun_actors::files;
use noderun_actors::profiling::format::{Kind, Stamp};
use noderun_actors::profiling::record::missing;
use noderun_actors::profiling::{Gathered, ProfilingHandle, clock};
use serde::{Deserialize, Serialize};

use super::{Missing, NodeRecord, RankRecord};
use crate::{Error, Result};

const MAX_RECORD_BYTES: u64 = 256 << 20;
const MAX_NODES: usize = 1 << 20;

/// What one gather brought to rank 0. In a profile, a *node* is a host with all its ranks.
///
/// ```
/// use std::time::Duration;
///
/// use noderun::profile::Profile;
///
/// # let folder = tempfile::tempdir().unwrap();
/// let node = noderun::Node::from_env()?;
/// let profiler = node.profiler();
/// profiler.start();
/// drop(profiler.phase("forward"));
/// profiler.gather(Duration::from_secs(60)).save(&folder)?;
///
/// let profile = Profile::load(&folder)?;
/// assert_eq!(profile.fused()[0].record.phases[0].name, "forward");
/// # Ok::<(), noderun::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Profile {
    /// One record for each node that answered, in numeric order.
    pub nodes: Vec<NodeRecord>,
    /// The ranks that did not answer. The profile is complete if there are none.
    pub missing: Vec<Missing>,
    /// Records that loading left out, because they come from another job or an earlier gather.
    pub stale: Vec<PathBuf>,
    pub(super) gather: Gather,
}

/// Tells one gather's records from those of every other.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Gather {
    pub(super) at_unix_ns: i64,
    pub(super) job: String,
    pub(super) nodes: usize,
}

/// One pipeline stage, as its first rank saw it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Stage<'a> {
    /// The stage's id.
    pub stage: u64,
    /// The first node that holds it.
    pub node: usize,
    /// That node's host name.
    pub host: &'a str,
    /// The record of that node's first rank in the stage.
    pub record: &'a RankRecord,
}

#[derive(Serialize, Deserialize)]
struct NodeFile<R> {
    noderun: Stamp,
    gather: Gather,
    missing: Vec<Missing>,
    record: R,
}

impl Profile {
    pub(super) fn new(
        profiling: &ProfilingHandle,
        Gathered { node_count, nodes, missing }: Gathered,
    ) -> Self {
        let job = format!("{:016x}", profiling.node().roster().map_or(0, |roster| roster.job));
        let gather = Gather { at_unix_ns: clock::wall_ns(), job, nodes: node_count };
        Self { nodes, missing, stale: Vec::new(), gather }
    }

    /// One entry per stage, in numeric order. The first record of each stage wins; the later
    /// ones are left out, not averaged.
    pub fn fused(&self) -> Vec<Stage<'_>> {
        let mut stages = BTreeMap::new();
        for NodeRecord { node, host, ranks, .. } in &self.nodes {
            for record in ranks {
                let stage = Stage { stage: record.stage, node: *node, host, record };
                stages.entry(record.stage).or_insert(stage);
            }
        }
        stages.into_values().collect()
    }

    /// Writes `node_<i>.json` for each node, and `fused.json`, atomically and with mode 0600.
    ///
    /// # Errors
    ///
    /// [`Error::Io`], with the file that could not be written.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref();
        std::fs::create_dir_all(folder).map_err(|cause| Error::io(folder, cause))?;
        for (index, record) in self.nodes.iter().enumerate() {
            // The first file speaks for the nodes that have none.
            let has_file = |node| self.nodes.iter().any(|record| record.node == node);
            let belongs = |m: &&Missing| m.node == record.node || index == 0 && !has_file(m.node);
            let file = NodeFile {
                noderun: Stamp::new(Kind::Node),
                gather: self.gather.clone(),
                missing: self.missing.iter().filter(belongs).cloned().collect(),
                record,
            };
            write(&folder.join(format!("node_{}.json", record.node)), &file)?;
        }
        self.save_fused(folder.join("fused.json"))
    }

    /// Writes the [`Profile::fused`] stages alone, atomically and with mode 0600.
    pub fn save_fused(&self, path: impl AsRef<Path>) -> Result<()> {
        let fused = serde_json::json!({
            "noderun": Stamp::new(Kind::Fused),
            "gather": self.gather,
            "missing": self.missing,
            "stages": self.fused(),
        });
        write(path.as_ref(), &fused)
    }

    /// Reads the `node_<i>.json` files in `folder`, as [`Profile::load_files`] does.
    ///
    /// # Errors
    ///
    /// As for [`Profile::load_files`].
    pub fn load(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let entries = std::fs::read_dir(folder).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let is_record = |path: &PathBuf| {
            let name = path.file_name().and_then(|name| name.to_str());
            let number = name.and_then(|name| name.strip_prefix("node_")?.strip_suffix(".json"));
            number.is_some_and(|number| number.parse::<usize>().is_ok())
        };
        let entries = entries.map_err(|cause| Error::io(folder, cause))?;
        let paths: Vec<_> = entries.iter().map(|entry| entry.path()).filter(is_record).collect();
        if paths.is_empty() {
            return Err(Error::invalid(format!(
                "{} holds no node_<i>.json; give the profile folder of a run with --profile",
                folder.display()
            )));
        }
        Self::load_files(paths)
    }

    /// Reads node records of at most 256 MiB each, and keeps those of the latest gather. The
    /// others are listed in `stale`, and nodes without a record in `missing`.
    ///
    /// # Errors
    ///
    /// [`Error::Io`] if a file cannot be read. [`Error::Invalid`] if there is none, or one is
    /// damaged or in a later format.
    pub fn load_files(paths: impl IntoIterator<Item: AsRef<Path>>) -> Result<Self> {
        let load = |path: &Path| Ok((path.to_owned(), read(path)?));
        let files =
            paths.into_iter().map(|path| load(path.as_ref())).collect::<Result<Vec<_>>>()?;
        let gather = files.iter().map(|(_, file)| &file.gather).max().cloned();
        let gather = gather.ok_or_else(|| Error::invalid("no node record was given"))?;

        let (mut nodes, mut absent, mut stale) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
        for (path, file) in files {
            if file.gather != gather {
                stale.push(path);
            } else if nodes.insert(file.record.node, file.record).is_none() {
                for entry in file.missing {
                    absent.entry(entry.node).or_insert_with(Vec::new).push(entry);
                }
            }
        }
        for node in (0..gather.nodes).filter(|node| !nodes.contains_key(node)) {
            let unexplained = || vec![missing(node, "", Vec::new(), "its record was not found")];
            absent.entry(node).or_insert_with(unexplained);
        }
        stale.sort();
        let missing = absent.into_values().flatten().collect();
        Ok(Self { nodes: nodes.into_values().collect(), missing, stale, gather })
    }
}

fn write(path: &Path, value: &impl Serialize) -> Result<()> {
    files::write_with(path, files::PRIVATE, |file| Ok(serde_json::to_writer_pretty(file, value)?))
        .map_err(|cause| Error::io(path, cause))
}

fn read(path: &Path) -> Result<NodeFile<NodeRecord>> {
    #[derive(Deserialize)]
    struct Stamped {
        noderun: Stamp,
    }
    let refuse = |why: &dyn std::fmt::Display| {
        Error::invalid(format!("{} is not a usable node record: {why}", path.display()))
    };
    let open = || File::open(path).map(BufReader::new).map_err(|cause| Error::io(path, cause));
    if path.metadata().map_err(|cause| Error::io(path, cause))?.len() > MAX_RECORD_BYTES {
        return Err(refuse(&"it is larger than the limit of 256 MiB"));
    }
    // The version comes first, since a later one need not have this one's fields.
    let stamped: Stamped = serde_json::from_reader(open()?).map_err(|why| refuse(&why))?;
    stamped.noderun.check().map_err(|why| refuse(&why))?;
    let file: NodeFile<_> = serde_json::from_reader(open()?).map_err(|why| refuse(&why))?;
    if file.gather.nodes > MAX_NODES {
        return Err(refuse(&format_args!("it speaks of more than {MAX_NODES} nodes")));
    }
    Ok(file)
}

#[cfg(test)]
mod tests {
    use noderun_actors::profiling::node_record;

    use super::*;

    fn profile(count: usize, at_unix_ns: i64) -> Profile {
        let node =
            |node| node_record(node, format!("h{node}"), vec![], vec![RankRecord::default()]);
        let gather = Gather { at_unix_ns, job: "j".into(), nodes: count };
        Profile { nodes: (0..count).map(node).collect(), missing: vec![], stale: vec![], gather }
    }

    #[test]
    fn stale_records_are_left_out_and_absent_nodes_named() {
        let folder = tempfile::tempdir().unwrap();
        profile(12, 1).save(&folder).unwrap();
        assert_eq!(Profile::load(&folder).unwrap(), profile(12, 1));
        let mut later = profile(11, 2);
        later.nodes.remove(1);
        later.missing.push(missing(1, "h1", vec![2, 3], "silent"));
        later.save(&folder).unwrap();
        std::fs::remove_file(folder.path().join("node_3.json")).unwrap();

        let loaded = Profile::load(&folder).unwrap();
        assert_eq!(
            loaded.nodes.iter().map(|record| record.node).collect::<Vec<_>>()[..3],
            [0, 2, 4]
        );
        assert_eq!(loaded.stale, ["node_1.json", "node_11.json"].map(|n| folder.path().join(n)));
        let missing: Vec<_> = loaded.missing.iter().map(|m| (m.node, &*m.reason)).collect();
        assert_eq!(missing, [(1, "silent"), (3, "its record was not found")]);
    }

    #[test]
    fn what_is_not_a_record_is_refused_by_name() {
        let folder = tempfile::tempdir().unwrap();
        let error = || Profile::load(&folder).unwrap_err().to_string();
        assert!(error().contains("holds no node_<i>.json"));
        let path = folder.path().join("node_0.json");
        std::fs::write(&path, r#"{"noderun": {"version": 2, "kind": "node"}}"#).unwrap();
        assert!(error().contains("node_0.json") && error().contains("newer noderun"));
        std::fs::write(&path, b"\x80\x04pickle").unwrap();
        assert!(error().contains("not a usable node record"));
        File::create(&path).unwrap().set_len(MAX_RECORD_BYTES + 1).unwrap();
        assert!(error().contains("256 MiB"));
    }
}
