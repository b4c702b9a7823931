//! Measures what a round costs the library in each wire format, with clients that do next to
//! nothing. The model has as many parameters as the `mlp` for MNIST.
//!
//! ```sh
//! noderun -n 2 target/release/examples/round_cost [CLIENTS [ROUNDS]]
//! ```

use noderun::Node;
use noderun::federated::{BoxError, Clients, Metrics, Round, Rounds, Wire};

const PARAMETERS: usize = 199_210;

fn main() -> Result<(), BoxError> {
    let argument = |index, default| std::env::args().nth(index).map_or(Ok(default), |a| a.parse());
    let (clients, rounds) = (argument(1, 10)?, argument(2, 31)?.max(1));
    let node = Node::from_env()?;
    for wire in [Wire::Exact, Wire::F32, Wire::Bf16, Wire::Int8] {
        let mut model: Vec<f32> = (0..PARAMETERS).map(|index| (index as f32).sin()).collect();
        let run = Rounds::new(Clients::simulated(clients)).rounds(rounds).wire(wire);
        let state = run.run(&node, &mut model, |model, _| {
            model.iter_mut().for_each(|value| *value *= 0.99);
            Ok(Metrics::new(600).mean("loss", 1.0))
        })?;
        if node.rank() == 0 {
            let round = median_ms(state.rounds(), |round| round.seconds);
            let averaging = median_ms(state.rounds(), |round| {
                round.ranks.iter().map(|rank| rank.averaging_seconds).fold(0.0, f64::max)
            });
            println!("{wire:5}  round {round:7.2} ms, of which averaging {averaging:6.2} ms");
        }
    }
    Ok(node.finish()?)
}

fn median_ms(rounds: &[Round], seconds: impl Fn(&Round) -> f64) -> f64 {
    let mut all: Vec<f64> = rounds.iter().map(seconds).collect();
    all.sort_by(f64::total_cmp);
    1e3 * all[all.len() / 2]
}
