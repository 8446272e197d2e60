"""Two costs that a kernel timed alone does not show. A trace's kernel times already hold both.

benchmarks/cluster/held_out.py says where the constants come from.
"""

from statistics import NormalDist

import numpy as np

from torchtwin.twin import Floats, Ints

DEVICE_SPREAD = 0.015
"""The standard deviation of the speed of like GPUs."""
TRANSFER_SHARE = 0.2
"""The share of a GPU's SMs and memory bandwidth that a collective takes while it is under way."""


def lag_of_slowest(devices: int) -> float:
    """How much longer than the mean the slowest of some GPUs takes. It sets the pace of them all."""
    return DEVICE_SPREAD * largest_of(devices)


def largest_of(draws: int) -> float:
    """The expected largest of several draws from the standard normal distribution, as Blom approximates it."""
    return NormalDist().inv_cdf((draws - 0.375) / (draws + 0.25))


def slowed_by_transfers(kernel_us: Floats, opened: Ints, closed: Ints, transfer_us: Floats) -> Floats:
    """The kernels' times, when collectives run beside those between the ops that start and await them."""
    done = np.cumsum(np.append(kernel_us, 0.0))
    if not len(opened):
        return kernel_us
    # On an axis of kernel time, a transfer covers the work that gets done in its time. They queue up.
    spans = transfer_us * (1 - TRANSFER_SHARE)
    spans = np.minimum(spans, done[closed] - done[opened])
    queued = np.cumsum(spans)
    stops = queued + np.maximum.accumulate(done[opened] - (queued - spans))
    edges = np.stack([stops - spans, stops], axis=1).ravel()
    covered = np.interp(done[:-1], edges, np.stack([queued - spans, queued], axis=1).ravel())
    return np.asarray(
        kernel_us + np.diff(covered, prepend=0.0).clip(0) * TRANSFER_SHARE / (1 - TRANSFER_SHARE)
    )
