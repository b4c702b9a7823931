//! Each strategy against its paper's formula, on numbers small enough to follow.

use noderun::federated::{
    Clients, FedAdam, FedAvgM, FedProx, FedYogi, Median, Metrics, Rounds, Strategy, TrimmedMean,
    Wire,
};

use crate::toy::{Toy, on_all};

/// One parameter that starts at 0, after rounds in which the clients change it by `updates`.
fn after(strategy: impl Strategy + Copy + Sync, updates: &[&[f64]]) -> f64 {
    on_all(2, |node| {
        let mut model = [0.0];
        let rounds = Rounds::new(Clients::simulated(updates[0].len())).rounds(updates.len());
        rounds.strategy(strategy).run(node, &mut model, |model, task| {
            model[0] += updates[task.round - 1][task.client];
            Ok(Metrics::new(1 + task.client))
        })?;
        Ok(model[0])
    })
}

#[track_caller]
fn assert_close(actual: f64, expected: f64) {
    assert!((actual - expected).abs() < 1e-14, "{actual} is not {expected}");
}

#[test]
fn momentum() {
    // The mean updates are (0 + 2·3) / 3 = 2 and then 4, so v is 2 and then 0.5·2 + 4 = 5.
    let strategy = FedAvgM::default().learning_rate(0.25).momentum(0.5);
    assert_eq!(after(strategy, &[&[0.0, 3.0], &[4.0, 4.0]]), 0.25 * (2.0 + 5.0));
}

#[test]
fn adam() {
    // v starts at 1. Δ = 3: m = 1.5, v = 0.75 + 9/4 = 3. Δ = -1: m = 0.25, v = 2.25 + 1/4 = 2.5.
    let strategy = FedAdam::default().learning_rate(2.0).beta1(0.5).beta2(0.75).tau(1.0);
    let expected = 2.0 * 1.5 / (3_f64.sqrt() + 1.0) + 2.0 * 0.25 / (2.5_f64.sqrt() + 1.0);
    assert_close(after(strategy, &[&[3.0], &[-1.0]]), expected);
}

#[test]
fn yogi() {
    // v starts at 1. Δ = 1: m = 0.5, and Δ² = v leaves v alone. Δ = 4: m = 2.25, v = 1 + 16/2 = 9.
    // Δ = -2: m = 0.125, v = 9 - 4/2 = 7.
    let strategy = FedYogi::default().learning_rate(1.0).beta1(0.5).beta2(0.5).tau(1.0);
    let expected = 0.5 / 2.0 + 2.25 / 4.0 + 0.125 / (7_f64.sqrt() + 1.0);
    assert_close(after(strategy, &[&[1.0], &[4.0], &[-2.0]]), expected);
}

#[test]
fn the_proximal_term_holds_a_client_near_the_shared_model() {
    // (w - 9)² / 2 + mu / 2 · (w - 3)² is least at (9 + 3 mu) / (1 + mu), which is 5 for mu = 2.
    let model = on_all(1, |node| {
        let mut model = vec![3.0];
        let rounds =
            Rounds::new(Clients::simulated(1)).rounds(1).strategy(FedProx::default().mu(2.0));
        rounds.run(node, &mut model, |w, task| {
            let shared = task.shared.values::<f64>("weights")?[0];
            for _ in 0..100 {
                w[0] -= 0.25 * (w[0] - 9.0 + task.proximal_mu * (w[0] - shared));
            }
            Ok(Metrics::new(1))
        })?;
        Ok(model)
    });
    assert_close(model[0], 5.0);
}

#[test]
fn robust_aggregates_ignore_wild_clients_and_weights() {
    assert_eq!(after(Median, &[&[2.0, 1e200, 1.0]]), 2.0);
    assert_eq!(after(Median, &[&[2.0, 1e200, 1.0, 5.0]]), 3.5);
    assert_eq!(after(Median, &[&[7.0]]), 7.0);
    let updates = [-1e200, 9.0, 1.0, 1e200, 2.0];
    assert_eq!(after(TrimmedMean::default().fraction(0.2), &[&updates]), 4.0);
    assert_eq!(after(TrimmedMean::default().fraction(0.39), &[&updates]), 4.0);
    assert_eq!(after(TrimmedMean::default().fraction(0.4), &[&updates]), 2.0);
}

#[test]
fn a_median_larger_than_its_window_is_right_everywhere() {
    let length = 300_007;
    let model = on_all(3, |node| {
        let mut model = vec![0.0_f32; length];
        let rounds = Rounds::new(Clients::simulated(5)).rounds(1).strategy(Median);
        rounds.run(node, &mut model, |model, task| {
            for (i, x) in model.iter_mut().enumerate() {
                *x = (i + (i + task.client) % 5) as f32;
            }
            Ok(Metrics::new(1))
        })?;
        Ok(model)
    });
    assert!(model.iter().enumerate().all(|(i, &x)| x == (i + 2) as f32));
}

#[test]
fn statistics_bypass_the_optimiser_and_the_wire_and_stay_non_negative() {
    // Momentum on a variance that falls to 0 would carry it below.
    for samples in 1..20 {
        let toy = on_all(1, |node| {
            let mut toy = Toy::default();
            let rounds = Rounds::new(Clients::simulated(3)).rounds(2).wire(Wire::Int8);
            rounds.strategy(FedAvgM::default()).run(node, &mut toy, |toy, task| {
                toy.variance = vec![0.0, 1e-6];
                Ok(Metrics::new(samples * 1_000_000_007 + task.client))
            })?;
            Ok(toy)
        });
        assert_eq!(toy.variance, [0.0, 1e-6]);
    }
}
