//! Fits a line to points that are spread over the ranks, with a training loop of its own.
//!
//! ```sh
//! cargo build --release --bins --examples
//! target/release/noderun -n 4 target/release/examples/own_model
//! ```

use noderun::Node;
use noderun::federated::{BoxError, Model, Tensors};
use noderun::ndarray::{Array1, Array2, array};

struct Linear {
    weight: Array1<f32>,
    bias: [f32; 1],
}

impl Model for Linear {
    fn export(&self, tensors: &mut Tensors) -> Result<(), BoxError> {
        tensors.parameter("weight", &self.weight);
        tensors.parameter("bias", &self.bias);
        Ok(())
    }

    fn import(&mut self, tensors: &Tensors) -> Result<(), BoxError> {
        tensors.copy_to("weight", &mut self.weight)?;
        Ok(tensors.copy_to("bias", &mut self.bias)?)
    }
}

fn main() -> noderun::Result<()> {
    let node = Node::from_env()?;
    let world = node.world();
    let samples = 100 * (1 + world.rank());
    let x =
        Array2::from_shape_fn((samples, 2), |(i, j)| ((i + samples) as f32 * (1 + j) as f32).sin());
    let y = x.dot(&array![2.0, -3.0]) + 0.5;

    let mut model = Linear { weight: Array1::zeros(2), bias: [0.0] };
    world.broadcast_model(&mut model, 0)?;
    for _round in 0..10 {
        for _step in 0..5 {
            let error = (x.dot(&model.weight) + model.bias[0] - &y) / samples as f32;
            model.weight.scaled_add(-0.5, &x.t().dot(&error));
            model.bias[0] -= 0.5 * error.sum();
        }
        world.average_model(&mut model, samples as f64)?;
    }
    if world.rank() == 0 {
        println!("y = {:.3} · x + {:.3}", model.weight, model.bias[0]);
    }
    node.finish()
}
