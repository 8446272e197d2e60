"""Fitting the constants of one chip to measured kernels and runs: robust least squares, held close to its start."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
from msgspec.structs import replace
from scipy.optimize import least_squares

from torchtwin.estimator.kernels.prices import KernelTable
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.hardware.gpus.tuning import AT_LEAST_ONE, AT_MOST_ONE, OF_LIBRARIES, Tuning
from torchtwin.ops.kernels import KernelShape
from torchtwin.twin import Floats

Regime = Literal["burst", "sustained"]


class Measurements(Protocol):
    @property
    def board(self) -> str: ...

    @property
    def source(self) -> str: ...

    @property
    def time_us(self) -> Floats: ...

    @property
    def power_w(self) -> Floats:
        """NaN where it was not measured."""

    @property
    def weight(self) -> Floats:
        """How much each entry counts. A set's entries add up to about 1."""

    @property
    def special(self) -> bool:
        """It times attention or fp8 with other work mixed in, so it may move only their own constants."""

    def predict(self, gpu: Gpu) -> tuple[Floats, Floats]:
        """The time and the power of each entry."""


@dataclass(frozen=True, eq=False)
class KernelSet:
    """Operators that were each timed on their own."""

    board: str
    source: str
    kernels: Sequence[Sequence[KernelShape]]
    time_us: Floats
    power_w: Floats
    weight: Floats
    regime: Regime = "burst"
    """Whether each ran for long enough to be held to the power limit."""
    overhead_us: float = 0.0
    """What the method adds to each time."""
    special: bool = False
    paths: tuple[Path, ...] = ()
    """The trace that it came from, if it did."""
    unset_weights: bool = False

    @cached_property
    def _table(self) -> KernelTable:
        return KernelTable.of(self.kernels)

    def predict(self, gpu: Gpu) -> tuple[Floats, Floats]:
        demand, tuning, totals = self._table.demand(gpu), gpu.tuning, self._table.totals
        if self.unset_weights:
            demand = demand._replace(activity=demand.activity * tuning.unset_weights_activity)
        share = tuning.sustained_share if self.regime == "sustained" else tuning.peak_share
        clocks = demand.clock_within(gpu, gpu.spec.power_limit_w * share)
        time = demand.time_us(gpu, clocks)
        energy = demand.dynamic_uj(gpu, clocks, time) + gpu.curve.idle_at(clocks) * time
        return totals(time) + self.overhead_us, totals(energy) / totals(time)


GpuMaker = Callable[[str, Tuning], Gpu]

_OUTLIER = 0.06  # Beyond this error, a measurement pulls no harder.
_POWER_WEIGHT = 1.5
# Moving a constant by a factor of e costs as much as this error on a whole data set. Constants that are well
# known are stiffer, so that they do not take up the errors of others and then carry those to other chips.
_STIFFNESS = 0.06
_STIFFER = {
    "tensor_efficiency": 25,
    "sustained_share": 20,
    "memory_efficiency": 6,
    "vector_efficiency": 4,
    "attention_efficiency": 2,
    "convolution_efficiency": 2,
    "launch_us": 4,
    "cache_bytes_per_cycle": 3,
    "cache_reach": 3,
    "strided_cycles": 3,
    "overlap": 2,
    "stream_overlap": 2,
    "op_list_gap_us": 0.5,
    "unset_weights_activity": 0.5,
    **dict.fromkeys(("attention_activity", "attention_tile_floor", "native_score_cycles"), 0.4),
    "memory_pj": 3,
    "cycle_pj": 2,
    "idle_scale": 3,
    "peak_share": 2,
    "voltage_exponent": 3,
}
_SPECIAL = [
    name for name in Tuning.__struct_fields__ if any(word in name for word in ("attention", "score", "fp8"))
]
_ENERGIES = ("_pj", "voltage_exponent", "weights_activity")
_THROTTLING = ("_pj", "_share", "weights_activity")
_UNMETERED = 5
_NUDGE = 0.01
_EVALUATIONS = 25


def fit_tuning(start: Tuning, sets: Sequence[Measurements], gpu_of: GpuMaker) -> Tuning:
    """`gpu_of` gives a board with some constants. A constant that no measurement shows keeps its value."""
    general = [
        name for name in Tuning.__struct_fields__ if name not in (*_SPECIAL, *OF_LIBRARIES, "write_cost")
    ]
    tuning = fit_constants(start, general, [measured for measured in sets if not measured.special], gpu_of)
    return fit_constants(tuning, _SPECIAL, sets, gpu_of)


def fit_constants(
    start: Tuning, names: Sequence[str], sets: Sequence[Measurements], gpu_of: GpuMaker
) -> Tuning:
    origin = np.log([getattr(start, name) for name in names])
    stiffness = _STIFFNESS * np.array([_STIFFER.get(name, 1) for name in names])
    if all(np.isnan(measured.power_w).all() for measured in sets):
        # Or the fit would explain any slow kernel by throttling, with energies that no meter has seen.
        stiffness *= [_UNMETERED if name.endswith(_ENERGIES) else 1 for name in names]
    upper = np.array([0 if name in AT_MOST_ONE else np.inf for name in names])
    lower = np.array([0 if name in AT_LEAST_ONE else -np.inf for name in names])

    def errors_of(measured: Measurements, logs: Floats) -> Floats:
        tuning = replace(start, **dict(zip(names, np.exp(logs).tolist(), strict=True)))
        time, power = measured.predict(gpu_of(measured.board, tuning))
        metered, weight = ~np.isnan(measured.power_w), np.sqrt(measured.weight)
        power_errors = _robust(np.log(power / measured.power_w)) * weight * _POWER_WEIGHT
        return np.concatenate([_robust(np.log(time / measured.time_us)) * weight, power_errors[metered]])

    def residuals(logs: Floats) -> Floats:
        return np.concatenate(
            [*(errors_of(measured, logs) for measured in sets), (logs - origin) * stiffness]
        )

    # Most constants do not touch most sets. Energies touch a set only once it throttles, so they stay in.
    touches = [[True] * len(names) for _ in sets]

    def jacobian(logs: Floats) -> Floats:
        blocks = []
        for measured, touched in zip(sets, touches, strict=True):
            base = errors_of(measured, logs)
            block = np.zeros((len(base), len(logs)))
            for column in np.flatnonzero(touched).tolist():
                block[:, column] = (
                    base - errors_of(measured, logs - _NUDGE * np.eye(len(logs))[column])
                ) / _NUDGE
                touched[column] = bool(block[:, column].any()) or names[column].endswith(_THROTTLING)
            blocks.append(block)
        return np.vstack([*blocks, np.diag(stiffness)])

    inside = np.clip(origin, lower + _NUDGE, upper - _NUDGE)
    found = least_squares(residuals, inside, jacobian, (lower, upper), ftol=3e-4, max_nfev=_EVALUATIONS)
    return replace(
        start, **{name: float(f"{value:.4g}") for name, value in zip(names, np.exp(found.x), strict=True)}
    )


def _robust(error: Floats) -> Floats:
    """Its square grows as that of the error at first, and then only in step with it."""
    return np.asarray(np.sign(error) * _OUTLIER * np.sqrt(2 * (np.sqrt(1 + (error / _OUTLIER) ** 2) - 1)))
