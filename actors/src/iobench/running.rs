//! A sweep on a thread of its own, watched from outside so that a dead drive cannot hang anyone.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::lane::Control;
use super::sweep::Sweep;
use super::{Finding, Plan, Report, SweepError, inspect};
use crate::topology::{Bind, cpus_near_drive, host_cpus, pin_thread};
use crate::units::show_duration;

/// Keeps a reply far below the size limit of a message.
const MAX_FINDINGS_PER_REPLY: usize = 1024;

/// What a sweep has found since its watcher last asked.
#[derive(Debug, Serialize, Deserialize)]
pub struct News {
    /// In the order they were made.
    pub findings: Vec<Finding>,
    /// How the sweep ended. It comes with the last of the findings, or after it.
    pub end: Option<Result<(), SweepError>>,
}

/// Dropping it stops the sweep, without waiting for it.
pub struct Running {
    progress: Arc<Progress>,
    stall_timeout: Duration,
    /// The pulse as last seen, and since when it has been so.
    pulse: (u64, Instant),
}

/// What the sweep's threads write, and the actor reads.
#[derive(Default)]
struct Progress {
    control: Control,
    findings: Mutex<Vec<Finding>>,
    end: Mutex<Option<Result<(), SweepError>>>,
}

impl Running {
    /// Checks `plan` and runs it. `checked` gets the refusal, or a report that has no runs yet.
    pub fn start(
        plan: Plan,
        checked: impl FnOnce(Result<Report, SweepError>) + Send + 'static,
    ) -> Result<Self, SweepError> {
        let progress = Arc::<Progress>::default();
        let running = Self {
            progress: Arc::clone(&progress),
            stall_timeout: plan.stall_timeout,
            pulse: (0, Instant::now()),
        };
        let work = move || {
            let end = catch_unwind(AssertUnwindSafe(|| progress.sweep(&plan, checked)));
            progress.conclude(
                end.unwrap_or_else(|_| Err(SweepError::Failed("the sweep panicked".to_owned()))),
            );
        };
        match std::thread::Builder::new().name("iobench".into()).spawn(work) {
            Ok(_detached) => Ok(running),
            Err(cause) => Err(SweepError::Failed(format!("cannot start a thread: {cause}"))),
        }
    }

    /// Whether it is still at work.
    pub fn is_busy(&self) -> bool {
        self.progress.end.lock().is_none()
    }

    /// The findings after the first `known`. Asking also notices a drive that has fallen silent.
    pub fn news(&mut self, known: usize, now: Instant) -> News {
        let pulse = self.progress.control.pulse.load(Relaxed);
        if pulse != self.pulse.0 {
            self.pulse = (pulse, now);
        } else if now.saturating_duration_since(self.pulse.1) > self.stall_timeout {
            self.progress.conclude(Err(SweepError::Failed(format!(
                "the drive has completed no request for {}; see the kernel's log on that host",
                show_duration(self.stall_timeout)
            ))));
        }
        // Read first: once there is an end, no finding that belongs before it can be missed.
        let end = self.progress.end.lock().clone();
        let all = self.progress.findings.lock();
        let new = all.get(known..).unwrap_or_default();
        let findings = new.iter().take(MAX_FINDINGS_PER_REPLY).cloned().collect();
        News { findings, end: end.filter(|_| new.len() <= MAX_FINDINGS_PER_REPLY) }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.progress.control.stop.store(true, Relaxed);
    }
}

impl Progress {
    fn sweep(
        &self,
        plan: &Plan,
        checked: impl FnOnce(Result<Report, SweepError>),
    ) -> Result<(), SweepError> {
        let inspected = inspect(plan).map(|mut storage| {
            storage.cpus = move_near(plan);
            storage
        });
        checked(inspected.clone().map(|storage| Report { storage, runs: Vec::new() }));
        Sweep { plan, storage: &inspected?, control: &self.control }
            .run(|finding| self.findings.lock().push(finding))
    }

    /// The first end stands.
    fn conclude(&self, end: Result<(), SweepError>) {
        self.end.lock().get_or_insert(end);
        self.control.stop.store(true, Relaxed);
    }
}

/// Moves this thread, and so the I/O threads that it starts, to the CPUs nearest the drives, and
/// returns those if there are any.
fn move_near(plan: &Plan) -> Vec<usize> {
    if let Some(near) = cpus_near_drive(&plan.dir)
        && plan.more_dirs.iter().all(|dir| cpus_near_drive(dir).as_ref() == Some(&near))
        && pin_thread(&near).is_ok()
    {
        return near.iter().collect();
    }
    // The sweep stands for the whole host, so it leaves a rank's automatic share of the CPUs.
    if std::env::var("NODERUN_BIND").ok().is_none_or(|bind| bind.parse() == Ok(Bind::Auto)) {
        let _ = pin_thread(&host_cpus());
    }
    Vec::new()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One with no thread behind it, which looks just like one whose drive hangs.
    fn silent(since: Instant) -> Running {
        Running {
            progress: Arc::default(),
            stall_timeout: Duration::from_secs(60),
            pulse: (0, since),
        }
    }

    #[test]
    fn only_a_whole_timeout_of_silence_fails_the_sweep() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut running = silent(start);
        assert!(running.news(0, at(59)).end.is_none());
        running.progress.control.pulse.fetch_add(1, Relaxed);
        assert!(running.news(0, at(500)).end.is_none());
        assert!(running.news(0, at(559)).end.is_none());
        let error = running.news(0, at(561)).end.unwrap().unwrap_err();
        assert!(error.to_string().contains("no request for 60 s"), "{error}");
        assert!(!running.is_busy() && running.progress.control.stop.load(Relaxed));
    }

    #[test]
    fn the_end_waits_for_the_last_finding() {
        let now = Instant::now();
        let mut running = silent(now);
        *running.progress.findings.lock() = vec![Finding::Repeat { run: 0, gib_per_s: 1.0 }; 1500];
        running.progress.conclude(Ok(()));
        let shape = |news: News| (news.findings.len(), news.end.is_some());
        assert_eq!(shape(running.news(0, now)), (1024, false));
        assert_eq!(shape(running.news(1024, now)), (476, true));
        assert_eq!(shape(running.news(usize::MAX, now)), (0, true));
    }
}
