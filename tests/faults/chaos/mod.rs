//! `fedavg` on 8 ranks over 4 hosts, while ranks and hosts are killed, frozen and cut off.
//!
//! `CHAOS_SECONDS` sets the length and `CHAOS_SEED` the choice of faults. The seed does not fix
//! their timing, so a failure keeps every launcher's output and says where.

mod cluster;
mod usage;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use nix::sys::signal::Signal::{SIGKILL, SIGSTOP};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use serde_json::Value;

use self::cluster::{Cluster, HEARTBEAT_TIMEOUT, Repair, Survey, WITNESS};
use self::usage::Usage;
use crate::support::{DEADLINE, noderun, signal};

/// More than the capped links allow, so the job outlasts the faults.
const ROUNDS_PER_SECOND: u64 = 3;
/// The mean pause between faults. Their effects last longer, so they overlap.
const PAUSE: Duration = Duration::from_millis(1700);
/// A rank is spared while fewer than this work.
const FEWEST_RANKS: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    KillRank,
    FreezeRank,
    KillHost,
    FreezeHost,
    CutHost,
}

struct Monkey {
    random: ChaCha8Rng,
    counts: BTreeMap<Fault, usize>,
    /// Faults that hit the coordinator or the lowest rank.
    aimed: usize,
}

impl Monkey {
    fn total(&self) -> usize {
        self.counts.values().sum()
    }

    fn below(&mut self, bound: usize) -> usize {
        self.random.next_u32() as usize % bound
    }

    /// From nothing to twice `mean`.
    fn around(&mut self, mean: Duration) -> Duration {
        mean * self.below(200) as u32 / 100
    }

    fn strike(&mut self, cluster: &mut Cluster, survey: &Survey) {
        use Fault::*;
        // One host at a time is never a majority.
        let may_hit_host = cluster.is_whole(survey);
        let faults: &[Fault] = if may_hit_host {
            &[KillRank, KillHost, FreezeHost, CutHost]
        } else {
            &[KillRank, FreezeRank]
        };
        let fault = faults[self.below(faults.len())];
        let mut ranks = survey.working_ranks.clone();
        if ranks.len() < FEWEST_RANKS {
            return;
        }
        let lowest = ranks[0];
        ranks.retain(|rank| rank.host != WITNESS);
        let aims = 3 * self.aimed <= self.total();
        let rank = ranks[if aims { 0 } else { self.below(ranks.len()) }];
        let host = if aims { survey.coordinator } else { rank.host };
        // Half of these end before anybody is dropped, and some just as it happens.
        let lasts = self.around(HEARTBEAT_TIMEOUT + Duration::from_millis(300));

        let is_on_rank = matches!(fault, KillRank | FreezeRank);
        let victim =
            if is_on_rank { format!("rank {}", rank.rank) } else { format!("host {host}") };
        cluster.note(format!("{fault:?} {victim}, {lasts:.1?}"));
        match fault {
            KillRank => signal(rank.pid, SIGKILL),
            FreezeRank => {
                signal(rank.pid, SIGSTOP);
                cluster.later(lasts, Repair::Thaw(rank.pid));
            }
            KillHost => cluster.kill(host, lasts / 2),
            FreezeHost => cluster.freeze(host, lasts),
            CutHost => cluster.cut(host, lasts),
        }
        *self.counts.entry(fault).or_default() += 1;
        self.aimed += usize::from(if is_on_rank {
            rank.rank == lowest.rank
        } else {
            host == survey.coordinator || host == lowest.host
        });
    }
}

fn variable(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}

#[test]
#[ignore = "needs root, for test hosts"]
fn fedavg_ends_as_if_undisturbed() {
    let (seconds, seed) = (variable("CHAOS_SECONDS", 20), variable("CHAOS_SEED", 1));
    let rounds = ROUNDS_PER_SECOND * seconds + 10;
    let job = format!("fedavg --clients 24 --fraction 0.34 --rounds {rounds} --seed {seed} --json");
    let length = Duration::from_secs(seconds);
    let timeout = 6 * length + 2 * DEADLINE;
    let undisturbed = noderun(&format!("--bind none {job}")).deadline(timeout).spawn();
    let mut cluster = Cluster::start(&job, timeout);
    let mut monkey =
        Monkey { random: ChaCha8Rng::seed_from_u64(seed), counts: BTreeMap::new(), aimed: 0 };
    let mut usage = Usage::default();

    cluster.await_full_strength();
    let started = cluster.now();
    // However slow the machine, some rounds must be done under fire.
    let first_round = cluster.latest_round();
    while cluster.now() - started < length || cluster.latest_round() < first_round + 3 {
        let pause = monkey.around(PAUSE);
        cluster.tend_for(pause);
        if let Some(survey) = cluster.survey() {
            usage.sample(cluster.processes(WITNESS));
            monkey.strike(&mut cluster, &survey);
        }
    }
    let (lasted, rounds_under_fire) =
        (cluster.now() - started, cluster.latest_round() - first_round);
    let epochs = cluster.await_full_strength().epoch;
    let (rows, disk) = cluster.finish();

    let (total, aimed) = (monkey.total(), monkey.aimed);
    println!(
        "seed {seed}: {total} faults in {lasted:.0?}, {aimed} of them aimed: {:?}",
        monkey.counts
    );
    println!("{epochs} epochs; {rounds_under_fire} of {rounds} rounds were done meanwhile");
    assert!(total > 0 && 4 * aimed >= total);
    usage.assert_flat();

    let undisturbed = undisturbed.wait().succeeds();
    let expected = undisturbed.json();
    let (results, by_round): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row["round"].is_null());
    let number = |row: &Value| row["round"].as_u64().unwrap();
    for row in &by_round {
        let right = &expected[number(row) as usize - 1];
        assert_eq!((&row["accuracy"], &row["loss"]), (&right["accuracy"], &right["loss"]), "{row}");
    }
    let printed: BTreeSet<u64> = by_round.iter().map(|row| number(row)).collect();
    println!("{} rounds were printed, in {} rows", printed.len(), by_round.len());
    let (result, right) = (results[0], expected.last().unwrap());
    assert_eq!(result["model_sha256"], right["model_sha256"]);
    println!("model_sha256 {}", result["model_sha256"].as_str().unwrap());
    let folder = |disk: &Path, row: &Value| disk.join(row["run_dir"].as_str().unwrap());
    assert_whole(&folder(&disk, result), &folder(undisturbed.dir(), right));
}

fn assert_whole(folder: &Path, undisturbed: &Path) {
    let names = |folder: &Path| -> BTreeSet<_> {
        std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name()).collect()
    };
    assert_eq!(names(folder), names(undisturbed));
    let both = |name| [folder, undisturbed].map(|folder| std::fs::read(folder.join(name)).unwrap());
    let [model, right] = both("model.safetensors");
    assert!(model == right, "the saved models differ");
    let [lines, right] =
        both("metrics.csv").map(|bytes| bytes.split(|&byte| byte == b'\n').count());
    assert_eq!(lines, right);
}
