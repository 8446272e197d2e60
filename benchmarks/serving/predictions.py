"""What `serving` says of measured runs, with any constants."""

import multiprocessing
import os
from collections import defaultdict
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np

import torchtwin
from torchtwin.models import read_model
from torchtwin.planning.passes.pieces import size_of
from torchtwin.planning.serving.engines import Fitted
from torchtwin.planning.serving.prices import BatchPrices

FIGURES = ("tpot_ms", "ttft_ms", "power_w", "energy_per_token_j", "output_tokens_per_s")


@cache
def architecture(config):
    """Checkpoints of one architecture, in whatever dtype, count as one model."""
    return replace(read_model(config), quantization=None)


def kind_of(run):
    return "experts" if architecture(run.config).experts else "dense"


def ratios(jobs):
    """For each run with its list of constants: a row for each of those, of FIGURES over what was measured.

    Runs of one layout are worked out together, so that they share their prices.
    """
    layouts = defaultdict(list)
    for number, (run, _) in enumerate(jobs):
        flags = {name: run.flags[name] for name in ("target", "engine", "dtype", "tp", "ep_size")}
        layouts[run.config, *flags.values()].append(number)
    groups = sorted(layouts.values(), key=len, reverse=True)
    with multiprocessing.Pool(len(os.sched_getaffinity(0))) as pool:
        found = pool.map(
            _of_one_layout, [[jobs[number] for number in group] for group in groups], chunksize=1
        )
    by_number = {
        number: row
        for group, rows in zip(groups, found, strict=True)
        for number, row in zip(group, rows, strict=True)
    }
    return np.array([by_number[number] for number in range(len(jobs))])


def _of_one_layout(jobs):
    prices, found = {}, []

    def shared(passes, machine):
        return prices.get(passes.layout) or prices.setdefault(passes.layout, BatchPrices(passes, machine))

    idle = set()  # Kernels' constants that have been seen to change nothing here.
    sized = mock.patch("torchtwin.api.serving.size_of", cache(size_of))
    with mock.patch("torchtwin.planning.serving.replica.BatchPrices", shared), sized:
        for run, tunings in jobs:
            own = [each[run.flags["engine"]] for each in tunings]
            rows = [_ratios(run, own[0])]
            for tuning in own[1:]:
                key = tuning, run.source, run.details.get("max_batch_tokens")
                rows.append(rows[0] if key in idle else _ratios(run, tuning))
                if tuning.host == own[0].host and np.array_equal(rows[-1], rows[0], equal_nan=True):
                    idle.add(key)
            found.append(rows)
    return found


def _ratios(run, tuning):
    with mock.patch(
        "torchtwin.planning.serving.engines.shipped", lambda: Fitted({run.flags["engine"]: tuning})
    ):
        (row,) = torchtwin.serving(run.config, **run.flags, **run.details).layouts
    return [(getattr(row, name) or np.nan) / run.measured.get(name, np.nan) for name in FIGURES]
