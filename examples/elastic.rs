//! A training loop that outlives its ranks. Start it, then kill any rank, rank 0 included:
//!
//! ```sh
//! cargo build --release --bins --example elastic
//! target/release/noderun -n 4 --min-world-size 2 --max-restarts 3 target/release/examples/elastic
//! ```

use std::time::Duration;

use noderun::{Error, Group, Node, Op, Result};

const STEPS: u32 = 300;
const SAMPLES: usize = 1000;
const LEARNING_RATE: f64 = 0.5;

/// All that a rank needs to carry on. A restarted one begins with the default.
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
struct Progress {
    step: u32,
    slope: f64,
    intercept: f64,
}

/// Fits a line to samples of `3x + 1`.
pub fn main() -> Result<()> {
    let node = Node::from_env()?;
    let (mut world, mut progress) = (node.world(), Progress::default());
    loop {
        match train(&world, &mut progress) {
            Ok(()) => return node.finish(),
            Err(change @ Error::Regroup { .. }) => {
                eprintln!("rank {} at step {}: {change}", node.rank(), progress.step);
                world = node.regroup()?;
            }
            Err(error) => return Err(error),
        }
    }
}

fn train(world: &Group, progress: &mut Progress) -> Result<()> {
    // A call can succeed on one rank and fail on another, and some ranks are new: follow the furthest.
    let everybodys = world.all_gather_value(progress)?;
    *progress = everybodys.into_iter().max_by_key(|other| other.step).unwrap_or(*progress);

    while progress.step < STEPS {
        let mut gradient = [0.0; 2];
        // The shards follow the group, so the survivors still cover all the samples.
        for sample in (world.rank()..SAMPLES).step_by(world.size()) {
            let x = sample as f64 / SAMPLES as f64;
            let error = progress.slope * x + progress.intercept - (3.0 * x + 1.0);
            gradient = [gradient[0] + error * x, gradient[1] + error];
        }
        std::thread::sleep(Duration::from_millis(20)); // A real model takes longer.

        // A failed call leaves its buffer undefined, so the model changes only after it.
        world.all_reduce(&mut gradient, Op::Sum)?;
        progress.slope -= LEARNING_RATE * gradient[0] / SAMPLES as f64;
        progress.intercept -= LEARNING_RATE * gradient[1] / SAMPLES as f64;
        progress.step += 1;
        if world.rank() == 0 && progress.step.is_multiple_of(50) {
            println!("step {}: ranks {:?}", progress.step, world.members());
        }
    }
    if world.rank() == 0 {
        println!("slope {:.3}, intercept {:.3}", progress.slope, progress.intercept);
    }
    // Nobody leaves until the result is out, so another rank prints it should this one die first.
    world.barrier()
}
