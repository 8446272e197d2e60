"""The constants of kernels that no table times alone, fitted to the whole steps of timm's networks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec import structs

from benchmarks.estimation.fitting.timm_runs import TimmRun
from torchtwin.calibration.kernel_fit import fit_constants
from torchtwin.estimator import price
from torchtwin.estimator.kernels.prices import KernelTable
from torchtwin.estimator.power import settle
from torchtwin.estimator.priced_step import PricedStep
from torchtwin.hardware.gpus import catalog
from torchtwin.hardware.gpus.catalog import Fitted
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.hardware.gpus.tuning import OF_LIBRARIES, Tuning
from torchtwin.ops.kernels import KernelShape
from torchtwin.twin import Floats, Ints, Twin

OF_A_CHIP = ("write_cost", "convolution_efficiency")
_SMALL_SHARE = 0.002
_SET_WEIGHT = 3.0


class Network(NamedTuple):
    """A run, with its clock and all but its larger kernels held as they were first priced."""

    run: TimmRun
    kernels: list[Sequence[KernelShape]]
    counts: Floats
    clock_mhz: float
    rest_us: float

    @classmethod
    def of(cls, run: TimmRun, priced: PricedStep) -> "Network":
        point = settle(priced)
        times = point.costs.time_us * priced.weights
        large = np.flatnonzero(times > _SMALL_SHARE * point.step_us)
        kernels = [priced.kernels[item] for item in large]
        return cls(run, kernels, priced.weights[large], point.clock_mhz, point.step_us - times[large].sum())


@dataclass(frozen=True, eq=False)
class _NetworkSet:
    board: str
    networks: list[Network]
    source: str = "timm"
    special: bool = False

    @cached_property
    def time_us(self) -> Floats:
        return np.array([1000 * each.run.step_ms for each in self.networks])

    @cached_property
    def power_w(self) -> Floats:
        return np.full(len(self.networks), np.nan)

    @cached_property
    def weight(self) -> Floats:
        return np.full(len(self.networks), _SET_WEIGHT / len(self.networks))

    @cached_property
    def _columns(self) -> tuple[KernelTable, Ints, Floats, Floats, Floats]:
        table = KernelTable.of([kernels for each in self.networks for kernels in each.kernels])
        _, _, counts, clocks, rests = zip(*self.networks, strict=True)
        owner = np.repeat(np.arange(len(counts)), list(map(len, counts)))[table.owner]
        return table, owner, np.concatenate(counts)[table.owner], np.array(clocks)[owner], np.array(rests)

    def predict(self, gpu: Gpu) -> tuple[Floats, Floats]:
        table, owner, counts, clocks, rests = self._columns
        return rests + np.bincount(
            owner, table.demand(gpu).time_us(gpu, clocks) * counts, len(rests)
        ), self.power_w


def read_networks(runs: Iterable[tuple[TimmRun, Twin]], fitted: Fitted) -> list[Network]:
    return [Network.of(run, price(twin, catalog.gpu(run.board, fitted))) for run, twin in runs]


def fit_networks(networks: Sequence[Network], fitted: Fitted) -> Fitted:
    """`fitted` has what the other measurements gave. The libraries' constants go to every chip."""
    sets, tunings = list(_sets(networks)), dict(fitted.tunings)

    def gpu_with(board: str, tuning: Tuning, names: Sequence[str]) -> Gpu:
        own = structs.replace(tunings[catalog.boards()[board].chip], **_values(tuning, names))
        return structs.replace(catalog.gpu(board, fitted), tuning=own)

    def fit_chips() -> None:
        for chip in sorted({catalog.boards()[each.board].chip for each in sets}):
            own = [each for each in sets if catalog.boards()[each.board].chip == chip]
            found = fit_constants(fitted.tunings[chip], OF_A_CHIP, own, lambda *at: gpu_with(*at, OF_A_CHIP))
            tunings[chip] = structs.replace(tunings[chip], **_values(found, OF_A_CHIP))

    fit_chips()
    shared = fit_constants(Tuning(), OF_LIBRARIES, sets, lambda *at: gpu_with(*at, OF_LIBRARIES))
    tunings = {chip: structs.replace(each, **_values(shared, OF_LIBRARIES)) for chip, each in tunings.items()}
    fit_chips()
    sources = fitted.time_sources | {each.board: [each.source] for each in sets}
    return structs.replace(fitted, tunings=tunings, time_sources=sources)


def _values(tuning: Tuning, names: Sequence[str]) -> dict[str, float]:
    return {name: getattr(tuning, name) for name in names}


def _sets(networks: Sequence[Network]) -> Iterator[_NetworkSet]:
    groups = defaultdict(list)
    for each in networks:
        groups[each.run.kind].append(each)
    return (_NetworkSet(kind[0], own) for kind, own in groups.items())
