//! Elastic jobs under random crashes, freezes and partitions, many of them in mid-regroup.
//!
//! `NODERUN_SEEDS=0..100000` chooses the seeds, and `7..8` runs one again.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use noderun_actors::membership::{BEAT, Quorum};
use noderun_actors::{NodeId, Roster, Seat};

use super::network::Dice;
use super::world::{Faults, HEARTBEAT_TIMEOUT, World};

const LONGEST_FAULT_MS: u64 = 2500;
/// From the last fault to the next round, for a job that still has its majority.
const RECOVERY: Duration = Duration::from_secs(12);

/// Whether the job had to survive, and did.
fn run(seed: u64, quorum: Option<Quorum>) -> Result<bool, String> {
    let mut dice = Dice(!seed);
    let faults = Faults {
        max_delay_ms: [2, 20, 120][dice.below(3) as usize],
        loss_percent: 10 * dice.below(3),
    };
    let mut world = World::new(seed, faults, Some(1));
    world.quorum = quorum;
    let (hosts, is_direct) = (2 + dice.below(4) as usize, dice.below(3) == 0);
    for number in 0..hosts {
        let slots = 1 + dice.below(2) as usize;
        if is_direct {
            world.start(Seat::Rank { rank: number, world_size: hosts });
        } else {
            world.start_launcher(number, hosts, slots);
        }
    }
    while world.rosters.is_empty() {
        if world.now > RECOVERY {
            return Err("the job was never founded".into());
        }
        world.run(BEAT);
    }
    let job = world.rosters.values().next().map_or(0, |roster| roster.job);

    let mut disturbed = BTreeSet::new();
    for _ in 0..1 + dice.below(5) {
        // Often just as the fault before it is noticed, or acted on.
        let pause = [0, 400, HEARTBEAT_TIMEOUT.as_millis() as u64 + 100][dice.below(3) as usize];
        world.run(Duration::from_millis(pause + dice.below(400)));
        strike(&mut world, &mut dice, &mut disturbed);
    }

    let calm = world.now + Duration::from_millis(LONGEST_FAULT_MS);
    loop {
        world.run(BEAT);
        if let Some(violation) = world.violation {
            return Err(violation);
        }
        // The latest roster may be known only to the dead, so the one before it counts too.
        let latest: Vec<_> = world
            .rosters
            .range((job, 0)..=(job, u64::MAX))
            .rev()
            .take(2)
            .map(|(_, roster)| roster)
            .collect();
        let has_majority =
            latest.iter().all(|roster| roster.is_quorum(|id| !disturbed.contains(&id)));
        let (reported_at, epoch) = world.last_report;
        if reported_at > calm && epoch == latest[0].epoch || !has_majority && world.now > calm {
            return Ok(has_majority);
        }
        if world.now > calm + RECOVERY {
            return Err(format!(
                "a majority did not get on, with roster {}: {:?}",
                latest[0].version.0,
                world.failures()
            ));
        }
    }
}

fn strike(world: &mut World, dice: &mut Dice, disturbed: &mut BTreeSet<NodeId>) {
    let (hosts, everybody) = (world.hosts(), world.everybody());
    let Some(&lowest) = hosts.first() else { return };
    let host =
        if dice.below(3) == 0 { lowest } else { hosts[dice.below(hosts.len() as u64) as usize] };
    let anybody = everybody[dice.below(everybody.len() as u64) as usize];
    let duration = Duration::from_millis(100 + dice.below(LONGEST_FAULT_MS - 100));
    let victims = match (dice.below(6), world.seat(anybody)) {
        (0 | 1, Seat::Child { rank, .. }) => return world.kill_rank(rank),
        (0..=2, _) => {
            world.freeze(anybody, duration);
            vec![anybody]
        }
        (3 | 4, _) => {
            world.crash_host(host, dice.below(2) == 0);
            if dice.below(4) > 0 {
                world.start(world.seat(host));
            }
            vec![host]
        }
        _ => {
            let side: Vec<NodeId> =
                hosts.into_iter().filter(|&other| other == host || dice.below(4) == 0).collect();
            world.partition(&side, duration);
            side
        }
    };
    disturbed.extend(victims);
}

fn seeds() -> Range<u64> {
    let Ok(range) = std::env::var("NODERUN_SEEDS") else { return 0..500 };
    let (first, end) = range.split_once("..").expect("NODERUN_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn no_epoch_has_two_memberships_no_round_two_results_and_a_majority_gets_on() {
    let outcomes = seeds()
        .map(|seed| run(seed, None).unwrap_or_else(|violation| panic!("seed {seed}: {violation}")));
    let (survived, all) = (outcomes.filter(|&had_to| had_to).count(), seeds().count());
    println!("{all} seeds; in {survived} the job kept a majority, and got on");
    assert!(all < 100 || survived > all / 4, "too few seeds test that a majority gets on");
}

#[test]
fn a_quorum_that_two_halves_can_both_reach_is_caught() {
    let any_half =
        |roster: &Roster, voters: &BTreeSet<NodeId>| 2 * voters.len() >= roster.voters().count();
    let violation = (0..500).find_map(|seed| run(seed, Some(any_half)).err());
    assert!(
        violation.as_ref().is_some_and(|violation| violation.contains("has two")),
        "{violation:?}"
    );
}
