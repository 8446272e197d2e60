"""The cells of a scorecard, and the runs that each needs."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from torchtwin.errors import TorchtwinError
from torchtwin.hardware.clusters import Cluster
from torchtwin.results.compare import Scaling
from torchtwin.scoring.runs import Run
from torchtwin.scoring.suite import KINDS, Kind, Strategy, Suite, Words

# Ranks can share a CPU's cores, which spoils their timings but not their results.
_MOST_RANKS_SHARING_CORES = 8
_MOST_RANKS_FOR_AN_UNASKED_GATE = 4


class Machine(NamedTuple):
    devices: int
    has_gpus: bool

    @classmethod
    def here(cls, devices: int | None = None) -> "Machine":
        import torch

        from torchtwin.replayer.machine import usable_cores

        gpus = torch.cuda.device_count()
        threads = os.environ.get("OMP_NUM_THREADS", "1")
        each = max(int(threads), 1) if threads.isdecimal() else 1
        return cls(devices or gpus or max(usable_cores() // each, 1), gpus > 0)

    def can_start(self, ranks: int) -> bool:
        return ranks <= self.devices or (not self.has_gpus and ranks <= _MOST_RANKS_SHARING_CORES)


class Check(NamedTuple):
    """Two real runs with the same global batch."""

    baseline: Run
    strategy: Run


@dataclass(frozen=True, eq=False)
class Cell:
    strategy: Strategy
    ranks: int
    kind: Kind
    scaling: Scaling
    batch: int | None
    runs: tuple[Run, ...]
    """Its repeats. None at all if it cannot be run here."""
    words: Words


class RunPlan:
    """What a suite comes to on a machine."""

    def __init__(self, suite: Suite, machine: Machine, cluster: Cluster | None) -> None:
        self.suite, self.machine, self._cluster = suite, machine, cluster
        self.baseline_ranks = suite.baseline.ranks[0][0]
        # At its own rank count the baseline scales in no way, so it is listed beside those that do.
        in_use = {scaling for each in suite.strategies if len(each.ranks) > 1 for scaling in each.scalings}
        in_use.update(scaling for each in suite.strategies[1:] for scaling in each.scalings)
        wanted = [
            (strategy, ranks, kind or self._kind_at(ranks), scaling)
            for strategy in suite.strategies
            for scaling in sorted(in_use.intersection(strategy.scalings) or in_use or strategy.scalings)
            for ranks, kind in strategy.ranks
        ]
        # Every ratio needs the baseline, obtained in the same way.
        baselines = [(suite.baseline, self.baseline_ranks, kind, scaling) for _, _, kind, scaling in wanted]
        cells = [self._cell(*entry) for entry in dict.fromkeys([*baselines, *wanted])]
        self.cells = sorted(cells, key=lambda cell: (KINDS.index(cell.kind), cell.scaling, cell.ranks))
        self.checks = {strategy: self._checks(strategy) for strategy in suite.strategies}

    def runs(self) -> dict[Run, Strategy]:
        """The gate's come first. Repeats take turns, so that a drift in speed touches all strategies."""
        owners = {run: cell.strategy for cell in reversed(self.cells) for run in cell.runs}
        for strategy, checks in self.checks.items():
            for check in checks:
                owners.setdefault(check.baseline, self.suite.baseline)
                owners.setdefault(check.strategy, strategy)
        position = self.suite.strategies.index
        return dict(
            sorted(
                owners.items(),
                key=lambda item: (
                    KINDS.index(item[0].kind),
                    item[0].repeat,
                    position(item[1]),
                    item[0].ranks,
                ),
            )
        )

    def baseline_of(self, cell: Cell) -> Cell:
        wanted = (self.suite.baseline, self.baseline_ranks, cell.kind, cell.scaling)
        return next(
            each for each in self.cells if (each.strategy, each.ranks, each.kind, each.scaling) == wanted
        )

    def _kind_at(self, ranks: int) -> Kind:
        if ranks <= self.machine.devices or self._cluster is None:
            return "measured"
        return "estimated" if self._cluster.target else "emulated"

    def _batch(self, kind: Kind, scaling: Scaling, ranks: int) -> int | None:
        batch = self.suite.settings[kind].batch
        return batch * ranks // self.baseline_ranks if batch and scaling == "weak" else batch

    def _run(self, strategy: Strategy, ranks: int, kind: Kind, batch: int | None) -> Run:
        words = (
            *strategy.command,
            *self.suite.settings[kind].arguments,
            *strategy.arguments_at.get(ranks, ()),
        )
        if batch is None and any("{batch}" in word for word in words):
            raise TorchtwinError(
                f"{self.suite.path}: the command of {strategy.name} uses {{batch}}, which is not set for {kind} "
                "runs. Add a line such as batch = 32 at the top."
            )
        launcher = any(Path(word).name in ("torchrun", "torch.distributed.run") for word in strategy.command)
        distributed = launcher or max(ranks, strategy.ranks[-1][0]) > 1
        return Run(
            # A lone process has no absent ranks, so emulating it is running it.
            kind="measured" if kind == "emulated" and not distributed else kind,
            words=tuple(word.replace("{ranks}", str(ranks)).replace("{batch}", str(batch)) for word in words),
            ranks=ranks,
            distributed=distributed,
        )

    def _cell(self, strategy: Strategy, ranks: int, kind: Kind, scaling: Scaling) -> Cell:
        batch = self._batch(kind, scaling, ranks)
        run = self._run(strategy, ranks, kind, batch)
        possible = self.machine.can_start(ranks) if run.kind == "measured" else self._cluster is not None
        repeats = 0 if not possible else 1 if kind == "estimated" else self.suite.repeats
        runs = tuple(replace(run, repeat=number) for number in range(repeats))
        return Cell(strategy, ranks, kind, scaling, batch, runs, run.words)

    def _checks(self, strategy: Strategy) -> list[Check]:
        own = [
            cell for cell in self.cells if cell.strategy is strategy and cell.kind == "measured" and cell.runs
        ]
        sizes = [(cell.ranks, cell.scaling) for cell in own]
        if strategy.gate_ranks or (not own and strategy.ranks[0][0] <= _MOST_RANKS_FOR_AN_UNASKED_GATE):
            sizes.append((strategy.gate_ranks or strategy.ranks[0][0], min(strategy.scalings)))
        timed = {run for cell in self.cells for run in cell.runs}
        baseline, checks = self.suite.baseline, []
        for ranks, scaling in sizes:
            batch = self._batch("measured", scaling, ranks)
            pair = (
                self._run(baseline, self.baseline_ranks, "measured", batch),
                self._run(strategy, ranks, "measured", batch),
            )
            follows_batch = pair[0] != self._run(baseline, self.baseline_ranks, "measured", 0)
            comparable = scaling == "strong" or ranks == self.baseline_ranks or follows_batch
            is_itself = strategy is baseline and ranks == self.baseline_ranks
            if comparable and not is_itself and all(self.machine.can_start(run.ranks) for run in pair):
                checks.append(Check(*(run if run in timed else replace(run, timed=False) for run in pair)))
        return checks
