//! Results as the tables and the report need them, from a live sweep or from old logs.

use noderun::iobench::{Direction, Place, Ranking, Run, Setting, Storage};
use noderun_actors::iobench::{Dialect, Speed, rank};
use serde::Serialize;

/// A host is slow below this share of the others' median speed, unless its noise explains that.
const SLOW_SHARE: f64 = 0.8;

/// One run. DeepSpeed's logs give only the first four fields.
#[derive(Debug)]
pub struct Entry {
    pub direction: Direction,
    pub setting: Setting,
    pub dialect: Dialect,
    pub gib_per_s: f64,
    pub repeats: Vec<f64>,
    pub median_us: Option<f64>,
    pub p99_us: Option<f64>,
    /// The host that an old log names.
    pub host: Option<String>,
    pub engine: Option<String>,
    pub fallback: Option<String>,
    pub direct: Option<bool>,
    pub cached: Option<String>,
}

impl Entry {
    pub fn new(run: &Run, storage: &Storage, dialect: Dialect) -> Self {
        Self {
            direction: run.direction,
            setting: run.setting.clone(),
            dialect,
            gib_per_s: run.gib_per_s(),
            repeats: run.repeats.clone(),
            median_us: Some(run.median_latency.as_nanos() as f64 / 1e3),
            p99_us: Some(run.p99_latency.as_nanos() as f64 / 1e3),
            host: None,
            engine: Some(storage.engine.to_string()),
            fallback: storage.fallback.clone(),
            direct: Some(storage.cached.is_none()),
            cached: storage.cached.clone(),
        }
    }

    fn speed(&self) -> Speed<'_> {
        let Self { direction, ref setting, gib_per_s, ref repeats, .. } = *self;
        Speed { direction, setting, gib_per_s, repeats }
    }

    /// Its row of JSON Lines, and of the CSV file.
    pub fn row(&self, host: &str) -> impl Serialize + use<> {
        #[derive(Serialize)]
        struct Row {
            host: String,
            op: Direction,
            log: String,
            gib_per_s: f64,
            engine: Option<String>,
            direct: Option<bool>,
            block_size: u64,
            queue_depth: u32,
            overlap_events: bool,
            io_parallel: u32,
            single_submit: bool,
            threads: u32,
            median_us: Option<f64>,
            p99_us: Option<f64>,
        }
        let setting = &self.setting;
        Row {
            host: host.to_owned(),
            op: self.direction,
            log: self.dialect.log_name(self.direction, setting),
            gib_per_s: self.gib_per_s,
            engine: self.engine.clone(),
            direct: self.direct,
            block_size: setting.block_size.bytes(),
            queue_depth: setting.queue_depth,
            overlap_events: setting.overlap_events,
            io_parallel: setting.io_parallel,
            single_submit: setting.single_submit,
            threads: setting.threads,
            median_us: self.median_us,
            p99_us: self.p99_us,
        }
    }
}

/// One host's sweep. It has at least one entry.
pub struct HostResults {
    pub name: String,
    pub entries: Vec<Entry>,
    pub ranking: Ranking,
    /// How it falls behind the other hosts, if it does.
    pub slow: Option<String>,
}

impl HostResults {
    pub fn new(name: String, entries: Vec<Entry>) -> Self {
        let ranking = rank(entries.iter().map(Entry::speed));
        Self { name, entries, ranking, slow: None }
    }

    pub fn best(&self) -> Option<&Place> {
        self.ranking.places.first()
    }

    /// The setting that `ds_nvme_tune` would choose from these logs, if repeats have beaten it.
    pub fn overturned(&self) -> Option<Setting> {
        let entries = self.entries.iter().filter(|entry| entry.dialect == Dialect::NvmeTune);
        let first_runs = rank(entries.map(|entry| Speed { repeats: &[], ..entry.speed() }));
        let winner = first_runs.places.into_iter().next()?.setting;
        (winner.key() != self.best()?.setting.key()).then_some(winner)
    }

    pub fn best_speed(&self, direction: Direction) -> Option<f64> {
        speed(self.best()?, direction)
    }

    pub fn directions(&self) -> Vec<Direction> {
        let measured =
            |direction: &Direction| self.entries.iter().any(|entry| entry.direction == *direction);
        [Direction::Read, Direction::Write].into_iter().filter(measured).collect()
    }

    pub fn engine(&self) -> Option<&str> {
        self.entries.iter().find_map(|entry| entry.engine.as_deref())
    }

    pub fn fallback(&self) -> Option<&str> {
        self.entries.iter().find_map(|entry| entry.fallback.as_deref())
    }

    /// Why any of its figures are those of a cache.
    pub fn cached(&self) -> Option<&str> {
        self.entries.iter().find_map(|entry| entry.cached.as_deref())
    }

    /// The best setting as the `aio` object of a DeepSpeed configuration. DeepSpeed has renamed
    /// `thread_count`, and each version ignores the name that it does not know.
    pub fn aio(&self) -> Option<serde_json::Value> {
        let setting = &self.best()?.setting;
        Some(serde_json::json!({
            "single_submit": setting.single_submit,
            "overlap_events": setting.overlap_events,
            "thread_count": setting.io_parallel,
            "intra_op_parallelism": setting.io_parallel,
            "queue_depth": setting.queue_depth,
            "block_size": setting.block_size.bytes(),
        }))
    }

    /// Its last row of JSON Lines.
    pub fn verdict(&self) -> serde_json::Value {
        let tied = self.ranking.places.iter().filter(|place| place.tied);
        serde_json::json!({
            "host": self.name,
            "aio": self.aio(),
            "best": self.best().map(|best| best.setting.to_string()),
            "read_gib_per_s": self.best_speed(Direction::Read),
            "write_gib_per_s": self.best_speed(Direction::Write),
            "noise": self.ranking.noise,
            "ties": tied.map(|place| place.setting.to_string()).collect::<Vec<_>>(),
            "cached": self.cached(),
            "fallback": self.fallback(),
            "slow": self.slow.is_some(),
        })
    }
}

pub fn speed(place: &Place, direction: Direction) -> Option<f64> {
    match direction {
        Direction::Read => place.read_gib_per_s,
        Direction::Write => place.write_gib_per_s,
    }
}

/// Compares each host's best speeds with the others'. A cache is never held against a drive.
pub fn flag_slow_hosts(hosts: &mut [HostResults]) {
    let cached: Vec<_> = hosts.iter().map(|host| host.cached().is_some()).collect();
    for index in 0..hosts.len() {
        let lag = |direction| {
            let peers =
                (0..hosts.len()).filter(|&other| other != index && cached[other] == cached[index]);
            let mut speeds: Vec<_> =
                peers.filter_map(|other| hosts[other].best_speed(direction)).collect();
            speeds.sort_by(f64::total_cmp);
            // The lower middle, so that one very fast host does not make the rest look slow.
            let median = speeds.get(speeds.len().checked_sub(1)? / 2)?;
            let share = hosts[index].best_speed(direction)? / median;
            let with_luck = share * (1.0 + hosts[index].ranking.noise.unwrap_or(0.0));
            (share < SLOW_SHARE && with_luck < 1.0)
                .then(|| format!("{direction}s at {:.0} %", share * 100.0))
        };
        let lags: Vec<_> =
            [Direction::Read, Direction::Write].into_iter().filter_map(lag).collect();
        hosts[index].slow = (!lags.is_empty())
            .then(|| format!("{} of the other hosts' median", lags.join(" and ")));
    }
}
