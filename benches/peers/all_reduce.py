"""The Gloo side of compare.py: an in-place f32 sum of each size given, as `noderun bench` does."""

import json
import sys
from statistics import median
from time import perf_counter

import torch
from torch import distributed

BATCHES = 7
BATCH_SECONDS = 0.03
WARM_UP_CALLS = 2


def slowest_seconds_per_call(values: torch.Tensor, calls: int) -> float:
    distributed.barrier()
    begun = perf_counter()
    for _ in range(calls):
        distributed.all_reduce(values)
    slowest = torch.tensor((perf_counter() - begun) / calls, dtype=torch.float64)
    distributed.all_reduce(slowest, distributed.ReduceOp.MAX)
    return float(slowest)


def main() -> None:
    torch.set_num_threads(1)
    distributed.init_process_group(backend="gloo")
    for size in [int(word) for word in sys.argv[1:]]:
        values = torch.ones(size // 4, dtype=torch.float32)
        slowest_seconds_per_call(values, WARM_UP_CALLS)
        calls = 1 + int(BATCH_SECONDS / slowest_seconds_per_call(values, WARM_UP_CALLS))
        seconds = median([slowest_seconds_per_call(values, calls) for _ in range(BATCHES)])
        if distributed.get_rank() == 0:
            print(json.dumps({"bytes": size, "time_us": 1e6 * seconds}), flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
