"""Every public measurement, and the constants that follow from any part of them."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from msgspec import structs

from benchmarks.estimation.fitting.runs import Run, read_curves, read_runs, run_set
from benchmarks.estimation.fitting.tables import Timings, read_tables
from benchmarks.estimation.fitting.traces import trace_sets
from torchtwin import progress
from torchtwin.calibration.kernel_fit import KernelSet, Measurements, fit_tuning
from torchtwin.errors import TorchtwinError
from torchtwin.hardware.gpus import catalog
from torchtwin.hardware.gpus.catalog import Fitted
from torchtwin.hardware.gpus.target import ClockCurve, Gpu
from torchtwin.hardware.gpus.tuning import Tuning


@dataclass(frozen=True, eq=False)
class Corpus:
    kernels: list[KernelSet]
    runs: list[Run]
    curves: dict[str, ClockCurve]
    tables: list[Timings]
    """What the sets of `kernels` were sampled from."""

    @classmethod
    def read(cls, data: Path) -> "Corpus":
        if not (data / "gpu" / "runs_with_power.csv").is_file():
            raise TorchtwinError(f"{data} is not the data folder: it has no gpu/runs_with_power.csv.")
        progress.report("reading the measurements")
        curves = read_curves(data / "gpu")
        traces = trace_sets(data / "traces" / "public", Fitted(curves=curves))
        tables = read_tables(data)
        return cls([*(table.to_fit() for table in tables), *traces], read_runs(data / "gpu"), curves, tables)

    def without_family(self, family: str) -> "Corpus":
        return replace(self, runs=[run for run in self.runs if run.family != family])

    def without_chip(self, chip: str) -> "Corpus":
        return self.without_boards([name for name, spec in catalog.boards().items() if spec.chip == chip])

    def without_boards(self, boards: Collection[str]) -> "Corpus":
        """With nothing that was measured on them, not even their idle power."""
        return replace(
            self,
            kernels=[measured for measured in self.kernels if measured.board not in boards],
            runs=[run for run in self.runs if run.board not in boards],
            curves={board: curve for board, curve in self.curves.items() if board not in boards},
        )

    def fit(self, chips: Collection[str] | None = None, base: Fitted | None = None) -> Fitted:
        """Each chip starts from its nearest relative that is already fitted, here or in `base`."""
        fitted = Fitted(dict(base.tunings) if base else {}, self.curves)
        waiting = [chip for chip in catalog.chips() if chips is None or chip in chips]
        for chip in waiting:
            fitted.tunings.pop(chip, None)
        for done, chip in enumerate(waiting):
            progress.report("fitting chips", done, len(waiting))
            if sets := self._sets(chip, fitted):
                fitted.tunings[chip] = _fit_chip(chip, sets, fitted)
            for measured in sets:
                _note(fitted.time_sources, measured)
                if not np.isnan(measured.power_w).all():
                    _note(fitted.power_sources, measured)
        return fitted

    def _sets(self, chip: str, fitted: Fitted) -> list[Measurements]:
        boards = [name for name, spec in catalog.boards().items() if spec.chip == chip]
        sets: list[Measurements] = [measured for measured in self.kernels if measured.board in boards]
        for board in boards:
            if runs := [run for run in self.runs if run.board == board]:
                sets.append(run_set(runs, catalog.gpu(board, fitted)))
        return sets


def _fit_chip(chip: str, sets: list[Measurements], fitted: Fitted) -> Tuning:
    starts = {measured.board: catalog.gpu(measured.board, fitted) for measured in sets}

    def gpu_of(board: str, tuning: Tuning) -> Gpu:
        curve = starts[board].curve
        curve = curve if board in fitted.curves else curve.scaled(idle=tuning.idle_scale)
        return structs.replace(starts[board], tuning=tuning, curve=curve)

    return fit_tuning(catalog.inherited(chip, fitted), sets, gpu_of)


def _note(sources: dict[str, list[str]], measured: Measurements) -> None:
    sources[measured.board] = sorted({*sources.get(measured.board, ()), measured.source})
