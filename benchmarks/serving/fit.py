"""The fit of the engines' constants.

Every constant is nudged, to see how a sample of the runs depends on it. Steps of robust least squares follow, with
each constant held near its default, and an engine's near the other engines'.
"""

import random
from collections import Counter

import msgspec
import numpy as np
from scipy.optimize import least_squares

from benchmarks.serving.predictions import FIGURES, architecture, kind_of, ratios
from torchtwin.planning.serving.engines import ENGINES, Host, Kernels, Tuning

NAMES = (*Host.__struct_fields__, *Kernels.__struct_fields__)
WEIGHTS = np.array([1.0, 0.6, 0.7, 0.45, 0.0])
"""Of FIGURES. Throughput follows from power and energy."""
NUDGE, LONGEST_STEP, OUTLIER = 0.2, 0.6, 0.05
# Moving a constant by a factor of e costs as much as this mean error. Counts and the host's times are known least.
LOOSE = np.array([name in Host.__struct_fields__ or name.endswith(("_kernels", "_passes")) for name in NAMES])
SHARED_STIFFNESS, OWN_STIFFNESS = np.where(LOOSE, 0.0007, 0.01), np.where(LOOSE, 0.0015, 0.02)
FLOORS = np.log([0.9 if name.endswith(("_slowdown", "_reading")) else 1e-9 for name in NAMES])
"""Or the fit would let one kind of kernel beat the hardware, to make up for another."""
SAMPLED = 40
"""Of each model's runs in one source with one engine."""


def logs_of(tunings):
    """A row for each engine."""
    return np.log(
        [
            [*msgspec.structs.astuple(tunings[name].host), *msgspec.structs.astuple(tunings[name].kernels)]
            for name in ENGINES
        ]
    )


def tunings_of(logs):
    rows, split = (
        ([float(f"{each:.3g}") for each in row] for row in np.exp(logs)),
        len(Host.__struct_fields__),
    )
    return {
        name: Tuning(Host(*row[:split]), Kernels(*row[split:]))
        for name, row in zip(ENGINES, rows, strict=True)
    }


def group_of(run):
    return run.source, architecture(run.config), run.flags["engine"]


def sample(runs):
    groups = {}
    for run in runs:
        if not run.note and run.flags["concurrency"] <= 1024:
            groups.setdefault(group_of(run), []).append(run)
    return [run for own in groups.values() for run in random.Random(0).sample(own, min(len(own), SAMPLED))]


class Linearised:
    """A sample's errors near some constants. Each run counts for as many as it was drawn from."""

    def __init__(self, everything, logs):
        runs = sample(everything)
        whole, sampled = (
            Counter(group_of(run) for run in each if not run.note) for each in (everything, runs)
        )
        self.weights = np.array([whole[group_of(run)] / sampled[group_of(run)] for run in runs])
        nudged = [tunings_of(logs + NUDGE * each) for each in np.eye(len(NAMES))]
        found = np.log(ratios([(run, [tunings_of(logs), *nudged]) for run in runs]))
        self.runs, self.logs, self.errors = runs, logs, found[:, 0]
        self.slopes = np.nan_to_num(found[:, 1:] - found[:, :1]) / NUDGE
        self.engine = np.array([list(ENGINES).index(run.flags["engine"]) for run in runs])

    def move_to(self, logs):
        self.logs, self.errors = logs, np.log(ratios([(run, [tunings_of(logs)]) for run in self.runs]))[:, 0]

    def best(self, keeps=lambda run: True):
        """On the runs that are kept."""
        own = self.weights * list(map(keeps, self.runs))
        weights = own[:, None] * ~np.isnan(self.errors)
        weights *= WEIGHTS / np.maximum(weights.sum(axis=0), 1e-9)
        rows, columns = np.nonzero(weights)
        slopes = np.zeros((len(rows), *self.logs.shape))
        slopes[np.arange(len(rows)), self.engine[rows]] = self.slopes[rows, :, columns]
        slopes, errors, usual = (
            slopes.reshape(len(rows), -1),
            self.errors[rows, columns],
            logs_of(dict.fromkeys(ENGINES, Tuning())),
        )

        def residuals(step):
            moved = np.expm1(errors + slopes @ step)
            # Its square grows as the error does, once that is past OUTLIER.
            robust = np.sign(moved) * np.sqrt(weights[rows, columns] * (np.hypot(moved, OUTLIER) - OUTLIER))
            away = self.logs + step.reshape(self.logs.shape) - usual
            shared = away.mean(axis=0)
            return np.concatenate(
                [robust, shared * SHARED_STIFFNESS**0.5, ((away - shared) * OWN_STIFFNESS**0.5).ravel()]
            )

        lowest = np.clip(FLOORS - self.logs, -LONGEST_STEP, -1e-6).ravel()
        step = least_squares(residuals, np.zeros(self.logs.size), bounds=(lowest, LONGEST_STEP), ftol=1e-4).x
        return self.logs + step.reshape(self.logs.shape)

    def left_out(self, runs, key):
        """The runs' ratios, each with constants that were fitted without all runs of its key."""
        folds = {
            held: tunings_of(self.best(lambda run, held=held: key(run) != held))
            for held in set(map(key, runs))
        }
        return ratios([(run, [folds[key(run)]]) for run in runs])[:, 0]


def model_of(run):
    return architecture(run.config)


def bands_of(runs, found):
    bands = {}
    for kind in ("dense", "experts"):
        own = found[[kind_of(run) == kind and not run.note for run in runs]]
        lows, highs = np.nanpercentile(1 / own, (10, 90), axis=0).round(3).tolist()
        bands[kind] = {
            name: (min(low, 1), max(high, 1)) for name, low, high in zip(FIGURES, lows, highs, strict=True)
        }
    return bands
