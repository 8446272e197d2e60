"""Errors on cases that were left out of the fit. They become the targets' error bands."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.estimation.fitting.corpus import Corpus
from benchmarks.estimation.fitting.runs import Run
from torchtwin.calibration.kernel_fit import KernelSet
from torchtwin.estimator import for_cuda, price
from torchtwin.estimator.power import settle
from torchtwin.formats.inputs import read_inputs
from torchtwin.hardware.gpus import catalog
from torchtwin.hardware.gpus.catalog import Fitted
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.twin import NO_KERNELS, KernelKind, Step, Twin

_RUN_CHIPS = ("ga100", "ga10x")


class Errors(NamedTuple):
    """Mean absolute errors, in percent."""

    cases: int
    time: float
    power: float | None


class RunCase(NamedTuple):
    run: Run
    gpu: Gpu
    """With constants that were fitted without it."""


class KernelCase(NamedTuple):
    kernels: KernelSet
    gpu: Gpu


class TraceCase(NamedTuple):
    twin: Twin
    step: Step
    """With its timings taken away."""
    kernel_us: float
    gpu: Gpu


@dataclass(frozen=True, eq=False)
class Validation:
    """Each property refits without something, and gives the cases that were left out."""

    data: Path
    corpus: Corpus
    fitted: Fitted
    """From the whole corpus."""

    @cached_property
    def families(self) -> list[RunCase]:
        cases = []
        for family in sorted({run.family for run in self.corpus.runs}):
            fitted = self.corpus.without_family(family).fit(_RUN_CHIPS)
            cases += [
                RunCase(run, catalog.gpu(run.board, fitted))
                for run in self.corpus.runs
                if run.family == family
            ]
        return cases

    @cached_property
    def whole_gpus(self) -> list[RunCase]:
        cases = []
        for chip in _RUN_CHIPS:
            fitted = self.corpus.without_chip(chip).fit(_RUN_CHIPS)
            own = [run for run in self.corpus.runs if catalog.boards()[run.board].chip == chip]
            cases += [RunCase(run, catalog.gpu(run.board, fitted)) for run in own]
        return cases

    @cached_property
    def newer_generation(self) -> list[KernelCase]:
        return self.kernels_of("b200", self.corpus.without_chip("gb100").fit(["gb100"], self.fitted))

    @cached_property
    def h100_from_h200(self) -> list[KernelCase]:
        """The H100's idle power stays in: it is the only curve for the chip, and holds no kernel."""
        others = replace(self.corpus.without_boards(["h100-sxm"]), curves=self.corpus.curves)
        return self.kernels_of("h100-sxm", others.fit(["gh100"], self.fitted))

    @cached_property
    def gb200_from_b200(self) -> list[KernelCase]:
        return self.kernels_of("gb200", self.corpus.without_boards(["gb200"]).fit(["gb100"], self.fitted))

    @cached_property
    def h100_traces(self) -> list[TraceCase]:
        """No fit reads these."""
        paths = sorted((self.data / "traces" / "public" / "tracelens" / "h100").glob("*.json*"))
        return [_trace_case([path], catalog.gpu("h100-sxm", self.fitted)) for path in paths]

    @cached_property
    def mi300x_traces(self) -> list[TraceCase]:
        """Traces are all that there is of this GPU, so each is predicted from the others."""
        own = [measured for measured in self.corpus.kernels if measured.board == "mi300x"]
        cases = []
        for measured in own:
            others = replace(self.corpus, kernels=[each for each in own if each is not measured])
            gpu = catalog.gpu("mi300x", others.fit(["cdna3"], self.fitted))
            cases.append(_trace_case(measured.paths, gpu))
        return cases

    def kernels_of(self, board: str, fitted: Fitted | None = None) -> list[KernelCase]:
        """A board's large kernels in bf16, fp16 or fp32 that no fit has sampled."""
        tables = [
            table
            for table in self.corpus.tables
            if table.board == board and table.rows[0].get("dtype") != "fp8" and table.source != "SimuMax"
        ]
        sets = (table.left_out() for table in tables)
        return [
            KernelCase(each, catalog.gpu(board, fitted or self.fitted)) for each in sets if len(each.time_us)
        ]

    def with_error_bands(self) -> Fitted:
        """Whole passes are the better evidence, so they replace kernels where a board has both."""
        errors = {
            board: kernel_errors(cases)
            for board in self.fitted.time_sources
            if (cases := self.kernels_of(board))
        }
        for board in {run.board for run in self.corpus.runs}:
            errors[board] = run_errors([case for case in self.families if case.run.board == board])
        errors["mi300x"] = trace_errors(self.mi300x_traces)
        errors["same chip"] = _worse(kernel_errors(self.h100_from_h200), kernel_errors(self.gb200_from_b200))
        errors["spec sheet"] = _worse(run_errors(self.whole_gpus), kernel_errors(self.newer_generation))
        time = {name: round(error.time, 1) for name, error in sorted(errors.items())}
        power = {
            name: round(error.power, 1) for name, error in sorted(errors.items()) if error.power is not None
        }
        return Fitted(
            self.fitted.tunings,
            self.fitted.curves,
            self.fitted.time_sources,
            self.fitted.power_sources,
            time,
            power,
        )


def estimate_run(case: RunCase) -> tuple[float, float]:
    outcome = settle(price(case.run.ported, case.gpu), case.run.clock_set_mhz)
    return outcome.step_us, outcome.power_w


def estimate_trace(case: TraceCase) -> float:
    step = price(for_cuda(case.twin, case.step), case.gpu)
    return float(settle(step).costs.time_us @ step.weights)


def run_errors(
    cases: Sequence[RunCase], predict: Callable[[RunCase], tuple[float, float]] = estimate_run
) -> Errors:
    return _errors([(*predict(case), case.run.time_us, case.run.power_w, 1.0) for case in cases])


def kernel_errors(
    cases: Sequence[KernelCase],
    predict: Callable[[KernelSet, Gpu], tuple[Iterable[float], Iterable[float]]] = KernelSet.predict,
) -> Errors:
    columns = (
        zip(*predict(each, gpu), each.time_us, each.power_w, each.weight, strict=True) for each, gpu in cases
    )
    return _errors([row for rows in columns for row in rows])


def trace_errors(
    cases: Sequence[TraceCase], predict: Callable[[TraceCase], float] = estimate_trace
) -> Errors:
    return _errors([(predict(case), np.nan, case.kernel_us, np.nan, 1.0) for case in cases])


def _trace_case(paths: Sequence[Path], gpu: Gpu) -> TraceCase:
    twin = read_inputs(paths)
    step = twin.rank().typical_step
    computing = step.kernels.duration_us[step.kernels.kind != KernelKind.COMMUNICATION].sum()
    return TraceCase(twin, replace(step, kernels=NO_KERNELS, host=None, step_ms=None), float(computing), gpu)


def _errors(rows: list[tuple[float, ...]]) -> Errors:
    time, power, true_time, true_power, weight = np.array(rows).T
    metered = ~np.isnan(true_power)
    power_error = np.abs(power / true_power - 1)[metered]
    return Errors(
        len(rows),
        100 * float(np.average(np.abs(time / true_time - 1), weights=weight)),
        100 * float(np.average(power_error, weights=weight[metered])) if metered.any() else None,
    )


def _worse(first: Errors, second: Errors) -> Errors:
    return Errors(
        first.cases + second.cases, max(first.time, second.time), max(first.power or 0, second.power or 0)
    )
