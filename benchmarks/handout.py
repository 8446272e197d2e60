"""Does a generated benchmark take as long as `replay`, and does a long replay drift?

python -m benchmarks.handout [--python PYTHON] [--drift] [NAME...]

`generate` times each benchmark in turns with the replay. PYTHON also runs it by itself, in turns with `replay`:
give that of an environment with only torch in it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import psutil

import torchtwin
from torchtwin.replayer.options import ReplayOptions
from torchtwin.replayer.single import prepared
from torchtwin.twin import file

SCRIPTS = Path(__file__).with_name("fidelity") / "scripts"


def step_ms(*command):
    done = subprocess.run([*command, "--json", "--iterations", "20"], capture_output=True, check=True)
    return json.loads(done.stdout)["step_ms"]


def drift(path, iterations=200):
    """The change in time and in resident memory. An old replay runs in turns with a new one."""
    twin = file.load(path)
    with prepared(twin.ranks[0].typical_step, twin.environment, ReplayOptions()) as replica:
        old = replica.benchmark()
        old.warm_up()
        old.run(10)
        resident = psutil.Process().memory_info().rss
        old.run(iterations)
        grown = psutil.Process().memory_info().rss / resident
        new = replica.benchmark()
        new.warm_up()
        return median(old.run(2)[1] / new.run(2)[1] for _ in range(15)) - 1, grown - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["mlp", "host_bound"])
    parser.add_argument("--python")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--drift", action="store_true")
    options = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder:
            twin, benchmark = Path(folder, "job.twin"), Path(folder, "out", "benchmark.py")
            torchtwin.capture([sys.executable, SCRIPTS / f"{name}.py"], twin, skip=3)
            made = torchtwin.generate(twin, benchmark.parent, anonymize=True, seconds=options.seconds)
            words = (
                f"{name}: anonymous {made.benchmark_ms / made.replay_ms - 1:+.1%} ± {made.noise_percent:.1f}%"
            )
            if options.python:
                replay = (sys.executable, "-m", "torchtwin", "replay", twin)
                ratio = median(step_ms(options.python, benchmark) / step_ms(*replay) for _ in range(3))
                words += f", by itself {ratio - 1:+.1%}"
            if options.drift:
                words += ", after 200 steps: time {:+.1%}, resident memory {:+.1%}".format(*drift(twin))
            print(words, flush=True)


if __name__ == "__main__":
    main()
