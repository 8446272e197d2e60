"""Grouping like jobs, and picking one of each group so that their weighted mix is close to the fleet's."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from torchtwin.selection.jobs import Job
from torchtwin.selection.profiles import Cost
from torchtwin.twin import Floats, Ints

_MOST_FEATURES = 1024
_MOST_CANDIDATES = 2000
_ROUNDS = 10
_SIZE_WEIGHT = 0.3
"""How much the sizes of tensors count in the likeness of two jobs, against their operators."""


class Pick(NamedTuple):
    job: int
    weight: float
    group: list[int]
    """The jobs that it stands for, itself included."""


def operator_mixes(jobs: Sequence[Job], weights: Floats) -> Floats:
    """A row for each job: the share of its time in each operator."""
    return _mixes(jobs, weights, lambda cost: cost.operator)


def mix_error(mixes: Floats, weights: Floats, picks: Sequence[Pick]) -> float:
    """The share of the suite's time that would have to move to other operators to match the fleet."""
    suite = sum(pick.weight * mixes[pick.job] for pick in picks)
    return float(np.abs(suite - weights @ mixes).sum() / 2)


def pick_jobs(jobs: Sequence[Job], weights: Floats, count: int) -> list[Pick]:
    """The heaviest first. `weights` sum to one. Jobs that can be replayed are preferred."""
    mixes = operator_mixes(jobs, weights)
    candidates = candidates_among(jobs, weights, count)
    distances = _distances(jobs, weights, mixes, candidates)
    replayable = [column for column, job in enumerate(candidates) if jobs[job].replayable]
    certain = replayable if len(replayable) < count else []
    chosen = _medoids(distances, weights, min(count, len(candidates)), certain)
    picks = _grouped(distances, weights, candidates, chosen)
    # The centre of a group is not always the member that best evens out the errors of the other groups.
    target, allowed = weights @ mixes, set(candidates[replayable].tolist())
    for _ in range(_ROUNDS):
        before = list(picks)
        for at, pick in enumerate(picks):
            missing = target - sum(other.weight * mixes[other.job] for other in picks if other is not pick)
            members = [pick.job, *(job for job in pick.group if job in allowed)]
            errors = np.abs(pick.weight * mixes[members] - missing).sum(axis=1).round(9)
            picks[at] = pick._replace(job=members[int(errors.argmin())])
        if picks == before:
            break
    return sorted(picks, key=lambda pick: -pick.weight)


def weighted(jobs: Sequence[Job], weights: Floats, chosen: Ints) -> list[Pick]:
    """Any choice of jobs, each with the weight of those that are most like it."""
    distances = _distances(jobs, weights, operator_mixes(jobs, weights), chosen)
    return _grouped(distances, weights, chosen, list(range(len(chosen))))


def candidates_among(jobs: Sequence[Job], weights: Floats, count: int) -> Ints:
    replayable = np.flatnonzero([job.replayable for job in jobs])
    pool = replayable if len(replayable) >= min(count, len(jobs)) else np.arange(len(jobs))
    most = max(_MOST_CANDIDATES, count)
    if len(pool) <= most:
        return pool
    return np.sort(
        np.random.default_rng(0).choice(pool, most, replace=False, p=weights[pool] / weights[pool].sum())
    )


def _mixes(jobs: Sequence[Job], weights: Floats, feature: Callable[[Cost], Hashable]) -> Floats:
    shares = [
        (row, feature(cost), cost.time_us / job.time_us) for row, job in enumerate(jobs) for cost in job.costs
    ]
    totals = Counter[Hashable]()
    for row, key, share in shares:
        totals[key] += share * weights[row]
    columns = {key: column for column, (key, _) in enumerate(totals.most_common(_MOST_FEATURES))}
    mixes = np.zeros((len(jobs), len(columns) + 1))
    for row, key, share in shares:
        mixes[row, columns.get(key, -1)] += share
    return mixes


def _distances(jobs: Sequence[Job], weights: Floats, mixes: Floats, candidates: Ints) -> Floats:
    """From each job to each candidate: the Hellinger distance, which one matrix multiplication gives."""
    sized = _mixes(jobs, weights, lambda cost: (cost.operator, cost.elements.bit_length() // 2))
    roots = np.sqrt(np.hstack([(1 - _SIZE_WEIGHT) * mixes, _SIZE_WEIGHT * sized]))
    return np.asarray(np.sqrt(np.maximum(1 - roots @ roots[candidates].T, 0)).round(6), np.float64)


def _medoids(distances: Floats, weights: Floats, count: int, certain: list[int]) -> list[int]:
    """The columns with the least weighted distance to the rows: chosen greedily, then swapped while it helps."""

    def best_beside(others: list[int]) -> int:
        nearest = distances[:, others].min(axis=1, initial=1.0)
        costs = weights @ np.minimum(distances, nearest[:, None])
        costs[others] = np.inf
        return int(costs.round(12).argmin())

    chosen = list(certain)
    while len(chosen) < count:
        chosen.append(best_beside(chosen))
    for _ in range(_ROUNDS):
        before = list(chosen)
        for at in range(len(certain), count):
            chosen[at] = best_beside(chosen[:at] + chosen[at + 1 :])
        if chosen == before:
            break
    return chosen


def _grouped(distances: Floats, weights: Floats, candidates: Ints, chosen: list[int]) -> list[Pick]:
    nearest = distances[:, chosen].argmin(axis=1)
    nearest[candidates[chosen]] = np.arange(len(chosen))
    groups = [np.flatnonzero(nearest == at) for at in range(len(chosen))]
    return [
        Pick(int(candidates[column]), float(weights[group].sum()), group.tolist())
        for column, group in zip(chosen, groups, strict=True)
    ]
