//! What a program marks, and how it asks for the totals.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Duration;

use noderun_actors::profiling::{
    OpenPhase, OpenSpan, OpenStep, ProfilingHandle, Recorder, Settings, clip,
};
use noderun_actors::units::MAX_DURATION;

use super::{CLIENT_SPAN, Memory, Profile, ROUNDS_TARGET, layer};
use crate::{Error, Result};

/// Marks a rank's steps and phases. While nothing is recorded, a mark costs one atomic load.
#[derive(Clone)]
pub struct Profiler {
    pub(super) profiling: ProfilingHandle,
    pub(super) settings: Arc<Settings>,
}

/// A step, which ends when this is dropped.
#[must_use = "the step ends when this is dropped"]
pub struct Step<'a> {
    recorder: &'a Recorder,
    open: Option<OpenStep>,
}

/// A phase, which ends when this is dropped.
#[must_use = "the phase ends when this is dropped"]
pub struct Phase<'a> {
    recorder: &'a Recorder,
    open: Option<OpenPhase>,
    memory: Option<Memory>,
}

/// The training of a federated client, which ends when this is dropped.
pub(crate) struct Client<'a> {
    recorder: &'a Recorder,
    /// With the span's fields.
    open: Option<(OpenSpan, String)>,
}

impl Profiler {
    /// Starts to keep totals for [`gather`](Self::gather), with no timeline and no file. Call it on
    /// every rank. It changes nothing where the job is being profiled already.
    pub fn start(&self) {
        if !self.profiling.recorder().is_recording() {
            self.profiling.start(&self.settings);
        }
        layer::attach(self.profiling.recorder());
    }

    /// Begins a step. Ranks are compared step by step, so they should number them alike.
    pub fn step(&self, number: u64) -> Step<'_> {
        let recorder = self.profiling.recorder();
        Step { recorder, open: recorder.begin_step(number) }
    }

    /// Begins a phase: `embedding`, `forward`, `loss`, `backward`, `optimizer` or any other. Phases
    /// may nest. Recording one resets the kernel's mark of the process's peak memory.
    pub fn phase(&self, name: &str) -> Phase<'_> {
        let recorder = self.profiling.recorder();
        Phase { recorder, open: recorder.begin_phase(name), memory: None }
    }

    pub(crate) fn client(&self, id: &str) -> Client<'_> {
        let recorder = self.profiling.recorder();
        let with_fields = |open| (open, serde_json::json!({ CLIENT_SPAN: clip(id) }).to_string());
        Client { recorder, open: recorder.begin_span().map(with_fields) }
    }

    /// States this rank's pipeline stage. The default follows `NODERUN_PROFILE_STAGES`, or is 0.
    pub fn set_stage(&self, stage: u64) {
        self.profiling.recorder().set_stage(stage);
    }

    /// Adds a setting, such as the batch size, to this rank's record. Both texts are cut to 256 bytes.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the record holds 128 settings already.
    pub fn set_setting(&self, name: &str, value: impl Display) -> Result<()> {
        let added = self.profiling.recorder().set_setting(name, &value.to_string());
        added.then_some(()).ok_or_else(|| {
            Error::invalid(format!("a profile holds at most 128 settings, so {name:?} has no room"))
        })
    }

    /// Brings the totals of all ranks here. Call it on one rank only, usually rank 0, at any time.
    ///
    /// The others make no call and go on working. One that has died, or is silent for its share of
    /// `timeout`, is named in [`Profile::missing`]. So is one that has finished, unless the job
    /// runs under `--profile`.
    #[must_use]
    pub fn gather(&self, timeout: Duration) -> Profile {
        Profile::new(&self.profiling, self.profiling.gather(timeout.min(MAX_DURATION)))
    }
}

impl Phase<'_> {
    /// Ends the phase with these figures, from a GPU's allocator say, in place of the process's.
    pub fn end_with(mut self, memory: Memory) {
        self.memory = Some(memory);
    }
}

impl Drop for Phase<'_> {
    fn drop(&mut self) {
        if let Some(open) = self.open.take() {
            self.recorder.end_phase(open, self.memory);
        }
    }
}

impl Drop for Client<'_> {
    fn drop(&mut self) {
        if let Some((open, fields)) = self.open.take() {
            self.recorder.end_span(open, CLIENT_SPAN, ROUNDS_TARGET, &fields);
        }
    }
}

impl Drop for Step<'_> {
    fn drop(&mut self) {
        if let Some(open) = self.open.take() {
            self.recorder.end_step(open);
        }
    }
}

impl fmt::Debug for Profiler {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let recording = self.profiling.recorder().is_recording();
        formatter.debug_struct("Profiler").field("recording", &recording).finish()
    }
}

impl fmt::Debug for Step<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Step").field("recorded", &self.open.is_some()).finish()
    }
}

impl fmt::Debug for Phase<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Phase").field("recorded", &self.open.is_some()).finish()
    }
}
