"""What a recorded step's syncs and copies would cost on a GPU, and what removing some of them would save."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from torchtwin.diagnosis.candidates import Candidate
from torchtwin.diagnosis.hot_lines import Files, at_line
from torchtwin.diagnosis.rules import all_rules, times
from torchtwin.diagnosis.rules.debug_switch import ANOMALY
from torchtwin.diagnosis.source.files import file_of
from torchtwin.diagnosis.source.syntax import lines_of
from torchtwin.diagnosis.traces.quotes import closest
from torchtwin.diagnosis.traffic import cause_of_wait, direction_of
from torchtwin.errors import TorchtwinError
from torchtwin.estimator import for_cuda, price
from torchtwin.estimator.simulator import WAKE_US, Action, simulate_alone
from torchtwin.files import PathLike
from torchtwin.hardware.gpus import catalog
from torchtwin.hardware.gpus.files import load_target
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.results.diagnose import GpuView
from torchtwin.twin import NONE, Mask, Phase, Twin

DEFAULT_TARGET = "a100-sxm4-80gb"

RUN_OF_WAITS, _MOST_OTHER_LINES = 4, 20
_LARGE_WAIT_MS, _LARGE_WAIT_SHARE = 1.0, 0.1


def gpu_named(name: PathLike) -> Gpu:
    target = load_target(os.fspath(name))
    if not isinstance(target, Gpu):
        raise TorchtwinError(f"{name} is a CPU. Transfers are priced on a GPU, such as {DEFAULT_TARGET}.")
    return target


def gpu_like(real_gpu: str | None) -> Gpu:
    return gpu_named(catalog.board_called(real_gpu) or DEFAULT_TARGET)


class _Timeline:
    """A step on a GPU, from which waits and copies can be taken out."""

    def __init__(self, twin: Twin, gpu: Gpu, loading_ms: float) -> None:
        step = twin.ranks[0].typical_step
        priced = price(for_cuda(twin, step), gpu, gpu.tuning.host_us)
        self.program, directions = step.program, step.program.of_each_op(direction_of)
        self.uploads, self.downloads = directions > 0, directions < 0
        self.device_us = priced.device_us(priced.prices.at(gpu.spec.clock_mhz))
        self._schedule, self._host_us, action = (
            priced.schedule,
            priced.schedule.host_us,
            priced.schedule.action,
        )
        self.waits = action >= Action.HOST_WAITS_FOR_EVENT
        # Most of what a wait costs is that the next batch cannot be prepared meanwhile.
        first = int(np.argmax(action != Action.NONE))
        self._loading_us = np.zeros(len(action))
        self._loading_us[first] = max(loading_ms * 1000 - self._host_us[:first].sum(), 0)

    def step_us(self, freed: Mask, removed: Mask) -> float:
        action = np.where(freed & self.waits, Action.LAUNCH, self._schedule.action)
        host_us, device_us = self._host_us * ~removed + self._loading_us, self.device_us * ~removed
        return simulate_alone(
            replace(self._schedule, action=action, host_us=host_us, device_us=device_us)
        ).step_us


def charge(candidates: list[Candidate], twin: Twin, gpu: Gpu, loading_ms: float, files: Files) -> GpuView:
    """Sets `gpu_ms`: a candidate's share of how much shorter the step is without all their waits and uploads.

    One of two waits in a row costs nothing until the other is gone too. So each is weighed by what it saves
    if it goes first, and by what it saves if it goes last. Waits that no rule knows are added to `candidates`,
    where a line has a run of them or they cost much.
    """
    timeline = _Timeline(twin, gpu, loading_ms)
    claims = _claims(candidates, timeline)
    others = _unclaimed(claims, timeline, files)
    claims |= others

    def step_us(gone: Collection[Candidate]) -> float:
        freed, removed = (np.zeros(len(timeline.waits), bool) for _ in range(2))
        for candidate in gone:
            freed |= claims[candidate]
            removed |= claims[candidate] & (not candidate.rule.keeps_copies)
        return timeline.step_us(freed, removed)

    whole_us, least_us = step_us([]), step_us(claims)
    weights = {
        each: max(whole_us - step_us([each]), 0) + max(step_us(claims.keys() - {each}) - least_us, 0) + 1e-6
        for each in claims
    }
    for candidate, weight in weights.items():
        candidate.waits = int((claims[candidate] & timeline.waits).sum())
        candidate.gpu_ms = max(whole_us - least_us, 0) * weight / sum(weights.values()) / 1000
    least_ms = max(_LARGE_WAIT_MS, _LARGE_WAIT_SHARE * whole_us / 1000)
    candidates += [each for each in others if each.waits >= RUN_OF_WAITS or (each.gpu_ms or 0) >= least_ms]
    syncs, up, down = (int(mask.sum()) for mask in (timeline.waits, timeline.uploads, timeline.downloads))
    transfers_us = float(timeline.device_us[timeline.uploads | timeline.downloads].sum()) + WAKE_US * syncs
    return GpuView(gpu.name, "estimated", syncs, up, down, transfers_us / 1000, whole_us / 1000)


def _claims(candidates: list[Candidate], timeline: _Timeline) -> dict[Candidate, Mask]:
    """The waits and uploads on each candidate's lines. Of several copies on one line, each may be any."""
    files = {file_of(node).path for each in candidates for node in (each.match.node, *each.match.also)}
    paths = {name: _path_of(name, files) for name in {source.file for source in timeline.program.sources}}
    sources = [(paths[source.file], source.line) for source in timeline.program.sources]
    unclaimed, claims = timeline.waits | timeline.uploads, {}
    in_backward = timeline.program.table.column("phase") == Phase.BACKWARD
    for candidate in (each for each in candidates if each.match.evidence.startswith(ANOMALY)):
        claims[candidate], unclaimed = (
            timeline.waits & in_backward,
            unclaimed & ~(timeline.waits & in_backward),
        )
    for candidate in (each for each in candidates if each.rule.device):
        nodes = [candidate.match.node, *candidate.match.also]
        lines = {(file_of(node).path, line) for node in nodes for line in lines_of(node)}
        numbers = [number for number, source in enumerate(sources) if source in lines]
        own = np.isin(timeline.program.table.column("source"), numbers) & unclaimed
        if candidate.rule.device == "uploads":
            own &= timeline.uploads
        if not candidate.rule.keeps_copies:
            unclaimed = unclaimed & ~own
        if own.any():
            claims[candidate] = own
    return claims


def _unclaimed(claims: dict[Candidate, Mask], timeline: _Timeline, files: Files) -> dict[Candidate, Mask]:
    """The other waits, by their line and their cause."""
    program, sources = timeline.program, timeline.program.table.column("source")
    left = (
        timeline.waits
        & ~np.any([np.zeros_like(timeline.waits), *claims.values()], axis=0)
        & (sources != NONE)
    )
    calls, groups = program.table.column("call"), dict[tuple[int, str], list[int]]()
    for op in np.flatnonzero(left).tolist():
        call = program.calls[calls[op]]
        groups.setdefault((sources[op], cause_of_wait(call, direction_of(call)) or "forced-sync"), []).append(
            op
        )
    found = {}
    for (source, rule), ops in sorted(groups.items(), key=lambda group: -len(group[1]))[:_MOST_OTHER_LINES]:
        evidence = f"{program.calls[calls[ops[0]]].name} makes the host wait{times(len(ops))}"
        line = program.sources[source].file, program.sources[source].line
        if candidate := at_line(all_rules()[rule], line, evidence, files):
            found[candidate] = np.isin(np.arange(len(left)), ops)
    return found


def _path_of(recorded: str, files: set[Path]) -> Path | None:
    """A twin keeps only the end of a path, and by the name of any link that the script was run through."""
    if (real := Path(os.path.realpath(recorded))) in files:
        return real
    return closest(recorded, (file for file in files if str(file).endswith(f"/{recorded}")))
