"""The two fitted constants, each judged on runs that were left out of its fit.

TORCHTWIN_DATA=... python -m benchmarks.cluster.held_out [host|spread] [--sample N]

HOST_FACTOR was fitted on 100 one-node runs. Those all have a width of 1,024, and most are bound by the host, so
they say more about one machine's CPU than about kernels. The many-node runs alone would put DEVICE_SPREAD at 2.5%.
It is held to 1.5% to keep Korthikanti's 1T runs within 8%, so those are not independent of it. TRANSFER_SHARE is
assumed, from the SMs that NCCL's channels hold. Where the host waits was chosen with all three sets in view.
"""

import argparse
import os
import random
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.cluster.__main__ import predict_ms, summary
from benchmarks.cluster.runs import SETS, write_clusters

# The constant, the values at which it is simulated, the set that it is fitted on, and what is left out in turn.
FITS = {
    "host": ("torchtwin.api.plan.HOST_FACTOR", (2.1, 2.4, 2.7), "single", ("tp", "pp", "micro_batch")),
    "spread": (
        "torchtwin.estimator.friction.DEVICE_SPREAD",
        (0.0, 0.04),
        "multi",
        ("model", "tp", "pp"),
    ),
}


def errors_over(constant, values, runs, folder):
    """A fine grid of the constant, and each run's error in percent along it. Steps are nearly linear in it."""
    simulated = []
    for value in values:
        with mock.patch(constant, value):
            simulated.append([100 * (predict_ms(run, folder) / run.measured_ms - 1) for run in runs])
    grid = np.linspace(values[0], values[-1], 41)
    return grid, np.array([np.interp(grid, values, errors) for errors in zip(*simulated, strict=True)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("constant", choices=FITS)
    parser.add_argument("--sample", type=int, metavar="N")
    options = parser.parse_args()
    constant, values, name, splits = FITS[options.constant]
    everything = list(SETS[name](Path(os.environ["TORCHTWIN_DATA"])))
    runs = random.Random(0).sample(everything, min(options.sample or len(everything), len(everything)))
    with tempfile.TemporaryDirectory() as folder:
        write_clusters(Path(folder))
        grid, errors = errors_over(constant, values, runs, Path(folder))
    best = np.abs(errors).mean(axis=0).argmin()
    print(f"{name}: {len(runs)} of {len(everything)} runs")
    print(f"  at {grid[0]:<22.3g}{summary(errors[:, 0].tolist())}")
    print(f"  fitted on all: {grid[best]:<10.3g}{summary(errors[:, best].tolist())}")
    for split in splits:
        parts = np.array([run.model if split == "model" else run.flags[split] for run in runs])
        chosen = {part: np.abs(errors[parts != part]).mean(axis=0).argmin() for part in np.unique(parts)}
        left_out = [row[chosen[part]] for row, part in zip(errors, parts, strict=True)]
        fits = ", ".join(f"{grid[at]:.3g}" for at in chosen.values())
        print(f"  leaving out {split:13}{summary(left_out)}  (fits: {fits})")


if __name__ == "__main__":
    main()
