//! Subgroups, messages and non-blocking calls.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use noderun::{Op, Transport};

use crate::support::eventually;
use crate::{LINKS, job, pattern, sums};

#[test]
fn calls_on_different_groups_run_at_once_from_different_threads() {
    for link in LINKS {
        let outcome = job(link).local(6, |node| {
            let world = node.world();
            let groups = [
                world.split(node.rank() / 3)?,
                world.split(node.rank() % 3)?,
                world.subgroup(&[5, 4, 3, 2, 1, 0])?,
                world,
            ];
            assert_eq!(groups[1].members(), [node.rank() % 3, node.rank() % 3 + 3]);
            assert_eq!(groups[2].rank(), 5 - node.rank());
            std::thread::scope(|scope| {
                for group in &groups {
                    scope.spawn(move || {
                        for len in [1, 50_000, 300, 9] {
                            let mut values = pattern(group.rank(), len);
                            group.all_reduce(&mut values, Op::Sum).unwrap();
                            assert!(values == sums(group.size(), len));
                        }
                    });
                }
            });
            Ok(())
        });
        outcome.unwrap();
    }
}

#[test]
fn only_its_members_create_a_subgroup_and_dropping_it_frees_it() {
    // Over shared memory, more than a rank may have at once.
    for (link, count) in LINKS.into_iter().zip([4200, 100]) {
        let outcome = job(link).local(3, |node| {
            // In batches, so that rank 1's deadline does not limit how long all of them may take.
            for _ in 0..count / 100 {
                for _ in (0..100).filter(|_| node.rank() != 1) {
                    assert_eq!(node.world().subgroup(&[2, 0])?.sum(&[1.0])?, 2.0);
                }
                node.world().barrier()?;
            }
            Ok(())
        });
        outcome.unwrap();
    }
}

#[test]
fn a_group_that_nobody_reads_does_not_block_another() {
    for link in LINKS {
        let outcome = job(link).local(2, |node| {
            let (world, len) = (node.world(), 6_000_000);
            let other = world.subgroup(&[0, 1])?;
            let sending = (node.rank() == 0).then(|| other.start_broadcast(pattern(0, len), 0));
            // The reader is slow: the sender has filled the link long before it comes.
            for _ in 0..30 {
                std::thread::sleep(Duration::from_millis(10));
                world.barrier()?;
            }
            let received =
                sending.unwrap_or_else(|| other.start_broadcast(vec![0.0; len], 0)).wait()?;
            assert!(received == pattern(0, len));
            Ok(())
        });
        outcome.unwrap();
    }
}

#[test]
fn messages_are_matched_by_tag_and_keep_their_order_within_one() {
    for link in LINKS {
        let outcome = job(link).local(2, |node| {
            let world = node.world();
            if node.rank() == 1 {
                for (tag, value) in [(7, 1u32), (9, 2), (7, 3), (8, 4)] {
                    world.send(&vec![value; 100_000], 0, tag)?;
                }
                return node.finish();
            }
            let mut buffer = vec![0u32; 100_000];
            let refused = world.receive(&mut buffer[1..], 1, 8).unwrap_err().to_string();
            assert!(refused.contains("400000 bytes, and this buffer 399996"), "{refused}");
            for (tag, value) in [(8, 4), (7, 1), (7, 3), (9, 2)] {
                world.receive(&mut buffer, 1, tag)?;
                assert!(buffer.iter().all(|&received| received == value));
            }
            node.finish()
        });
        outcome.unwrap();
    }
}

#[test]
fn two_ranks_swap_large_buffers_with_a_started_send() {
    let outcome = job(Transport::Auto).local(2, |node| {
        let (world, me, len) = (node.world(), node.rank(), 2_000_000);
        let sending = world.start(move |world| world.send(&pattern(me, len), 1 - me, 0));
        let mut received = vec![0.0; len];
        world.receive(&mut received, 1 - me, 0)?;
        assert!(received == pattern(1 - me, len));
        sending.wait()
    });
    outcome.unwrap();
}

#[test]
fn started_calls_end_without_being_waited_for_and_keep_their_order() {
    let outcome = job(Transport::Auto).local(3, |node| {
        let world = node.world();
        let pending: Vec<_> = (1..20)
            .map(|step| world.start_all_reduce(pattern(node.rank(), step * 9000), Op::Sum))
            .collect();
        if node.rank() == 0 {
            eventually("the calls end by themselves", Duration::from_secs(60), || {
                pending.iter().all(|call| call.is_finished()).then_some(())
            });
        }
        world.barrier()?;
        for (step, call) in (1..).zip(pending) {
            assert!(call.is_finished() && call.wait()? == sums(3, step * 9000));
        }
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn a_started_call_may_start_another_and_wait_for_it() {
    let outcome = job(Transport::Auto).local(2, |node| {
        let outer = node.world().start(|world| world.start_all_reduce([1u32], Op::Sum).wait());
        eventually("both end", Duration::from_secs(60), || outer.is_finished().then_some(()));
        outer.wait()
    });
    assert_eq!(outcome.unwrap(), [[2]; 2]);
}

#[test]
fn a_barrier_lets_nobody_through_before_all_have_come() {
    let arrived = AtomicUsize::new(0);
    let outcome = job(Transport::Auto).local(5, |node| {
        std::thread::sleep(Duration::from_millis(20 * node.rank() as u64));
        arrived.fetch_add(1, Ordering::SeqCst);
        node.world().barrier()?;
        Ok(arrived.load(Ordering::SeqCst))
    });
    assert_eq!(outcome.unwrap(), [5; 5]);
}

#[test]
fn all_of_it_works_inside_a_tokio_program() {
    let outcome = job(Transport::Quic).local(2, |node| {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(async {
            noderun::Node::builder().join()?.finish()?;
            let awaited = node.world().start_all_reduce(vec![1u32], Op::Sum).await?;
            let blocked = node.world().sum(&[1.0])?;
            node.finish().map(|()| (awaited[0], blocked))
        })
    });
    assert_eq!(outcome.unwrap(), [(2, 2.0); 2]);
}
