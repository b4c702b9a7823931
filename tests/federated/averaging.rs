//! `average_model` and `broadcast_model`.

use std::collections::{BTreeMap, HashMap};

use noderun::federated::{BoxError, Fault, Model, Tensors};
use noderun::half::{bf16, f16};
use noderun::ndarray::{Array2, arr0, arr1, arr2, s};

use crate::toy::{MANY_BATCHES, Toy, assert_says, fault_on_all, on_all};

fn toy_of(rank: usize) -> Toy {
    let value = [1.0, 5.0, f32::NAN][rank];
    let mut toy = Toy::default();
    toy.dense.fill(value);
    toy.precise.fill(f64::from(value) + 2_f64.powi(-40));
    toy.coarse.fill(bf16::from_f32(value));
    toy.variance.fill(value);
    toy.batches += [0, 11, -MANY_BATCHES][rank];
    toy
}

#[test]
fn each_tensor_follows_its_rule_and_weight_zero_adds_nothing() {
    let toy = on_all(3, |node| {
        let mut toy = toy_of(node.rank());
        node.world().average_model(&mut toy, [600.0, 200.0, 0.0][node.rank()])?;
        Ok(toy)
    });
    assert_eq!(toy.dense, Array2::from_elem((7, 43), 2.0));
    assert_eq!(toy.precise, [2.0 + 2_f64.powi(-40); 5]);
    assert_eq!(toy.coarse, [bf16::from_f32(2.0); 3]);
    assert_eq!(toy.variance, [2.0; 2]);
    assert_eq!(toy.batches, arr0(MANY_BATCHES + 2), "2.75, truncated");
}

#[test]
fn averaging_parameters_leaves_each_rank_its_buffers() {
    on_all(2, |node| {
        let (own, mut toy) = (toy_of(node.rank()), toy_of(node.rank()));
        node.world().average_parameters(&mut toy, 1.0)?;
        assert_eq!(toy.dense[[0, 0]], 3.0);
        assert_eq!((toy.variance, toy.batches), (own.variance, own.batches));
        Ok(())
    });
}

#[test]
fn tensors_pair_by_name_whatever_their_order_and_memory_layout() {
    on_all(2, |node| {
        let (small, large) = (arr2(&[[1.0_f32, 2.0], [3.0, 4.0]]), Array2::from_elem((2, 2), 9.0));
        let expected =
            HashMap::from([("a".to_owned(), small.clone()), ("b".into(), large.clone())]);
        if node.rank() == 0 {
            let mut model = expected.clone();
            node.world().average_model(&mut model, 1.0)?;
            assert_eq!(model, expected);
        } else {
            let mut transposed = arr2(&[[1.0_f32, 3.0, 0.0], [2.0, 4.0, 0.0]]);
            let mut large = large;
            let mut model = BTreeMap::from([
                ("b".to_owned(), large.view_mut()),
                ("a".to_owned(), transposed.slice_mut(s![.., ..2]).reversed_axes()),
            ]);
            node.world().average_model(&mut model, 1.0)?;
            assert_eq!(model["a"], small);
        }
        Ok(())
    });
}

#[test]
fn the_largest_values_and_weights_do_not_overflow() {
    for weight in [f64::MAX, 3.0, 5e-324] {
        let mut model = Tensors::new();
        model.parameter("half", &[f16::MAX, f16::MIN]);
        model.parameter("single", &[f32::MAX]);
        model.parameter("double", &[f64::MIN]);
        model.buffer("unsigned", &[u64::MAX]);
        model.buffer("signed", &[i64::MIN]);
        let mean = on_all(3, |node| {
            let mut model = model.clone();
            node.world().average_model(&mut model, weight).map(|()| model)
        });
        assert_eq!(mean.values::<f16>("half").unwrap(), [f16::MAX, f16::MIN]);
        assert!((0.999_999..=1.0).contains(&(mean.values::<f32>("single").unwrap()[0] / f32::MAX)));
        assert!((0.999_999..=1.0).contains(&(mean.values::<f64>("double").unwrap()[0] / f64::MIN)));
        assert_eq!(mean.values::<u64>("unsigned").unwrap(), [u64::MAX]);
        assert_eq!(mean.values::<i64>("signed").unwrap(), [i64::MIN]);
    }
}

#[test]
fn bad_numbers_fail_all_ranks_alike_and_keep_the_model() {
    let fault = |weights: [f64; 3]| {
        fault_on_all(3, |node| {
            let mut toy = toy_of(node.rank());
            let before = Tensors::of(&toy)?.sha256();
            let outcome = node.world().average_model(&mut toy, weights[node.rank()]);
            assert_eq!(Tensors::of(&toy)?.sha256(), before);
            outcome
        })
    };
    assert_says(&fault([1.0; 3]), "rank 2: tensor `bn.variance` holds NaN at element 0");
    assert!(matches!(fault([0.0; 3]), Fault::ZeroWeight { .. }));
    for weight in [-1.0, f64::NAN, f64::INFINITY] {
        assert!(matches!(fault([1.0, weight, 0.0]), Fault::BadWeight { rank: 1, .. }));
    }
}

#[test]
fn models_that_differ_are_refused_with_the_tensor() {
    type Fill = fn(&mut Tensors);
    let cases: [(Fill, &str); 5] = [
        (|odd| odd.parameter("w", &[0.0_f32; 3]), "`w` is parameter f32 [3] on rank 2 but"),
        (|odd| odd.parameter("w", &[0_i32; 2]), "`w` is parameter i32 [2] on rank 2 but"),
        (|odd| odd.buffer("w", &[0.0_f32; 2]), "but parameter f32 [2] on rank 0"),
        (|odd| odd.parameter("v", &[0.0_f32; 2]), "but missing on rank 0"),
        (|odd| (0..2).for_each(|_| odd.parameter("w", &[0.0_f32; 2])), "`w` is named twice"),
    ];
    for (fill, phrase) in cases {
        let fault = fault_on_all(3, |node| {
            let mut model = Tensors::new();
            if node.rank() == 2 {
                fill(&mut model)
            } else {
                model.parameter("w", &[0.0_f32; 2])
            }
            assert_says(&node.world().broadcast_model(&mut model, 0).unwrap_err(), phrase);
            node.world().average_model(&mut model, 1.0)
        });
        assert_says(&fault, phrase);
    }
}

#[test]
fn a_failed_export_reaches_every_rank() {
    struct OnDevice(bool);
    impl Model for OnDevice {
        fn export(&self, _: &mut Tensors) -> Result<(), BoxError> {
            if self.0 { Ok(()) } else { Err("the device is gone".into()) }
        }
        fn import(&mut self, _: &Tensors) -> Result<(), BoxError> {
            Ok(())
        }
    }
    let fault =
        fault_on_all(2, |node| node.world().average_model(&mut OnDevice(node.rank() == 0), 1.0));
    assert_says(&fault, "rank 1 could not export its model: the device is gone");
}

#[test]
fn broadcasting_copies_the_roots_bits() {
    let digest = on_all(3, |node| {
        let mut toy = toy_of(node.rank());
        node.world().broadcast_model(&mut toy, 2)?;
        Ok(Tensors::of(&toy)?.sha256())
    });
    assert_eq!(digest, Tensors::of(&toy_of(2)).unwrap().sha256());
}

#[test]
fn copying_out_checks_name_type_and_shape() {
    let tensors = Tensors::of(&arr1(&[1.0_f32, 2.0])).unwrap();
    assert_says(&tensors.copy_to("bias", &mut [0.0_f32; 2]).unwrap_err(), "not in the model");
    assert_says(&tensors.copy_to("weights", &mut [0.0_f64; 2]).unwrap_err(), "f32, not f64");
    assert_says(&tensors.copy_to("weights", &mut [0.0_f32; 3]).unwrap_err(), "[2], not [3]");
}
