"""A PyTorch job that leaves a trace for `noderun --profile`.

noderun -n 2 --profile python examples/profiled_torch.py --slow-rank 1
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch.profiler import profile, record_function, schedule, tensorboard_trace_handler

STEPS = 24
LOAD_SECONDS = 0.05


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--slow-rank", type=int, help="this rank loads data more slowly"
    )
    parser.add_argument("--slowdown", type=float, default=1.22, help="by this factor")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    slowdown = options.slowdown if dist.get_rank() == options.slow_rank else 1.0
    network = torch.nn.Sequential(
        torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10)
    )
    model = torch.nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    with profile(
        schedule=schedule(wait=1, warmup=3, active=STEPS - 4, repeat=1),
        on_trace_ready=tensorboard_trace_handler(os.environ["NODERUN_PROFILE_DIR"]),
    ) as profiler:
        for _ in range(STEPS):
            with record_function("load"):
                time.sleep(LOAD_SECONDS * slowdown)
                inputs, labels = torch.randn(32, 64), torch.randint(10, (32,))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            profiler.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
