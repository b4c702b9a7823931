//! Marks rounds and their parts twice over: in the profile, and as `tracing` spans.

/// Begins a phase, which lasts until the result is dropped.
macro_rules! phase {
    ($runner:expr, $name:literal) => {
        (
            tracing::info_span!(target: $crate::profile::ROUNDS_TARGET, $name, phase = $name)
                .entered(),
            $runner.profiler.phase($name),
        )
    };
}
pub(super) use phase;
