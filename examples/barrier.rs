//! The least that a rank can do: join, pass a barrier and leave. Timing it measures start-up.

fn main() -> noderun::Result<()> {
    let node = noderun::Node::from_env()?;
    node.world().barrier()?;
    node.finish()
}
