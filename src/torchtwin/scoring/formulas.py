"""The definitions of the measures, apart from where their inputs come from."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import combinations
from statistics import fmean, harmonic_mean

import numpy as np

from torchtwin.results.compare import Interval
from torchtwin.twin import Floats

_RESAMPLES = 2000
_FEWEST_STEPS_FOR_AN_INTERVAL = 3


def slowest_rank_ms(steps_by_rank: Iterable[Sequence[float]]) -> list[float]:
    return [max(times) for times in zip(*steps_by_rank, strict=False)]


def speedup(baseline_ms: float, step_ms: float, batch_ratio: float = 1.0) -> float:
    """Of throughput. Under weak scaling a step holds `batch_ratio` times the baseline's samples."""
    return baseline_ms / step_ms * batch_ratio


def serial_fraction(speedup: float, ranks: float) -> float:
    """Karp and Flatt (1990)."""
    return (1 / speedup - 1 / ranks) / (1 - 1 / ranks)


def flop_utilization(flops: float, step_ms: float, devices: int, peak_flops: float) -> float:
    return flops / (step_ms / 1000) / (devices * peak_flops)


def exposed_time(communication: Iterable[Interval], compute: Iterable[Interval]) -> float:
    """How long something is communicating while nothing computes."""
    compute = list(compute)
    return covered_time([*communication, *compute]) - covered_time(compute)


def covered_time(spans: Iterable[Interval]) -> float:
    total, reached = 0.0, -np.inf
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0.0)
        reached = max(reached, end)
    return total


def pipeline_bubble(stages: int, passes: int) -> float:
    """`passes` is the forward passes of one stage: its micro-batches times its chunks."""
    return (stages - 1) / (passes + stages - 1)


def load_balance(compute_times: Sequence[float]) -> float | None:
    return fmean(compute_times) / max(compute_times) if max(compute_times, default=0) > 0 else None


def portability(efficiencies: Sequence[float]) -> tuple[float, float]:
    """Pennycook's harmonic mean, which is 0 if any platform is unsupported, and Marowka's arithmetic one."""
    return float(harmonic_mean(efficiencies)), fmean(efficiencies)


def code_divergence(versions: Sequence[Counter[str]]) -> float | None:
    """The mean Jaccard distance between the lines of each pair."""
    pairs = [(one, other) for one, other in combinations(versions, 2) if one or other]
    return fmean(1 - (a & b).total() / (a | b).total() for a, b in pairs) if pairs else None


def resampled_medians(launches: Sequence[Sequence[float]], seed: int) -> Floats | None:
    """A bootstrap over launches, and then over runs of steps, since neighbouring steps are slow together."""
    if sum(map(len, launches)) < _FEWEST_STEPS_FOR_AN_INTERVAL:
        return None
    random, length = np.random.default_rng(seed), min(map(len, launches))
    times, block = np.array([launch[:length] for launch in launches]), round(length ** (1 / 3))
    chosen = random.integers(len(launches), size=(_RESAMPLES, len(launches), 1, 1))
    starts = random.integers(length, size=(_RESAMPLES, len(launches), -(-length // block), 1))
    drawn = times[chosen, (starts + np.arange(block)) % length]
    medians: Floats = np.median(drawn.reshape(_RESAMPLES, -1), axis=1)
    return medians


def interval(resampled: Floats) -> Interval:
    low, high = np.quantile(resampled, [0.025, 0.975]).tolist()
    return low, high
