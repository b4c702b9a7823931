//! Every call gives what a sequential reference gives.

use noderun::Algorithm::{
    self, Auto, Direct, HalvingDoubling, RecursiveDoubling, Ring, Tree, TwoLevel,
};
use noderun::half::{bf16, f16};
use noderun::ndarray::{Array, Array2, Axis, ShapeBuilder, arr0, s};
use noderun::{Element, Group, Op, Result, Transport};

use crate::{LINKS, job, pattern, sums};

const ALGORITHMS: [Algorithm; 7] =
    [Auto, Ring, Tree, RecursiveDoubling, HalvingDoubling, TwoLevel, Direct];

/// Runs `check` on 1 to 9 ranks over each link, with each length.
fn on_every_world(lengths: &[usize], check: impl Fn(&Group, usize) -> Result<()> + Sync) {
    for (link, ranks) in LINKS.into_iter().flat_map(|link| (1..=9).map(move |ranks| (link, ranks)))
    {
        let outcome = job(link).local(ranks, |node| {
            lengths.iter().try_for_each(|&len| check(&node.world(), len))?;
            node.finish()
        });
        outcome.unwrap_or_else(|error| panic!("{ranks} ranks over {link:?}: {error}"));
    }
}

#[test]
fn each_all_reduce_equals_the_reference() {
    on_every_world(&[0, 1, 5, 1001, 140_003], |world, len| {
        let (own, expected) = (pattern(world.rank(), len), sums(world.size(), len));
        for algorithm in ALGORITHMS {
            let mut values = own.clone();
            world.with_algorithm(algorithm).all_reduce(&mut values, Op::Sum)?;
            assert!(values == expected, "{algorithm}, {len} elements, {world:?}");
        }
        Ok(())
    });
}

#[test]
fn each_all_gather_broadcast_and_reduce_equals_the_reference() {
    on_every_world(&[0, 3, 20_001], |world, len| {
        let (me, size, root) = (world.rank(), world.size(), len % world.size());
        let all: Vec<Vec<f32>> = (0..size).map(|rank| pattern(rank, len)).collect();
        for group in [Auto, Ring, Tree, RecursiveDoubling, Direct]
            .map(|algorithm| world.with_algorithm(algorithm))
        {
            assert!(
                group.all_gather(&all[me])?
                    == Array::from_shape_vec((size, len), all.concat()).unwrap()
            );
            let varied = group.all_gather_varied(&all[me][..len * (me % 3) / 2])?;
            assert!(
                varied
                    .iter()
                    .enumerate()
                    .all(|(rank, part)| *part == all[rank][..len * (rank % 3) / 2])
            );
            let mut values = all[me].clone();
            group.reduce(&mut values, Op::Sum, root)?;
            assert!(values == if me == root { sums(size, len) } else { all[me].clone() });
            group.broadcast(&mut values, root)?;
            assert!(values == sums(size, len));
        }
        Ok(())
    });
}

#[test]
fn each_block_exchange_equals_the_reference() {
    on_every_world(&[0, 1, 9001], |world, block| {
        let (me, size, root) = (world.rank(), world.size(), world.size() / 2);
        let all: Vec<Vec<f32>> = (0..size).map(|rank| pattern(rank, block * size)).collect();
        let mine = me * block..(me + 1) * block;
        let expected: Vec<f32> =
            all.iter().flat_map(|theirs| &theirs[mine.clone()]).copied().collect();
        assert!(world.all_to_all(&all[me])? == expected);

        let mut share = vec![0.0; block];
        world.scatter(if me == root { &all[root][..] } else { &[] }, &mut share, root)?;
        assert!(share == all[root][mine]);
        let gathered = world.gather(&share, root)?.map(|array| array.into_raw_vec_and_offset().0);
        assert!(gathered.as_ref() == (me == root).then_some(&all[root]));

        let share = world.reduce_scatter(&pattern(me, block), Op::Sum)?;
        assert_eq!(share.len(), block / size + usize::from(me < block % size));
        assert!(world.all_gather_varied(&share)?.concat() == sums(size, block));
        Ok(())
    });
}

#[test]
fn sums_that_depend_on_their_order_have_the_same_bits_on_all_ranks_and_every_run() {
    for (link, ranks) in LINKS.into_iter().flat_map(|link| [2, 5, 8].map(|ranks| (link, ranks))) {
        let outcomes = job(link).local(ranks, |node| {
            let scale = |(index, value): (usize, f32)| {
                (value - 511.3) * 10f32.powi((index + 3 * node.rank()) as i32 % 17 - 8)
            };
            let own: Vec<f32> =
                pattern(node.rank(), 5003).into_iter().enumerate().map(scale).collect();
            let bits = |algorithm, run: usize| {
                std::thread::sleep(std::time::Duration::from_micros(
                    ((run * 7 + node.rank() * 13) % 5 * 200) as u64,
                ));
                let mut values = own.clone();
                node.world().with_algorithm(algorithm).all_reduce(&mut values, Op::Sum).unwrap();
                values.iter().map(|value| value.to_bits()).collect::<Vec<_>>()
            };
            Ok(ALGORITHMS.map(|algorithm| {
                let first = bits(algorithm, 0);
                assert!((1..20).all(|run| bits(algorithm, run) == first), "{algorithm}");
                first
            }))
        });
        let outcomes = outcomes.unwrap();
        assert!(outcomes.iter().all(|bits| *bits == outcomes[0]));
        assert!(
            ranks == 2 || outcomes[0][1] != outcomes[0][2],
            "these values must depend on the order"
        );
    }
}

#[test]
fn elements_are_paired_by_index_whatever_each_rank_s_layout() {
    let logical = |rank: usize| {
        Array2::from_shape_fn((3, 4), |(row, column)| (100 * rank + 10 * row + column) as i32)
    };
    let total = logical(0) + logical(1) + logical(2) + logical(3);
    let outcome = job(Transport::Auto).local(4, |node| {
        let (mut rows, mut columns, mut wide) =
            (Array2::zeros((3, 4)), Array2::zeros((3, 4).f()), Array2::from_elem((3, 8), -1));
        let mut view = match node.rank() {
            0 => rows.view_mut(),
            1 => columns.view_mut(),
            2 => rows.slice_mut(s![..;-1, ..]),
            _ => wide.slice_mut(s![.., ..;2]),
        };
        view.assign(&logical(node.rank()));
        let stacked = node.world().all_gather(&view)?;
        assert!(stacked.axis_iter(Axis(0)).enumerate().all(|(rank, layer)| layer == logical(rank)));
        node.world().all_reduce(&mut view, Op::Sum)?;
        assert_eq!(view, total);
        view.fill(0);
        view[[0, 1]] = node.rank() as i32;
        node.world().broadcast(&mut *view, 2)?;
        assert_eq!((view[[0, 1]], view.sum()), (2, 2));
        assert!(wide.slice(s![.., 1..;2]).iter().all(|&untouched| untouched == -1));
        assert_eq!(node.world().all_gather(&arr0(7u8))?.shape(), [4]);
        Ok(())
    });
    outcome.unwrap();
}

/// The results of sum, product, min, max and mean over `values`, one from each rank.
fn reduced<T: Element>(world: &Group, values: [T; 3]) -> [T; 5] {
    [Op::Sum, Op::Product, Op::Min, Op::Max, Op::Mean].map(|op| {
        let (own, mut all) = ([values[world.rank()]; 70], [values[world.rank()]; 70]);
        world.all_reduce(&mut all, op).unwrap();
        let share = world.reduce_scatter(&own, op).unwrap();
        assert!(all.iter().chain(&share).all(|&value| value == all[0]), "{op}");
        all[0]
    })
}

#[test]
fn every_type_and_operator_does_what_is_stated() {
    let outcome = job(Transport::Auto).local(3, |node| {
        let world = &node.world();
        assert_eq!(reduced(world, [1.5f64, -2.0, 8.0]), [7.5, -24.0, -2.0, 8.0, 2.5]);
        assert_eq!(reduced(world, [1.5f32, -2.0, 8.0]), [7.5, -24.0, -2.0, 8.0, 2.5]);
        assert_eq!(reduced(world, [-7i32, 2, 1]), [-4, -14, -7, 2, -1]);
        assert_eq!(reduced(world, [-7i128, 2, 1]), [-4, -14, -7, 2, -1]);
        // Sums and products wrap, and means do not.
        assert_eq!(reduced(world, [200u8, 100, 3]), [47, 96, 3, 200, 101]);
        assert_eq!(reduced(world, [u32::MAX; 3])[4], u32::MAX);
        assert_eq!(
            reduced(world, [u64::MAX; 3]),
            [u64::MAX - 2, u64::MAX, u64::MAX, u64::MAX, u64::MAX]
        );
        assert_eq!(reduced(world, [i64::MIN; 3])[4], i64::MIN);
        // Added in their own type, the small terms would vanish and the large ones overflow.
        assert_eq!(reduced(world, [256.0, 1.0, 1.0].map(bf16::from_f32))[0], bf16::from_f32(258.0));
        assert_eq!(reduced(world, [f16::MAX; 3])[4], f16::MAX);
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn fused_tensors_are_paired_by_name_across_windows_and_conversions() {
    let lengths = [0, 1, 300_001, 7, 0, 65_536, 2];
    for link in LINKS {
        let outcome = job(link).local(3, |node| {
            let mut tensors: Vec<(String, Vec<f32>)> = (0..)
                .zip(lengths)
                .map(|(index, len)| (format!("t{index}"), pattern(node.rank(), len)))
                .collect();
            tensors.rotate_left(node.rank());
            let narrow =
                |values: &[f32]| values.iter().map(|&value| value as i32).collect::<Vec<_>>();
            let mut whole: Vec<(String, Vec<i32>)> =
                tensors.iter().map(|(name, values)| (name.clone(), narrow(values))).collect();
            node.world().all_reduce_named(
                tensors.iter_mut().map(|(name, values)| (&*name, values)),
                Op::Sum,
            )?;
            node.world().all_reduce_named(
                whole.iter_mut().map(|(name, values)| (&*name, values)),
                Op::Mean,
            )?;
            for ((_, total), (_, mean)) in tensors.iter().zip(&whole) {
                assert!(*total == sums(3, total.len()));
                assert!(narrow(total).iter().map(|total| total / 3).eq(mean.iter().copied()));
            }
            Ok(())
        });
        outcome.unwrap();
    }
}

#[test]
fn scalars_and_values_are_combined_over_all_ranks() {
    let outcome = job(Transport::Auto).local(3, |node| {
        let (world, me) = (node.world(), node.rank());
        let values: &[f64] = [&[1.0, 2.0, 3.0][..], &[], &[10.0]][me];
        assert_eq!((world.sum(values)?, world.mean(values)?), (16.0, 4.0));
        assert_eq!(world.weighted_mean(&[[1.0, f64::NAN, 5.0][me]], &[[3.0, 0.0, 1.0][me]])?, 2.0);
        assert_eq!(world.all_gather_scalar(me as u64)?, [0, 1, 2]);

        let own = (me, "é".repeat(me * 1000));
        let all: Vec<_> = (0..3).map(|rank| (rank, "é".repeat(rank * 1000))).collect();
        assert_eq!(world.all_gather_value(&own)?, all);
        assert_eq!(world.gather_value(&own, 1)?, (me == 1).then_some(all.clone()));
        let mut value = own;
        world.broadcast_value(&mut value, 2)?;
        assert_eq!(value, all[2]);
        node.finish()
    });
    outcome.unwrap();
}
