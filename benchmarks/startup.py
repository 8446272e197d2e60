"""How soon the command line answers.

    python -m benchmarks.startup

Each figure is the median wall time of a fresh process, with its modules already compiled. Exits with status 1 if any
help takes over 0.3 s.
"""

import statistics
import subprocess
import sys
import time

from torchtwin.cli.commands import COMMANDS

MOST_SECONDS, RUNS = 0.3, 5


def seconds(*words):
    times = []
    for _ in range(RUNS):
        started = time.perf_counter()
        subprocess.run([sys.executable, *words], check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def main():
    paths = [tuple(command.words) for command in COMMANDS]
    times = {path: seconds("-m", "torchtwin", *path, "--help") for path in [(), *paths]}
    slowest = max(paths, key=times.get)
    title = f"the slowest, {' '.join(slowest)} --help"
    print(f"{'Python alone':40}{seconds('-c', 'pass'):.3f} s")
    print(f"{'torchtwin --help':40}{times[()]:.3f} s")
    print(f"{title:40}{times[slowest]:.3f} s")
    sys.exit(int(max(times.values()) > MOST_SECONDS))


if __name__ == "__main__":
    main()
