//! The reduction kernels, on buffers that fit the first cache, the second, and none.

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};

// The kernels are private to the library, so their source is compiled in here.
#[path = "../src/collectives"]
#[allow(dead_code, unused_imports)]
mod collectives {
    pub mod element;
    pub mod kernels;
}

use collectives::element::{DType, Op};
use collectives::kernels::Reduction;
use noderun::Error;

const SIZES: [usize; 3] = [16 << 10, 256 << 10, 64 << 20];

fn kernels(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("kernels");
    for bytes in SIZES {
        // Words, so that the conversions find them aligned.
        let (mut ours, theirs) = (vec![0u64; bytes / 8], vec![0u64; bytes / 8]);
        let (ours, theirs): (&mut [u8], &[u8]) =
            (bytemuck::cast_slice_mut(&mut ours), bytemuck::cast_slice(&theirs));
        group.throughput(Throughput::Bytes(bytes as u64));
        let mut time = |name: String, kernel: fn(&mut [u8], &[u8]), theirs: &[u8]| {
            group.bench_function(BenchmarkId::new(name, bytes), |bencher| {
                bencher.iter(|| kernel(black_box(ours), black_box(theirs)))
            });
        };
        for (dtype, op) in [
            (DType::F32, Op::Sum),
            (DType::F32, Op::Max),
            (DType::F64, Op::Sum),
            (DType::I64, Op::Sum),
            (DType::U8, Op::Sum),
        ] {
            time(format!("{}-{op}", dtype.name()), Reduction::new(dtype, op).combine, theirs);
        }
        for dtype in [DType::F16, DType::Bf16] {
            if let Some((widen, _)) = Reduction::new(dtype, Op::Sum).convert {
                time(format!("{}-widen", dtype.name()), widen, &theirs[..bytes / 2]);
            }
        }
    }
}

criterion_group!(benches, kernels);
criterion_main!(benches);
