//! Grouping, alone and as rounds use it.

use noderun::federated::{ClientTime, Clients, Grouping, Metrics, Rounds, Speeds, group_clients};
use serde::Deserialize;

use crate::toy::{assert_says, on_all};

#[derive(Deserialize)]
struct Case {
    name: String,
    strategy: String,
    world_size: usize,
    shuffle_key: u32,
    default_time: f64,
    clients: Vec<(String, f64)>,
    expected: Option<Vec<Vec<String>>>,
}

fn grouped(case: &Case) -> noderun::Result<Vec<Vec<String>>> {
    let grouping = match case.strategy.parse()? {
        Grouping::Greedy { .. } => Grouping::Greedy { default_seconds: case.default_time },
        Grouping::Random { .. } => Grouping::Random { key: case.shuffle_key },
        other => other,
    };
    let clients: Vec<_> =
        case.clients.iter().cloned().map(|(id, seconds)| ClientTime { id, seconds }).collect();
    let ids = |group: Vec<usize>| group.iter().map(|&index| clients[index].id.clone()).collect();
    Ok(group_clients(&clients, case.world_size, grouping)?.into_iter().map(ids).collect())
}

#[test]
fn every_vector_gives_its_expected_groups() {
    #[derive(Deserialize)]
    struct File {
        cases: Vec<Case>,
    }
    let file: File = serde_json::from_str(include_str!("../vectors/grouping.json")).unwrap();
    assert_eq!(file.cases.len(), 63);
    for case in &file.cases {
        assert_eq!(grouped(case).ok(), case.expected, "{}", case.name);
    }
}

#[test]
fn an_impossible_time_is_refused_with_its_client() {
    for seconds in [-1.0, f64::NAN, f64::INFINITY] {
        let clients = [ClientTime { id: "tablet".into(), seconds }];
        assert_says(&group_clients(&clients, 2, Grouping::Slowest).unwrap_err(), "`tablet`");
    }
}

#[test]
fn simulated_times_feed_the_grouping() {
    // Clients take 8, 4, 2, 1 and 1 simulated seconds, which is known from the second round on.
    let makespan = |grouping| {
        let state = on_all(2, |node| {
            Rounds::new(Clients::simulated(5))
                .rounds(2)
                .grouping(grouping)
                .speeds(Speeds::Listed(vec![1.0, 2.0, 4.0, 8.0, 8.0]))
                .run(node, &mut vec![0.0_f32], |_, _| Ok(Metrics::new(8)))
        });
        let round = &state.rounds()[1];
        assert_eq!(round.clients[1].simulated_seconds, Some(4.0));
        round.simulated_seconds
    };
    assert_eq!(makespan(Grouping::default()), Some(8.0));
    assert_eq!(makespan(Grouping::Slowest), Some(14.0));
}
