//! Traces of an imagined data-parallel GPU job, in Kineto's form.

use std::path::Path;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use serde_json::{Value, json};

const PHASES: [(&str, f64); 3] = [("forward", 3000.0), ("backward", 6000.0), ("optimizer", 1000.0)];

pub struct Job {
    pub ranks: usize,
    pub steps: usize,
    /// A rank, and the phase in which it loses a fifth of a step.
    pub slow: Option<(usize, &'static str)>,
    /// Each phase's length varies by up to this fraction.
    pub noise: f64,
    /// How far each rank's clock is ahead of the one before.
    pub skew_us: f64,
    pub marks_steps: bool,
    pub seed: u64,
}

impl Default for Job {
    fn default() -> Self {
        Self {
            ranks: 4,
            steps: 20,
            slow: None,
            noise: 0.05,
            skew_us: 0.0,
            marks_steps: true,
            seed: 1,
        }
    }
}

impl Job {
    /// Writes `<rank>.json` for each rank.
    pub fn write(&self, folder: impl AsRef<Path>) {
        for (rank, events) in self.events().into_iter().enumerate() {
            let trace = json!({
                "distributedInfo": { "rank": rank, "world_size": self.ranks },
                "traceEvents": events,
                "baseTimeNanoseconds": 1_700_000_000_000_000_000u64,
            });
            std::fs::write(folder.as_ref().join(format!("{rank}.json")), trace.to_string())
                .unwrap();
        }
    }

    fn events(&self) -> Vec<Vec<Value>> {
        let mut random = ChaCha8Rng::seed_from_u64(self.seed);
        let (mut events, mut step_start) = (vec![Vec::new(); self.ranks], 0.0);
        let mut add = |rank: usize, category: &str, name: &str, start: f64, end: f64| {
            let (ts, pid) = (start + rank as f64 * self.skew_us, usize::from(category != "kernel"));
            events[rank].push(json!({
                "ph": "X", "cat": category, "name": name, "pid": pid, "tid": 7, "ts": ts, "dur": end - start,
            }));
        };
        for step in 0..self.steps {
            let mut ready = vec![step_start; self.ranks];
            for (rank, now) in ready.iter_mut().enumerate() {
                for (phase, length) in PHASES {
                    let jitter = f64::from(random.next_u32()) / f64::from(u32::MAX) * 2.0 - 1.0;
                    let delay = if self.slow == Some((rank, phase)) { 2000.0 } else { 0.0 };
                    let end = (*now + length * (1.0 + self.noise * jitter) + delay).round();
                    add(rank, "user_annotation", phase, *now, end);
                    add(rank, "kernel", "gemm", *now, end);
                    *now = end;
                }
            }
            let step_end = ready.iter().copied().fold(0.0, f64::max) + 1500.0;
            for (rank, ready) in ready.into_iter().enumerate() {
                add(rank, "kernel", "ncclKernel_AllReduce(void*)", ready, step_end);
                if self.marks_steps {
                    add(
                        rank,
                        "user_annotation",
                        &format!("ProfilerStep#{step}"),
                        step_start,
                        step_end,
                    );
                }
            }
            step_start = step_end;
        }
        events
    }
}
