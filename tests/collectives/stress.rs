//! Many calls, and huge ones.

use std::time::Duration;

use noderun::{Algorithm, Op};

use crate::{LINKS, job};

#[test]
fn ten_thousand_calls_under_random_pauses_never_cross() {
    for link in LINKS {
        let outcome = job(link).local(3, |node| {
            let groups = [Algorithm::Auto, Algorithm::Ring, Algorithm::Tree]
                .map(|algorithm| node.world().with_algorithm(algorithm));
            for call in 0..10_000u64 {
                let random =
                    |salt: u64| (call << 8 | salt).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
                if random(node.rank() as u64) % 100 == 0 {
                    // Some are long enough to put the others to sleep.
                    std::thread::sleep(Duration::from_micros(random(9) % 3000));
                }
                let len = random(7) % (2 << (random(8) % 12));
                let mut values: Vec<u64> =
                    (0..len).map(|index| (call << 20 | index) + node.rank() as u64).collect();
                groups[call as usize % 3].all_reduce(&mut values, Op::Sum)?;
                assert!(
                    values.into_iter().eq((0..len).map(|index| 3 * (call << 20 | index) + 3)),
                    "call {call} over {link:?}"
                );
            }
            node.finish()
        });
        outcome.unwrap();
    }
}

#[test]
#[ignore = "needs 9 GiB of memory"]
fn buffers_past_two_and_four_gibibytes_arrive_whole() {
    const PERIOD: usize = 65_521;
    let cycle =
        |offset: u8| (0..PERIOD).map(|index| (index % 251) as u8 / 2 + offset).collect::<Vec<u8>>();
    let outcome = job(LINKS[0]).local(2, |node| {
        let (own, sum) = (
            cycle(node.rank() as u8),
            cycle(0).iter().map(|value| 2 * value + 1).collect::<Vec<u8>>(),
        );
        let mut bytes = vec![0u8; (1 << 32) + 1];
        for len in [(1 << 31) + 1, (1 << 32) + 1] {
            let bytes = &mut bytes[..len];
            for chunk in bytes.chunks_mut(PERIOD) {
                chunk.copy_from_slice(&own[..chunk.len()]);
            }
            node.world().all_reduce(bytes, Op::Sum)?;
            assert!(bytes.chunks(PERIOD).all(|chunk| *chunk == sum[..chunk.len()]));
        }
        if node.rank() == 1 {
            bytes.fill(0);
        }
        node.world().broadcast(&mut bytes, 0)?;
        assert!(bytes.chunks(PERIOD).all(|chunk| *chunk == sum[..chunk.len()]));
        Ok(())
    });
    outcome.unwrap();
}
