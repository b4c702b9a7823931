//! The method: back-to-back calls in batches, the slowest rank of each, the median of all.

use std::time::Instant;

use noderun::{Algorithm, Group, Op, Result};
use noderun_actors::statistics::median;

const BATCHES: usize = 7;
const BATCH_SECONDS: f64 = 0.03;
const WARM_UP_CALLS: u32 = 2;
/// A batch that takes this long shows that the machine has become busy since the warm-up.
const OVERLONG_SECONDS: f64 = 10.0 * BATCH_SECONDS;

/// Every rank of `group` calls this, and all get the same figure.
pub fn seconds_per_call(group: &Group, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    let group = group.with_algorithm(Algorithm::Auto);
    let mut batch = |calls: u32| {
        group.barrier()?;
        let start = Instant::now();
        (0..calls).try_for_each(|_| call())?;
        let mut seconds = [start.elapsed().as_secs_f64() / f64::from(calls)];
        group.all_reduce(&mut seconds, Op::Max).map(|()| seconds[0])
    };
    batch(WARM_UP_CALLS)?;
    let fitting = |seconds: f64| 1 + (BATCH_SECONDS / seconds.max(1e-8)) as u32;
    let mut calls = fitting(batch(WARM_UP_CALLS)?);
    let mut times = [0.0; BATCHES];
    for time in &mut times {
        *time = batch(calls)?;
        if *time * f64::from(calls) > OVERLONG_SECONDS {
            calls = fitting(*time);
        }
    }
    Ok(median(times))
}
