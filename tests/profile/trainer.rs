//! A training program for the jobs under test: this test binary, run with one test selected.

use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::{Signal, kill, raise};
use nix::unistd::Pid;
use noderun::{Node, Op};

use crate::support::Cmd;

pub const STEPS: u64 = 24;

/// Appends the trainer to a launcher's command.
pub fn launch(launcher: Cmd) -> Cmd {
    launcher.arg("--").arg(std::env::current_exe().unwrap()).args(SELECTION)
}

/// The trainer alone.
pub fn command() -> Cmd {
    Cmd::new(std::env::current_exe().unwrap()).args(SELECTION)
}

const SELECTION: [&str; 4] = ["--exact", "trainer::trains", "--nocapture", "--quiet"];

fn option(name: &str) -> Option<usize> {
    std::env::var(name).ok().map(|value| value.parse().unwrap())
}

/// A step takes 50 ms, or a fifth more on `SLOW_RANK`. Halfway, `KILLED_RANK` dies and
/// `FROZEN_RANK` stops for a gather. Without a launcher it is a world of one.
#[test]
fn trains() -> noderun::Result<()> {
    let node = Node::from_env()?;
    let (profiler, world) = (node.profiler(), node.world());
    let (data, is_me) = (world.with_label("data"), |name| option(name) == Some(node.rank()));
    profiler.set_setting("batch", 32)?;
    for step in 1..=option("STEPS").map_or(STEPS, |steps| steps as u64) {
        let _step = profiler.step(step);
        for (name, ms) in [("forward", 20), ("backward", if is_me("SLOW_RANK") { 40 } else { 30 })]
        {
            let _phase = profiler.phase(name);
            sleep(Duration::from_millis(ms));
        }
        let mut gradients = [1.0f32; 1000];
        data.all_reduce(&mut gradients, Op::Sum)?;
        assert_eq!(gradients, [world.size() as f32; 1000]);
        world.barrier()?;
        eprintln!("step {step} done");
        if step == STEPS / 2 && is_me("KILLED_RANK") {
            raise(Signal::SIGKILL).unwrap();
        }
        if let Some(frozen) = option("FROZEN_RANK").filter(|_| step == STEPS / 2) {
            gather_without(&node, frozen)?;
        }
    }
    node.finish()
}

fn gather_without(node: &Node, frozen: usize) -> noderun::Result<()> {
    let pid = Pid::from_raw(node.world().all_gather_value(&std::process::id())?[frozen] as i32);
    node.world().barrier()?;
    if node.rank() == 0 {
        kill(pid, Signal::SIGSTOP).unwrap();
        sleep(Duration::from_millis(100));
        let profile = node.profiler().gather(Duration::from_secs(4));
        kill(pid, Signal::SIGCONT).unwrap();
        let answered = profile.nodes.iter().flat_map(|node| &node.ranks).map(|record| record.rank);
        let missing: Vec<_> =
            profile.missing.iter().map(|m| (m.node, &m.ranks, &m.reason)).collect();
        println!("answered {:?}, missing {missing:?}", answered.collect::<Vec<_>>());
    }
    Ok(())
}
