//! What servers compute, and when they are asked to.

use std::fmt::Debug;

use noderun::half::{bf16, f16};
use noderun::{Algorithm, Element, Group, Op, Result};

use crate::Job;
use crate::rank::{self, await_word, checked_sum, tell};
use crate::support::{Hosts, SECRET, noderun};

/// More than the 16 MiB that a server's part is cut from, and no multiple of the servers.
const TWO_WINDOWS: usize = (4 << 20) + 4097;

/// The terms are small, so the order of operations cannot matter.
fn agrees_with_a_ring<T: Element + PartialEq + Debug>(
    world: &Group,
    from: impl Fn(u8) -> T,
) -> Result<()> {
    for op in [Op::Sum, Op::Product, Op::Min, Op::Max, Op::Mean] {
        let terms =
            || (0..1001).map(|index| from(((index + 2 * world.rank()) % 5) as u8)).collect();
        let (mut on_servers, mut in_ring): (Vec<T>, Vec<T>) = (terms(), terms());
        world.all_reduce(&mut on_servers, op)?;
        world.with_algorithm(Algorithm::Ring).all_reduce(&mut in_ring, op)?;
        assert_eq!(on_servers, in_ring, "{op}");
    }
    Ok(())
}

#[test]
fn servers_reduce_every_type_in_rank_order_on_every_transport() {
    let program = rank::program(|node| {
        let world = &node.world().with_algorithm(Algorithm::Servers);
        agrees_with_a_ring(world, f64::from)?;
        agrees_with_a_ring(world, f32::from)?;
        agrees_with_a_ring(world, f16::from)?;
        agrees_with_a_ring(world, bf16::from)?;
        agrees_with_a_ring(world, i128::from)?;
        agrees_with_a_ring(world, i64::from)?;
        agrees_with_a_ring(world, i32::from)?;
        agrees_with_a_ring(world, u64::from)?;
        agrees_with_a_ring(world, u32::from)?;
        agrees_with_a_ring(world, u8::from)?;
        for len in [0, 1, 2, TWO_WINDOWS] {
            checked_sum(world, len)?;
        }

        // The 1 survives only if it is added last.
        let mut cancelling = [[1e9f32, -1e9, 1.0][world.rank()]; 64];
        world.all_reduce(&mut cancelling, Op::Sum)?;
        assert_eq!(cancelling, [1.0; 64]);

        let pending = world.start(|world| checked_sum(world, 100_000));
        let mine: &[usize] = if world.rank() == 1 { &[1] } else { &[2, 0] };
        checked_sum(&world.subgroup(mine)?, 100_000)?;
        pending.wait()
    });
    for transport in ["auto", "quic"] {
        let job = Job::new();
        let serve = |role| job.serve(&format!("{role} --transport {transport}")).spawn();
        let servers = ["both", "server"].map(serve);
        let options = format!("-n 3 --scheduler --servers 2 --transport {transport}");
        job.launcher(&options).args(&program).run().succeeds();
        for server in servers {
            server.wait().succeeds().stderr_has("3 ranks and 2 servers");
        }
    }
}

#[test]
fn a_mismatch_is_blamed_on_the_rank_and_not_the_server() {
    let program = rank::program(|node| {
        (0..20).try_for_each(|_| node.world().barrier())?;
        let world = node.world().with_algorithm(Algorithm::Servers);
        world.all_reduce(&mut vec![0u8; 100 + usize::from(world.rank() == 2)], Op::Sum)
    });
    let job = Job::new();
    let server = job.serve("server").spawn();
    let blame = "rank 2 passed 101";
    job.launcher("-n 3 --servers 1").args(program).run().exits(1).stderr_has(blame);
    server.wait().exits(1).stderr_has(blame);
}

#[test]
fn a_late_rank_is_blamed_and_not_the_server() {
    let program = rank::program(|node| {
        (0..20).try_for_each(|_| node.world().barrier())?;
        if std::fs::exists(format!("late-{}", node.rank())).unwrap() {
            await_word("go");
        }
        node.world().with_algorithm(Algorithm::Servers).barrier()
    });
    for late in [0, 1] {
        let (job, folder) = (Job::new(), tempfile::tempdir().unwrap());
        std::fs::write(folder.path().join(format!("late-{late}")), "").unwrap();
        let launcher = job.launcher("-n 2 --scheduler --servers 1").dir(&folder).args(&program);
        let (server, launcher) = (job.serve("both").spawn(), launcher.spawn());
        server.await_stderr(&format!("for rank {late}: rank {late} on"));
        let stderr = server.stderr();
        let warning = stderr.lines().rfind(|line| line.contains("has waited")).unwrap();
        assert!(warning.contains(file!()) && !warning.contains("the scheduler"), "{warning}");
        tell(&launcher, "go");
        launcher.wait().succeeds();
    }
}

#[test]
fn a_server_goes_on_for_ranks_that_defer_a_newcomer() {
    let program = rank::program(|node| {
        node.defer_newcomers(true);
        let world = node.world().with_algorithm(Algorithm::Servers);
        checked_sum(&world, 1000)?;
        println!("summed");
        await_word("go");
        checked_sum(&world, 1000)?;
        // This group first asks for the server when its epoch is no longer the latest.
        checked_sum(&world.subgroup(&[1, 0])?, 1000)?;
        world.with_algorithm(Algorithm::Auto).barrier()?;
        node.defer_newcomers(false);
        let world = node.regroup()?.with_algorithm(Algorithm::Servers);
        checked_sum(&world, 1000)
    });
    let job = Job::new();
    let first = job.serve("server").spawn();
    let launcher = job.launcher("-n 2 --min-world-size 2 --servers 1").args(program).spawn();
    launcher.await_stdout("summed");
    let second = job.serve("server").spawn();
    first.await_stderr("2 ranks and 2 servers");
    tell(&launcher, "go");
    for member in [launcher, first, second] {
        member.wait().succeeds();
    }
}

#[test]
#[ignore = "needs root"]
fn with_enough_servers_a_rank_sends_the_buffer_only_once() {
    const LEN: usize = 1 << 20;
    let program = rank::program(|node| {
        let sent = || {
            let text = std::fs::read_to_string("/sys/class/net/eth0/statistics/tx_bytes").unwrap();
            text.trim().parse::<f64>().unwrap()
        };
        let buffers_sent = |group: &Group| -> Result<f64> {
            let before = sent();
            checked_sum(group, LEN).and_then(|()| group.barrier())?;
            Ok((sent() - before) / (4 * LEN) as f64)
        };
        let by_default = buffers_sent(&node.world())?;
        let in_a_ring = buffers_sent(&node.world().with_algorithm(Algorithm::Ring))?;
        assert!(by_default < 1.45 && in_a_ring >= 1.5, "{by_default} and {in_a_ring}");
        Ok(())
    });
    let hosts = Hosts::up(8);
    let members: Vec<_> = (0..8)
        .map(|host| match host {
            ..4 => format!("--nnodes 4 --node-rank {host} --servers 4"),
            _ => "serve server".into(),
        })
        .map(|args| noderun(&args).args(["--rendezvous", Hosts::RENDEZVOUS]))
        .enumerate()
        .map(|(host, member)| {
            let member = member.args(program.iter().filter(|_| host < 4));
            member.env("NODERUN_SECRET", SECRET).on(&hosts[host]).spawn()
        })
        .collect();
    for member in members {
        member.wait().succeeds();
    }
}
