//! Sweeps through the public API.

use noderun::iobench::{Direction, Engine, Plan, Setting};
use noderun::{Error, local};

use crate::Site;

fn small_plan(site: &Site) -> Plan {
    let mut plan = Plan::new(site.path("drive"));
    plan.settings =
        Setting::combinations(r#"{"block_size": ["64K"], "queue_depth": [1, 4]}"#).unwrap();
    plan.io_size = 1 << 20;
    plan.engine = Some(Engine::Pread);
    plan
}

#[test]
fn each_rank_gets_typed_results_from_the_next_ranks_actor() {
    let site = Site::new("");
    let plan = small_plan(&site);
    let reports = local(3, |node| {
        let report = node.sweep((node.rank() + 1) % 3, &plan)?.wait()?;
        node.world().barrier()?;
        Ok(report)
    });
    for report in reports.unwrap() {
        assert_eq!((report.storage.engine, report.runs_done()), (Engine::Pread, plan.total_runs()));
        let runs: Vec<_> = report
            .runs
            .iter()
            .map(|run| (run.direction, run.peak_in_flight, run.requests))
            .collect();
        assert_eq!(
            runs,
            [
                (Direction::Read, 1, 16),
                (Direction::Read, 4, 16),
                (Direction::Write, 1, 16),
                (Direction::Write, 4, 16)
            ]
        );
        assert!(report.ranking().places.iter().map(|place| place.repeats).eq([3, 3]));
    }
    site.assert_drive_untouched();
}

#[test]
fn a_refusal_leaves_the_node_fit_for_the_next_sweep() {
    let site = Site::new("");
    let changed = |change: fn(&mut Plan)| {
        let mut plan = small_plan(&site);
        change(&mut plan);
        plan
    };
    local(1, |node| {
        let refusal = |rank, plan: &Plan| match node.sweep(rank, plan) {
            Err(Error::Invalid { message, .. }) => message,
            other => panic!("{other:?}"),
        };
        assert!(refusal(1, &small_plan(&site)).contains("no rank 1"));
        assert!(
            refusal(0, &changed(|plan| plan.settings[0].io_parallel = 0))
                .contains("io_parallel is 0")
        );
        assert!(
            refusal(0, &changed(|plan| plan.settings[0].block_size = 0.into()))
                .contains("block_size is 0")
        );
        assert!(refusal(0, &changed(|plan| plan.settings.clear())).contains("number of settings"));

        let endless = node.sweep(0, &changed(|plan| (plan.loops, plan.repeats) = (1000, 100)))?;
        assert!(refusal(0, &small_plan(&site)).contains("already"));
        drop(endless);
        let mut sweeps = node.sweep_hosts(&small_plan(&site))?;
        assert_eq!(sweeps.len(), 1);
        assert_eq!(sweeps.remove(0).wait()?.runs.len(), 4);
        Ok(())
    })
    .unwrap();
}
