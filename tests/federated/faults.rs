//! Whatever goes wrong in a round on one rank, every rank gets the same error.

use noderun::federated::{
    BoxError, Clients, Fault, FedAdam, FedAvgM, Median, Metrics, Outcome, Rounds, Speeds, Task,
    Tensors, TrimmedMean, Wire,
};

use crate::toy::{self, Toy, assert_says, fault_on_all, on_all, run, usual};

type Damage = fn(&mut Toy) -> Result<Metrics, BoxError>;

fn sites<'a>() -> Rounds<'a, Toy> {
    Rounds::new(Clients::simulated(4).named(["north", "east", "south", "west"])).rounds(3)
}

/// Training in which `damage` takes the place of one client's second round.
fn damaged(damage: Damage) -> impl Fn(&mut Toy, &Task) -> Result<Metrics, BoxError> {
    move |toy, task| match (task.id, task.round) {
        ("south", 2) => damage(toy),
        _ => toy::train(toy, task),
    }
}

fn set_dense(toy: &mut Toy, value: f32) -> Result<Metrics, BoxError> {
    toy.dense[[1, 2]] = value;
    Ok(Metrics::new(1))
}

#[test]
fn a_failing_client_is_named_and_the_last_good_model_is_kept() {
    let good = run(1, |_| sites().rounds(1));
    let cases: [(Damage, &str); 6] = [
        (|_| Err("disk on fire".into()), "failed in round 2: disk on fire"),
        (|toy| set_dense(toy, f32::NAN), "tensor `dense` in round 2 holds NaN at element 45"),
        (|toy| set_dense(toy, f32::INFINITY), "tensor `dense` in round 2 holds inf"),
        (|toy| set_dense(toy, -1e30), "changed by -1.000e30 at element 45, past the limit"),
        (|_| Ok(Metrics::new(usize::MAX)), "the limit is 1099511627776"),
        (
            |toy| {
                toy.variance.push(1.0);
                Ok(Metrics::new(1))
            },
            "`bn.variance` is buffer f32 [3] after",
        ),
    ];
    for (damage, phrase) in cases {
        let fault = fault_on_all(3, |node| {
            let mut toy = Toy::default();
            let outcome = sites().run(node, &mut toy, damaged(damage));
            assert_eq!(
                toy.dense,
                good.model().view::<f32>("dense")?.into_dimensionality().unwrap()
            );
            outcome
        });
        assert_says(&fault, "client `south`");
        assert_says(&fault, phrase);
    }
}

#[test]
fn a_bad_update_can_be_left_out_as_if_it_had_no_samples() {
    let state = |damage| {
        on_all(2, |node| {
            let rounds = sites().rounds(2).leave_out_bad_updates(true);
            rounds.run(node, &mut Toy::default(), damaged(damage))
        })
    };
    let (left_out, empty) = (state(|toy| set_dense(toy, f32::NAN)), state(|_| Ok(Metrics::new(0))));
    assert_eq!(toy::result(&left_out), toy::result(&empty));
    assert_eq!(empty.rounds()[1].clients[2].outcome, Outcome::Empty);
    let Outcome::LeftOut(fault) = &left_out.rounds()[1].clients[2].outcome else { panic!() };
    assert!(matches!(&**fault, Fault::BadNumber { tensor, .. } if tensor == "dense"));
}

#[test]
fn a_total_weight_of_zero_keeps_the_old_model() {
    let cases: [(Damage, &str); 2] = [
        (|toy| set_dense(toy, 9.0).and(Ok(Metrics::new(0))), "no client of round 1 has samples"),
        (|toy| set_dense(toy, f32::NAN), "was left out, such as client"),
    ];
    for (damage, phrase) in cases {
        let fault = fault_on_all(2, |node| {
            let mut toy = Toy::default();
            let outcome =
                sites().leave_out_bad_updates(true).run(node, &mut toy, |toy, _| damage(toy));
            assert_eq!(toy, Toy::default());
            outcome
        });
        assert!(matches!(fault, Fault::ZeroWeight { .. }));
        assert_says(&fault, phrase);
    }
}

/// Given its rank, sets up a run that must fail with the phrase.
type Case = (fn(usize) -> Rounds<'static, Toy>, &'static str);

fn assert_all_fail(cases: &[Case]) {
    for (rounds, phrase) in cases {
        let fault =
            fault_on_all(3, |node| rounds(node.rank()).run(node, &mut Toy::default(), toy::train));
        assert_says(&fault, phrase);
    }
}

#[test]
fn errors_outside_training_reach_every_rank() {
    assert_all_fail(&[
        (
            |_| {
                usual().evaluate(2, |_, part| {
                    [Ok(Metrics::new(1)), Err("no labels")][part].clone().map_err(Into::into)
                })
            },
            "rank 1 could not evaluate part 1: no labels",
        ),
        (|_| usual().on_round(|_, _| Err("disk full".into())), "rank 0 could not report round 1"),
        (
            |_| usual().rounds(1).on_round(|_, _| Err("disk full".into())),
            "report round 1: disk full",
        ),
        (|_| usual().on_finish(|_| Err("disk full".into())), "could not report the result"),
        (
            |_| usual().strategy(FedAvgM::default().learning_rate(1e60).momentum(0.0)),
            "step in round 1 overflows tensor `coarse`",
        ),
    ]);
}

#[test]
fn ranks_that_differ_are_told_how() {
    assert_all_fail(&[
        (|rank| usual().seed(rank as u64 / 2), "`seed` is 1 on rank 2 but 0 on rank 0"),
        (|rank| usual().rounds(3 + rank), "`rounds` is 4 on rank 1 but 3 on rank 0"),
        (|rank| usual().setting("data", ["a", "b", "a"][rank]), "`data` is b on rank 1 but a"),
        (|rank| usual().fraction([0.6, 0.0, 0.6][rank]), "`fraction` is 0, but must be above 0"),
        (|rank| Rounds::new(Clients::silos(2, [rank % 2])), "silo `0` on ranks 0 and 2"),
        (|rank| Rounds::new(Clients::silos(4, [rank])), "silo `3` on no rank"),
        (|rank| Rounds::new(Clients::silos(2, [rank])), "there is no silo 2"),
    ]);
    let fault = fault_on_all(2, |node| {
        let mut model = Tensors::of(&vec![0.0_f32; 1 + node.rank()])?;
        Rounds::new(Clients::simulated(1)).run(node, &mut model, |_, _| Ok(Metrics::new(1)))
    });
    assert_says(&fault, "`weights` is parameter f32 [2] on rank 1");
}

#[test]
fn impossible_settings_are_refused_without_a_job() {
    let cases = [
        (Rounds::new(Clients::simulated(0)), "`clients` is 0"),
        (Rounds::new(Clients::simulated(usize::MAX)), "must be from 1 to 1048576"),
        (Rounds::new(Clients::simulated(2).named(["a"])), "there are 1 ids"),
        (Rounds::new(Clients::simulated(2).named(["a", "a"])), "the id `a` twice"),
        (usual().fraction(f64::NAN), "`fraction` is NaN"),
        (usual().dropout(1.0), "`dropout` is 1"),
        (usual().evaluate_every(0), "`evaluate_every` is 0"),
        (usual().evaluate(0, toy::evaluate), "`evaluation parts` is 0"),
        (usual().speeds(Speeds::Listed(vec![1.0])), "lists 1 speeds for 12 clients"),
        (usual().speeds(Speeds::Uniform { low: 0.0, high: 1.0 }), "`lowest speed` is 0"),
        (usual().strategy(FedAdam::default().tau(0.0)), "`tau` is 0"),
        (usual().strategy(TrimmedMean::default().fraction(0.5)), "below 0.5"),
        (usual().strategy(Median).wire(Wire::Int8), "use exact with Median"),
    ];
    for (rounds, phrase) in cases {
        assert_says(&rounds.check().unwrap_err(), phrase);
    }
}
