"""Splitting a step's time into operators and the script's own work between them, as if unprofiled."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from torchtwin.recorder.profiled import Measurement
from torchtwin.recorder.tape import Entry, Tape
from torchtwin.replayer.probes.overheads import EVENT_COST_RANGE, USUAL_EVENT_COST, Overheads
from torchtwin.twin import Floats, HostTimes
from torchtwin.twin.timings import trimmed_mean

_LONG_OP_US = 200
"""Beside an op this long, the recorder's own effect on its time is small."""
_LEAST_OWN_SHARE = 0.1
"""Of a profiled time. On a busy machine the overhead can be measured as more than all of it."""
_LARGE_BLOCK_BYTES = 1 << 17
_RELEASE_RANGE = 8
_INSIDE_SHARE, _MOST_UNITS_OUTSIDE = 0.25, 100
"""Of a small call as the recorder times it, what a profile finds inside the operator."""


class Slowdown(NamedTuple):
    """How much longer profiled steps took than plain ones."""

    us: float
    error_us: float


def host_times(
    entries: Sequence[Entry],
    measurements: Sequence[Measurement],
    released_bytes: Floats,
    overheads: Overheads,
    *,
    slowdown: Slowdown | None,
    same_shapes: bool,
    step_ms: float | None,
    slowness: float = 1.0,
    fresh_bytes: float = 0.0,
) -> HostTimes:
    """`slowdown` is None where profiled and plain steps cannot be compared.

    `slowness` is that of the host in plain steps against profiled ones. `fresh_bytes` are what a profiled step
    took from the system, and so also gave back.
    """
    rough = np.array([entry.elapsed_us for entry in entries])
    if not measurements:
        return HostTimes(np.cumsum(rough) - rough, rough, np.full(len(entries), np.nan))
    first = measurements[0]
    event_us = _event_cost(overheads.event_us, slowdown, first)
    # Where gloo's threads share the cores they cause most stray delays, and they will in a replay too.
    with_delays = not any(entry.call.collective for entry in entries)
    own = [
        np.maximum(each.duration_us - event_us * each.events_inside, _LEAST_OWN_SHARE * each.duration_us)
        for each in measurements
    ]
    durations = _typical(own, True)[:-1]
    gaps = _typical([each.gap_us - event_us * each.events_before for each in measurements], with_delays)
    gaps = _without_debts(gaps)
    total_us = float(gaps.sum() + np.nansum(durations))
    gaps = _without_releases(gaps, released_bytes, fresh_bytes, overheads.release_us_per_byte)
    if step_ms is not None and slowdown is not None and with_delays and total_us:
        # The few profiled steps tell the shares, and the many plain ones the length.
        scale = step_ms * 1000 / total_us
        gaps, durations = gaps * scale, durations * scale
    elif (
        step_ms is not None and gaps.sum() * slowness > step_ms * 1000
    ):  # the profiled steps were interrupted
        gaps *= step_ms * 1000 / total_us
    else:
        gaps *= slowness
    untimed = np.isnan(durations) if same_shapes else np.isnan(durations) | (rough > _LONG_OP_US)
    durations = np.where(untimed, rough, durations)
    return HostTimes(first.start_us, durations, gaps[:-1], float(gaps[-1]))


def unprofiled_times(tape: Tape, step_ms: float, unit_us: float) -> HostTimes:
    """From the recorder's own clock. What a plain step takes beyond its operators is the script's work."""
    recorded_unit_us = trimmed_mean(tape.units_us or [unit_us])
    elapsed = np.array([entry.elapsed_us for entry in tape.entries]) / recorded_unit_us
    durations = np.maximum(elapsed * _INSIDE_SHARE, elapsed - _MOST_UNITS_OUTSIDE) * unit_us
    durations *= min(step_ms * 1000 / durations.sum(), 1)
    own_us = step_ms * 1000 - durations.sum()
    gaps = np.array([entry.stall_us for entry in tape.entries])
    gaps *= min(own_us / (gaps.sum() or 1), 1)
    gaps += max(own_us - gaps.sum(), 0) / len(gaps)
    return HostTimes(np.cumsum(gaps + durations) - durations, durations, gaps)


def _event_cost(tight_loop_us: float, slowdown: Slowdown | None, measurement: Measurement) -> float:
    """In a host-bound step the slowdown tells it well. In any other it is mostly noise, and counts for little."""
    usual = tight_loop_us * USUAL_EVENT_COST
    if slowdown is None or not usual:
        return usual
    events = float(measurement.events_inside.sum() + measurement.events_before.sum())
    trust = 1 / (1 + (slowdown.error_us / events / (usual / 4)) ** 2)
    low, high = (tight_loop_us * factor for factor in EVENT_COST_RANGE)
    return min(max(usual + trust * (slowdown.us / events - usual), low), high)


def _typical(samples: list[Floats], with_delays: bool) -> Floats:
    """The median of each. Delays that strike here and there are kept by scaling to the median total."""
    stacked = np.array(samples)
    timed = ~np.isnan(stacked).all(axis=0)
    medians = np.full(stacked.shape[1], np.nan)
    medians[timed] = np.nanmedian(stacked[:, timed], axis=0)
    total, wanted = np.nansum(medians), median(np.nansum(stacked, axis=1))
    return medians * (wanted / total) if with_delays and min(total, wanted) > 0 else medians


def _without_debts(gaps: Floats) -> Floats:
    """The overhead is an average, so it exceeds some gaps. The next ones pay for it."""
    return np.diff(np.maximum.accumulate(np.maximum(np.cumsum(gaps), 0)), prepend=0)


def _without_releases(gaps: Floats, released_bytes: Floats, fresh_bytes: float, us_per_byte: float) -> Floats:
    """Giving pages back to the system takes time between ops, and a replay does that for itself.

    Its cost varies severalfold with the machine's load, so the step's own releases say what it is, within limits.
    """
    frees = released_bytes >= _LARGE_BLOCK_BYTES
    if not frees.any():
        return gaps
    usual = float(np.quantile(gaps[~frees], 0.9)) if not frees.all() else 0.0
    rates = np.clip(gaps - usual, 0, None)[frees] / released_bytes[frees]
    paid = rates[rates > us_per_byte / _RELEASE_RANGE]  # The allocator keeps some blocks, at no cost.
    rate = (
        np.clip(np.median(paid), us_per_byte, us_per_byte * _RELEASE_RANGE) if paid[1:].size else us_per_byte
    )
    expected, excess = np.where(frees, released_bytes * rate, 0), np.maximum(gaps - usual, 0)
    explained = np.where(excess <= 2 * expected, excess, expected)
    # The heap shrinks by all that lay free below a block, too.
    rest, due = np.where(frees, excess - explained, 0), max(fresh_bytes * rate - explained.sum(), 0)
    return np.asarray(gaps - explained - rest * min(due / (rest.sum() or 1), 1))
