//! The verdict on generated jobs whose culprit is known.
//!
//! Each rank has a host of its own, and sums over a ring. No job is calm: every phase jitters, each
//! rank has a small bias, the first step warms up, rank 0 logs, and any rank may hiccup.

use std::fmt::Write;
use std::path::Path;

use noderun::profile::Analysis;
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Culprit {
    None,
    /// Takes `factor` times as long.
    Steady {
        rank: usize,
        factor: f64,
    },
    /// Stops for as long as `steps` steps take, once in `every`.
    Stalls {
        rank: usize,
        every: usize,
        steps: f64,
    },
    /// The link that leads to `rank` makes each step `steps` steps longer.
    Link {
        rank: usize,
        steps: f64,
    },
}

#[derive(Debug)]
struct Job {
    ranks: usize,
    steps: usize,
    step_us: f64,
    calls_per_step: usize,
    /// The deviation of the logarithm of a phase's length.
    jitter: f64,
    marks_steps: bool,
    culprit: Culprit,
}

struct Random(ChaCha8Rng);

impl Random {
    fn between(&mut self, least: f64, most: f64) -> f64 {
        least + (most - least) * f64::from(self.0.next_u32()) / 2f64.powi(32)
    }

    fn below(&mut self, bound: usize) -> usize {
        self.0.next_u32() as usize % bound
    }

    fn log_normal(&mut self, deviation: f64) -> f64 {
        let radius = (-2.0 * self.between(1.0, 0.0).ln()).sqrt();
        (deviation * radius * self.between(0.0, std::f64::consts::TAU).cos()).exp()
    }
}

impl Job {
    fn draw(kind: usize, random: &mut Random) -> Self {
        let ranks = [2, 2, 3, 4, 4, 8, 16][random.below(7)];
        let rank = random.below(ranks);
        let culprit = match kind {
            0 => Culprit::None,
            1 => Culprit::Steady { rank, factor: 1.0 + 0.2 * random.between(0.0, 3.0).exp() },
            2 => {
                let (every, steps) = (2 + random.below(4), 1.5 * random.between(0.0, 3.0).exp());
                Culprit::Stalls { rank, every, steps }
            }
            _ => Culprit::Link { rank, steps: random.between(0.0, 2.5).exp() },
        };
        Self {
            ranks,
            steps: 15 + random.below(16),
            step_us: 20e3 * random.between(0.0, 3.0).exp(),
            calls_per_step: 1 + random.below(3),
            jitter: random.between(0.01, 0.15),
            marks_steps: random.below(4) > 0,
            culprit,
        }
    }

    /// Writes the job as `--profile` would.
    fn write(&self, folder: &Path, random: &mut Random) {
        let folder = folder.join("ranks");
        let (mut origins, mut clocks) = (Vec::new(), Vec::new());
        for (rank, events) in self.events(random).into_iter().enumerate() {
            let host = format!("host{rank}");
            let stamp = json!({ "version": 1, "kind": "rank", "host": host, "clock": host });
            std::fs::create_dir_all(folder.join(rank.to_string())).unwrap();
            let trace = format!(r#"{{"noderun":{stamp},"traceEvents":[{events}{{}}]}}"#);
            std::fs::write(folder.join(format!("{rank}/noderun.json")), trace).unwrap();

            let reading = |ns| json!({ "monotonic_ns": ns, "epoch_ns": 1u64 << 60 });
            let (local, reference) = (reading(random.below(100_000)), reading(0));
            let sample = json!({ "local": local, "reference": reference, "error_ns": 100_000 });
            clocks.push(json!({ "identity": host, "reference": "host0", "samples": [sample] }));
            origins.push(json!({ "rank": rank, "host": host, "clock": host }));
        }
        let stamp = json!({ "version": 1, "kind": "origins" });
        let origins = json!({ "noderun": stamp, "ranks": origins, "clocks": clocks });
        std::fs::write(folder.join("origins.json"), origins.to_string()).unwrap();
    }

    fn events(&self, random: &mut Random) -> Vec<String> {
        let mut events = vec![String::new(); self.ranks];
        let mut add =
            |rank: usize, category: &str, name: &str, (start, end): (f64, f64), args: Value| {
                let times = format!(r#""ts":{start:.3},"dur":{:.3}"#, end - start);
                write!(
                    events[rank],
                    r#"{{"ph":"X","cat":"{category}","name":"{name}",{times},"args":{args}}},"#
                )
                .unwrap();
            };
        let biases: Vec<_> = (0..self.ranks).map(|_| random.between(0.98, 1.02)).collect();
        let mut now = vec![1000.0; self.ranks];
        for step in 1..=self.steps {
            let starts = now.clone();
            for call in 0..self.calls_per_step {
                for (rank, now) in now.iter_mut().enumerate() {
                    let end = *now + biases[rank] * self.work_us(rank, step, call, random);
                    add(rank, "phase", &format!("part{call}"), (*now, end), json!({}));
                    *now = end;
                }
                let entries = now.clone();
                self.all_reduce(&mut now, random);
                for (rank, span) in entries.into_iter().zip(now.iter().copied()).enumerate() {
                    // A rank that awaits a slow link measures it as waiting too.
                    let (call, wait_us) = (step * 3 + call, (0.98 * (span.1 - span.0)).floor());
                    let args = json!({
                        "label": "data", "group": "1", "call": call, "bytes": 1, "wait_us": wait_us,
                    });
                    add(rank, "call", "all_reduce", span, args);
                }
            }
            for rank in (0..self.ranks).filter(|_| self.marks_steps) {
                add(
                    rank,
                    "step",
                    &format!("ProfilerStep#{step}"),
                    (starts[rank], now[rank]),
                    json!({}),
                );
            }
        }
        events
    }

    /// The work before one call. That before a step's first call is most of the step.
    fn work_us(&self, rank: usize, step: usize, call: usize, random: &mut Random) -> f64 {
        let mut steps = if call == 0 { 1.0 } else { 0.01 } * random.log_normal(self.jitter);
        match self.culprit {
            Culprit::Steady { rank: slow, factor } if slow == rank => steps *= factor,
            Culprit::Stalls { rank: slow, every, steps: stall }
                if slow == rank && call == 0 && step.is_multiple_of(every) =>
            {
                steps += stall * random.log_normal(0.3);
            }
            _ => {}
        }
        if call == 0 && (step == 1 || random.below(100) == 0) {
            steps += random.between(0.0, 2.0);
        }
        if rank == 0 && call == self.calls_per_step - 1 {
            steps += 0.02;
        }
        steps * self.step_us
    }

    /// Moves each rank's clock past a ring's hops. A sender does not wait for its own link.
    fn all_reduce(&self, now: &mut [f64], random: &mut Random) {
        let hops = 2 * (self.ranks - 1);
        let mut link_free = vec![0.0f64; self.ranks];
        for _ in 0..hops {
            let sent = now.to_vec();
            for (to, free) in link_free.iter_mut().enumerate() {
                let steps = match self.culprit {
                    Culprit::Link { rank, steps } if rank == to => steps,
                    _ => 0.05,
                };
                let hop_us = steps * self.step_us / (hops * self.calls_per_step) as f64;
                *free = free.max(sent[(to + self.ranks - 1) % self.ranks])
                    + hop_us * random.log_normal(0.1);
                now[to] = now[to].max(*free);
            }
        }
    }
}

/// With `--nocapture` it prints the figures, and `JOBS` sets their number.
#[test]
fn no_innocent_rank_is_named_and_nine_culprits_in_ten_are_found() {
    let jobs = std::env::var("JOBS").map_or(200, |jobs| jobs.parse().unwrap());
    let (mut found, mut wrong) = ([0; 4], Vec::new());
    // The last three once named an innocent rank.
    for seed in (0..jobs).chain([400, 924, 1060].into_iter().filter(|&seed| seed >= jobs)) {
        let random = &mut Random(ChaCha8Rng::seed_from_u64(seed as u64));
        let (job, folder) = (Job::draw(seed % 4, random), tempfile::tempdir().unwrap());
        job.write(folder.path(), random);
        let analysis = Analysis::read([&folder]).unwrap();
        assert_eq!(analysis.warnings, [""; 0]);

        let straggler = analysis.straggler.iter();
        let named: Vec<_> =
            straggler.flat_map(|s| [vec![s.rank], s.also_slow.clone()].concat()).collect();
        let reached_last = analysis.network.map(|network| network.reached_last).unwrap_or_default();
        let (slow, behind_link) = match job.culprit {
            Culprit::None => (vec![], vec![]),
            Culprit::Steady { rank, .. } | Culprit::Stalls { rank, .. } => (vec![rank], vec![]),
            Culprit::Link { rank, .. } => (vec![], vec![rank]),
        };
        if (&named, &reached_last) == (&slow, &behind_link) {
            found[seed % 4] += usize::from(seed < jobs);
        } else if named.iter().any(|rank| !slow.contains(rank))
            || reached_last.iter().any(|rank| !behind_link.contains(rank))
        {
            wrong.push(format!(
                "job {seed} names {:?} and {reached_last:?}: {job:?}",
                analysis.straggler
            ));
        } else {
            println!("job {seed} names nobody: {job:?}");
        }
    }
    println!("right, of {} each with none, steady, stalls and a link: {found:?}", jobs / 4);
    assert!(wrong.is_empty(), "{wrong:#?}");
    assert!(found.iter().all(|&count| 10 * count >= 9 * (jobs / 4)), "{found:?}");
}

#[test]
fn a_slow_link_is_communication_on_every_rank() {
    for ranks in [2, 4] {
        let (random, folder) =
            (&mut Random(ChaCha8Rng::seed_from_u64(1)), tempfile::tempdir().unwrap());
        let culprit = Culprit::Link { rank: 1, steps: 9.0 };
        Job { ranks, culprit, ..Job::draw(0, random) }.write(folder.path(), random);
        let rows =
            crate::support::noderun("profile --json").arg(folder.path()).run().succeeds().json();
        for row in &rows[..ranks] {
            let [moving, waiting] =
                ["communication_us", "waiting_us"].map(|key| row[key].as_f64().unwrap());
            assert!(moving > 10.0 * waiting, "{moving} µs against {waiting} µs");
        }
        assert_eq!(rows[ranks]["network"]["reached_last"], json!([1]));
    }
}
