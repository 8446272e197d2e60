"""The fitted constants, each judged on whole models that were left out of its fit.

TORCHTWIN_DATA=... python -m benchmarks.cluster.held_out [CONSTANT...] [--sample N]

Each is the time of one stack's host for a kernel, but for DEVICE_SPREAD. vTrain's one-node runs all have a width of
1,024, and most are bound by the host, so they say more about one machine's CPU than about kernels. Its many-node runs
alone would put DEVICE_SPREAD higher. It is held to 1.5% to keep Korthikanti's 1T runs within 8%, so those are not
independent of it. TRANSFER_SHARE is assumed, from the SMs that NCCL's channels hold. Which kernels a trainer runs, and
where its host waits, was chosen with all the sets in view.
"""

import argparse
import os
import random
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.cluster.predictions import errors_of, predicted, summary
from benchmarks.cluster.runs import SETS

# The values at which each is simulated, and the sets that it is fitted on.
FITS = {
    "megatron": ((100, 140, 180, 220), ("simumax", "dgxc", "bridge")),
    "megatron-eager": ((60, 72, 84), ("single",)),
    "nanotron": ((130, 165, 200), ("nanotron",)),
    "spread": ((0.0, 0.04), ("multi",)),
}


def errors_at(constant, value, runs):
    if constant != "spread":
        runs = [
            run._replace(flags=run.flags | {"host_us": value * (not run.flags.get("cuda_graphs"))})
            for run in runs
        ]
        return errors_of(runs, predicted(runs))
    with mock.patch("torchtwin.estimator.friction.DEVICE_SPREAD", value):
        return errors_of(runs, predicted(runs))


def fit(constant, sample):
    values, names = FITS[constant]
    found = [(name, run) for name in names for run in SETS[name](Path(os.environ["TORCHTWIN_DATA"]))]
    sets, runs = zip(*random.Random(0).sample(found, min(sample, len(found))), strict=True)
    # A step is nearly linear in the constant between the values.
    grid, simulated = (
        np.linspace(values[0], values[-1], 41),
        [errors_at(constant, each, runs) for each in values],
    )
    errors = np.array([np.interp(grid, values, own) for own in zip(*simulated, strict=True)])
    models = np.array([run.model for run in runs])
    chosen = {model: np.abs(errors[models != model]).mean(axis=0).argmin() for model in np.unique(models)}
    fits = grid[list(chosen.values())]
    best = grid[np.abs(errors).mean(axis=0).argmin()]
    print(f"{constant}: {best:.3g} on all; from {fits.min():.3g} to {fits.max():.3g} with a model left out")
    left_out = np.array([row[chosen[model]] for row, model in zip(errors, models, strict=True)])
    for name in names:
        print(f"  {name:12}{summary(left_out[np.array(sets) == name].tolist())}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "constants", nargs="*", metavar="CONSTANT", help=f"of {', '.join(FITS)} (default: all)"
    )
    parser.add_argument("--sample", type=int, default=10_000, metavar="N")
    options = parser.parse_args()
    for constant in options.constants or FITS:
        fit(constant, options.sample)


if __name__ == "__main__":
    main()
