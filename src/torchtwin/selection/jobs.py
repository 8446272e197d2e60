"""Which inputs are ranks of one job."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from torchtwin.formats.pairing import Input
from torchtwin.results.fleet import Weighting
from torchtwin.selection.profiles import Cost, Profile
from torchtwin.selection.suite import LEAST_REPLAYABLE_SHARE
from torchtwin.twin import Floats

Member = tuple[Input, Profile]

_CHAKRA_NAME = re.compile(r"\.[0-9]+\.et(\.gz)?$")


@dataclass(frozen=True, eq=False)
class Job:
    name: str
    """The path of its first rank's file, from the fleet's folder."""
    members: list[Member]

    @property
    def first(self) -> Profile:
        return self.members[0][1]

    @property
    def costs(self) -> list[Cost]:
        return [
            cost for _, profile in self.members if profile.timed == self.first.timed for cost in profile.costs
        ]

    @cached_property
    def time_us(self) -> float:
        return sum(cost.time_us for cost in self.costs)

    @property
    def devices(self) -> int:
        return max(len(self.members), self.first.world_size)

    @property
    def replayable(self) -> bool:
        return self.first.replayable_share >= LEAST_REPLAYABLE_SHARE


def group_into_jobs(members: list[Member], folder: Path) -> list[Job]:
    """Ranks of one job have the same world size, and paths that differ only in their numbers."""
    alike: defaultdict[object, list[Member]] = defaultdict(list)
    for entry, profile in members:
        name = entry.file.path.name
        if _CHAKRA_NAME.search(name):
            key: object = entry.file.path.with_name(_CHAKRA_NAME.sub(".", name))
        elif len(profile.ranks) < profile.world_size:
            key = (entry.file.pattern, profile.world_size)
        else:
            key = entry.file.path
        alike[key].append((entry, profile))
    runs = [run for group in alike.values() for run in _runs(group, 0)]
    runs = [sorted(run, key=lambda member: member[1].ranks) for run in runs]
    return sorted((Job(_shown(run[0][0].file.path, folder), run) for run in runs), key=lambda job: job.name)


def job_weights(jobs: list[Job], weighting: Weighting) -> Floats:
    """They sum to one."""
    weights = np.array(
        [{"time": job.time_us, "devices": job.devices, "jobs": 1}[weighting] for job in jobs], float
    )
    return np.asarray(weights / weights.sum(), np.float64)


def _shown(path: Path, folder: Path) -> str:
    return str(path.relative_to(folder)).encode(errors="replace").decode()


def _runs(members: list[Member], column: int) -> list[list[Member]]:
    """Where ranks repeat there are several jobs, which the earlier numbers in their paths tell apart."""
    ranks = [profile.ranks[0] for _, profile in members]
    if len(set(ranks)) == len(ranks):
        return [members]
    if column >= min(len(entry.file.numbers) for entry, _ in members):
        return [[member] for member in members]
    split = defaultdict(list)
    for member in members:
        split[member[0].file.numbers[column]].append(member)
    # Gloo's execution traces all read as rank 0. This number is their rank if it counts from 0 to the last.
    unranked = all(entry.rank is None and profile.ranks == [0] for entry, profile in members)
    if unranked and len(members) == members[0][1].world_size and sorted(split) == list(range(len(members))):
        return [members]
    return [run for group in split.values() for run in _runs(group, column + 1)]
