//! Data-parallel training with uneven shards, which ends where one process does.
//!
//! `noderun -n 3 target/release/examples/data_parallel`

use noderun::ndarray::{Array1, Array2, ArrayView1, ArrayView2, s};
use noderun::{Node, Op, Result};

const SAMPLES: usize = 1000;
const FEATURES: usize = 8;
const STEPS: usize = 200;
const RATE: f64 = 0.5;

struct Model {
    weights: Array1<f64>,
    bias: Array1<f64>,
}

/// Least squares by gradient descent. `combine` turns this shard's gradient into the whole set's.
fn train(
    x: ArrayView2<f64>,
    y: ArrayView1<f64>,
    combine: impl Fn(&mut Model) -> Result<()>,
) -> Result<Model> {
    let mut model = Model { weights: Array1::zeros(FEATURES), bias: Array1::zeros(1) };
    for _ in 0..STEPS {
        let errors = x.dot(&model.weights) + model.bias[0] - y;
        // Sums and not means, so that a shard counts by its size.
        let mut gradient =
            Model { weights: x.t().dot(&errors), bias: Array1::from_elem(1, errors.sum()) };
        combine(&mut gradient)?;
        model.weights.scaled_add(-RATE / SAMPLES as f64, &gradient.weights);
        model.bias.scaled_add(-RATE / SAMPLES as f64, &gradient.bias);
    }
    Ok(model)
}

/// How far the distributed model ends from that of one process.
fn distance(node: Node) -> Result<f64> {
    let world = node.world();
    let x = Array2::from_shape_fn((SAMPLES, FEATURES), |(row, column)| {
        ((row * (column + 1)) as f64).sin()
    });
    let y = x.dot(&Array1::linspace(-1.0, 1.0, FEATURES)) + 0.25;

    // Later ranks get more of the rows.
    let bound = |rank: usize| SAMPLES * rank.pow(2) / world.size().pow(2);
    let shard = bound(world.rank())..bound(world.rank() + 1);
    let together = train(x.slice(s![shard.clone(), ..]), y.slice(s![shard]), |gradient| {
        world.all_reduce_named(
            [("weights", &mut gradient.weights), ("bias", &mut gradient.bias)],
            Op::Sum,
        )
    })?;
    node.finish()?;

    let alone = train(x.view(), y.view(), |_| Ok(()))?;
    Ok((together.weights - alone.weights).abs().sum() + (together.bias - alone.bias).abs().sum())
}

fn main() -> Result<()> {
    let node = Node::from_env()?;
    let (rank, size) = (node.rank(), node.world().size());
    let distance = distance(node)?;
    if rank == 0 {
        println!("{size} ranks end {distance:.1e} from one process");
    }
    Ok(())
}

#[test]
fn uneven_shards_end_where_one_process_does() {
    let distances = noderun::local(3, distance).unwrap();
    assert!(distances.iter().all(|&distance| distance < 1e-12), "{distances:?}");
}
