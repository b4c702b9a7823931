//! Marks steps and phases, so that a profile can say where a slow rank loses its time.
//!
//! ```text
//! cargo build --release --example profiled
//! noderun -n 4 --profile target/release/examples/profiled 2    # rank 2 is slow
//! ```

use std::thread::sleep;
use std::time::Duration;

use noderun::{Node, Op};

fn main() -> noderun::Result<()> {
    let node = Node::from_env()?;
    let (profiler, data) = (node.profiler(), node.world().with_label("data"));
    let is_slow = std::env::args().nth(1) == Some(node.rank().to_string());

    let mut gradients = vec![0.0f32; 100_000];
    for step in 1..=30 {
        let _step = profiler.step(step);
        for (name, milliseconds) in [("forward", 15), ("backward", if is_slow { 40 } else { 30 })] {
            let _phase = profiler.phase(name);
            sleep(Duration::from_millis(milliseconds));
        }
        data.all_reduce(&mut gradients, Op::Mean)?;
        let _phase = profiler.phase("optimizer");
        sleep(Duration::from_millis(5));
    }
    node.finish()
}
