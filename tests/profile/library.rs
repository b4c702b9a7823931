//! The profile as typed values, with threads as ranks.

use std::time::Duration;

use noderun::Op;
use noderun::profile::Memory;
use tracing::info_span;
use tracing_subscriber::prelude::*;

const TIMEOUT: Duration = Duration::from_secs(30);

#[test]
fn gathers_in_mid_training_leave_the_collectives_alone() {
    let profiles = noderun::local(4, |node| {
        let (profiler, data) = (node.profiler(), node.world().with_label("data"));
        profiler.start();
        profiler.set_stage(1 - node.rank() as u64 / 2);
        profiler.set_setting("rank", node.rank())?;
        let gather = || (0..5).map(|_| profiler.gather(TIMEOUT)).collect::<Vec<_>>();
        let mut profiles = std::thread::scope(|scope| {
            let gathering = (node.rank() == 0).then(|| scope.spawn(gather));
            for step in 1..=200 {
                let (_step, phase) = (profiler.step(step), profiler.phase("backward"));
                let mut values = [step; 16];
                data.all_reduce(&mut values, Op::Sum).unwrap();
                assert_eq!(values, [4 * step; 16]);
                phase.end_with(Memory::new(1, step, 1000));
            }
            gathering.map_or(Vec::new(), |thread| thread.join().unwrap())
        });
        node.world().barrier()?;
        profiles.extend((node.rank() == 0).then(|| profiler.gather(TIMEOUT)));
        node.world().barrier()?;
        Ok(profiles)
    });
    let profiles = &profiles.unwrap()[0];
    assert!(profiles.iter().all(|p| p.missing.is_empty() && p.nodes[0].ranks.len() == 4));

    let last = profiles.last().unwrap();
    let data = last.nodes[0].communication.iter().find(|calls| calls.label == "data").unwrap();
    assert_eq!((data.calls, data.bytes), (4 * 200, 4 * 200 * 128));
    assert_eq!(last.nodes[0].clock.len(), 1 + profiles.len(), "at the start, and at each gather");
    let stages = last.fused();
    assert_eq!(
        stages.iter().map(|s| (s.stage, s.record.rank)).collect::<Vec<_>>(),
        [(0, 2), (1, 0)]
    );
    let record = stages[0].record;
    assert_eq!((&*record.settings["rank"], &*record.settings["world_size"]), ("2", "4"));
    assert_eq!(
        (record.steps, record.phases[0].memory.peak_bytes, record.dropped_events),
        (200, 200, 0)
    );
}

#[test]
fn spans_become_steps_phases_and_operators_of_their_own_rank() {
    let profiles = noderun::local(2, |node| {
        let _subscriber =
            tracing_subscriber::registry().with(noderun::profile::layer()).set_default();
        node.profiler().start();
        for round in 0..3 + node.rank() {
            let _round = info_span!("round", round).entered();
            let _phase = info_span!("any", phase = "loss").entered();
            drop(info_span!("matmul", shape = "2x3", flops = 12).entered());
            drop(tracing::debug_span!("too fine").entered());
        }
        node.world().barrier()?;
        let profile = node.profiler().gather(TIMEOUT);
        node.world().barrier()?;
        Ok(profile)
    });
    for record in &profiles.unwrap()[0].nodes[0].ranks {
        let ([phase], rounds) = (&record.phases[..], 3 + record.rank as u64) else {
            panic!("{record:?}")
        };
        let [operator] = &phase.operators[..] else { panic!("{phase:?}") };
        assert_eq!((record.steps, phase.count, operator.count), (rounds, rounds, rounds));
        assert_eq!((&*phase.name, &*operator.name), ("loss", "matmul"));
        assert_eq!(operator.fields, r#"{"shape":"2x3","flops":12}"#);
        assert!(
            phase.memory.peak_bytes >= phase.memory.start_bytes && phase.memory.start_bytes > 0
        );
    }
}
