"""Verify two-rank jobs on gloo: the real job and the replay of both ranks, in turns.

python -m benchmarks.ranks [--seconds S] [NAME...]
"""

import argparse
import os
import sys
from pathlib import Path

import torchtwin

WORKLOADS = Path(__file__).with_name("emulation")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["ddp", "fsdp", "tensor_parallel", "pipeline"])
    parser.add_argument("--seconds", type=float, default=10)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    print("| Job | Operators replayed | Original | Error | Noise | Memory error |\n|---|--:|--:|--:|--:|--:|")
    for name in options.names:
        command = [*torchrun, WORKLOADS / f"{name}.py", "--compute", "cpu", "--steps", "100000"]
        result = torchtwin.verify(command, seconds=options.seconds)
        print(
            f"| {name} | {result.ops_replayed:,} of {result.ops_total:,} | {result.original_ms:.1f} ms "
            f"| {result.error_percent:+.1f}% | {result.noise_percent:.1f}% | {result.memory_error_percent:+.1f}% |",
            flush=True,
        )


if __name__ == "__main__":
    main()
