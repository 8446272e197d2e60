"""How long `serving` takes as a whole command, and how that grows with a file of arrivals.

TORCHTWIN_DATA=... python -m benchmarks.serving.speed
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

DENSE, EXPERTS = "meta-llama--Llama-3.3-70B-Instruct", "deepseek-ai--DeepSeek-R1"
LENGTHS = "--input-len 1024 --output-len 1024"
CASES = {
    "one layout, 70B": (DENSE, f"--target h100-sxm --gpus 4 --tp 4 --concurrency 64 {LENGTHS}"),
    "one layout, 671B": (EXPERTS, f"--target b200 --gpus 8 --tp 8 --ep --concurrency 512 {LENGTHS}"),
    "one layout at a rate, 70B": (DENSE, f"--target h100-sxm --gpus 4 --tp 4 --rate 2 {LENGTHS}"),
    "a search, 70B": (DENSE, f"--target h100-sxm --gpus 8 --max-tpot 30 --max-ttft 1000 {LENGTHS}"),
    "a search of three targets for a rate, 671B": (
        EXPERTS,
        f"--target h200,b200,b300 --rate 100 --max-tpot 50 {LENGTHS}",
    ),
    "a search of clocks, 671B": (EXPERTS, f"--target b200 --objective energy --max-tpot 50 {LENGTHS}"),
}


def timed(model, flags):
    """Its seconds, and its peak memory in MB."""
    config = Path(os.environ["TORCHTWIN_DATA"], "model_configs", f"{model}.json")
    began, command = (
        time.monotonic(),
        [sys.executable, "-m", "torchtwin", "serving", config, "--json", *flags.split()],
    )
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{flags} failed")
    return time.monotonic() - began, usage.ru_maxrss / 1000


def main():
    for name, case in CASES.items():
        print(f"{name}: {statistics.median(timed(*case)[0] for _ in range(3)):.2f} s", flush=True)
    chance = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        for count in (10_000, 100_000, 1_000_000):
            columns = (
                chance.exponential(1 / 4, count).cumsum(),
                *(1 + chance.gamma(2, mean / 2, count) for mean in (1000, 250)),
            )
            np.savetxt(
                path := f"{folder}/{count}.csv",
                np.transpose(columns),
                "%.3f,%d,%d",
                header="arrival_s,input_len,output_len",
                comments="",
            )
            seconds, megabytes = timed(DENSE, f"--target h100-sxm --gpus 4 --tp 4 --arrivals {path}")
            print(f"{count:,} requests: {seconds:.1f} s, {megabytes:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
