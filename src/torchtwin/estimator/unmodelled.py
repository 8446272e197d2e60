"""How far the work that has no model could move an estimate.

These are assumed for the upper bound of a time, and were not measured: uncounted FLOPs run at 60% of the peak,
solvers and distances at 1% with 50 µs for each column, and CTC takes 3 µs a frame. Any other operator with no model
makes four passes over its bytes.

Without a recorded time, the bound misses an operator that loops over small tensors or keeps its weights out of its
arguments. NumPy's work in the script is host time, and has no FLOPs. A formula given to `register_flop_formula` is
not read.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from torchtwin.errors import Notice
from torchtwin.estimator.priced_step import PricedStep
from torchtwin.hardware.arithmetic import peak_flops
from torchtwin.hardware.gpus import catalog
from torchtwin.hardware.gpus.spec import Spec
from torchtwin.ops import (
    MULTIPLYING_FAMILIES,
    Call,
    Family,
    Solver,
    family,
    geometry,
    multiplies_in,
    multiplies_nothing,
)
from torchtwin.ops.kernels import MissingPrecisionError, StreamingKernel
from torchtwin.results.estimate import Bound
from torchtwin.results.uncounted import finite, uncounted_in
from torchtwin.twin import NONE, Floats, Mask, Twin

_TOLERANCE = 1.15
"""A figure is given if neither of its bounds is further from it than this factor."""
_TIMED_TOLERANCE = 2.0
"""For kernels that were timed on another GPU, whose figure is a fair guess and not merely the least."""
_NOTABLE_SHARE = 0.02

# The slowest that such work is assumed to run.
_GEMM_EFFICIENCY = 0.6
_SOLVER_EFFICIENCY = 0.01
PASSES_OVER_BYTES = 4


class Bounded(NamedTuple):
    least: float
    value: float
    most: float
    """It may be infinite."""
    tolerance: float = _TOLERANCE

    @property
    def figure(self) -> float | None:
        is_close = self.most <= self.value * self.tolerance and self.value <= self.least * self.tolerance
        return self.value if is_close else None

    def applied_to(self, value: float) -> "Bounded":
        """The same factors, for another quantity."""
        if not self.value:
            return Bounded(value, value, value + self.most, self.tolerance)
        return Bounded(
            value * (self.least / self.value), value, value * (self.most / self.value), self.tolerance
        )

    def as_fields(self, name: str) -> dict[str, Any]:
        return {name: self.figure, f"min_{name}": self.least, f"max_{name}": finite(self.most)}


class Unmodelled(NamedTuple):
    """Arrays have an entry for each op of a priced step."""

    ops: Mask
    kernel_us: Floats
    least_us: Floats
    most_us: Floats
    tolerance: float = _TOLERANCE

    @property
    def kernel_ms(self) -> Bounded:
        return self.bounded_ms(np.sum)

    def bounded_ms(self, total_us: Callable[[Floats], float]) -> Bounded:
        least, value, most = (
            float(total_us(each)) / 1000 for each in (self.least_us, self.kernel_us, self.most_us)
        )
        return Bounded(least, value, most, self.tolerance)

    @property
    def share(self) -> float:
        return float(self.kernel_us[self.ops].sum() / (self.kernel_us.sum() or 1))


def unmodelled_in(twin: Twin, priced: PricedStep, kernel_us: Floats) -> Unmodelled:
    """`kernel_us` is what the models give each op."""
    ops = np.array([not label.modelled for label in priced.labels] + [False])[priced.item]
    if not ops.any() or priced.scaled_from == priced.gpu.name:
        return Unmodelled(np.zeros_like(ops), kernel_us, kernel_us, kernel_us)
    if priced.scaled_from:
        return Unmodelled(ops, kernel_us, *_scaled_either_way(priced, kernel_us), _TIMED_TOLERANCE)
    spec, program = priced.gpu.spec, priced.step.program

    def each_op(question: Callable[[Call], float]) -> Floats:
        return priced.spread(program.of_each_op(lambda call: float(sum(map(question, call.runs_as[:1])))))

    more_flops = priced.spread(uncounted_in(twin, priced.step).by_op)
    gemm_us = each_op(lambda call: 1e6 / (_peak(call, spec, priced.tf32.gemms) * _GEMM_EFFICIENCY))
    most_us = kernel_us * np.where(each_op(lambda call: family(call) is Family.OTHER), PASSES_OVER_BYTES, 1)
    most_us += more_flops * np.maximum(gemm_us, 1e-30) + each_op(lambda call: _solver_us(call, spec))
    # One that has lost its tensors is taken to move no more than the largest that has not.
    streams = each_op(lambda call: family(call) not in MULTIPLYING_FAMILIES) > 0
    most_us += each_op(lambda call: not call.arguments_known) * kernel_us[streams].max(initial=0)
    return Unmodelled(ops, kernel_us, kernel_us, np.where(ops & (priced.item != NONE), most_us, kernel_us))


def on_ranks(kernels: list[Bounded], step_ms: float) -> tuple[Bounded, Bounded]:
    """The busiest rank's kernel time, and the step.

    A step changes by no larger factor than any rank's kernels do, and by no more than all of them together.
    """
    (least, value, most, _), tolerance = np.array(kernels).T, kernels[0].tolerance
    scaled = np.array([each.applied_to(step_ms) for each in kernels]).T
    return Bounded(float(least.max()), float(value.max()), float(most.max()), tolerance), Bounded(
        float(max(scaled[0].min(), step_ms - (value - least).sum())),
        step_ms,
        float(min(scaled[2].max(), step_ms + (most - value).sum())),
        tolerance,
    )


def notices(share: float, kernel_ms: Bounded, step_ms: Bounded, names: list[str]) -> list[Notice]:
    if share < _NOTABLE_SHARE and None not in (kernel_ms.figure, step_ms.figure):
        return []
    most = 1 - (1 - share) * kernel_ms.value / kernel_ms.most if kernel_ms.most else share
    part = f"{share:.0%}" + f" to {most:.0%}" * (most - share >= 0.01)
    text = f"{part} of the kernel time has no model: chiefly {', '.join(names[:3])}."
    if step_ms.figure is None:
        bound = "a lower bound" if math.isinf(step_ms.most) else "bounds"
        text += f" So the step's time has only {bound}, and what follows from it is unknown."
        text += " A capture on any GPU would time that work."
    return [Notice("unmodelled-work", text)]


def knows_power(kernel_ms: Bounded, step_ms: Bounded) -> bool:
    """Kernels that the host hides leave the step's time alone, but not its energy."""
    doubt_ms = kernel_ms.most - kernel_ms.value
    return step_ms.figure is not None and doubt_ms <= (step_ms.tolerance - 1) * step_ms.value


def bound_by(host_ms: float, kernel_ms: Bounded) -> Bound | None:
    if kernel_ms.figure is None and kernel_ms.least < host_ms < kernel_ms.most:
        return None
    return "host" if host_ms > kernel_ms.value else "device"


def names_in(priced: PricedStep, found: Unmodelled) -> list[str]:
    """Those that could take longest first."""
    by_item = np.bincount(priced.item[found.ops], found.most_us[found.ops])
    ranked = (priced.labels[item].name for item in np.argsort(-by_item)[: np.count_nonzero(by_item)].tolist())
    return list(dict.fromkeys(ranked))


def _peak(call: Call, spec: Spec, tf32: bool = False) -> float:
    try:
        return peak_flops(multiplies_in(call), spec, tf32)
    except MissingPrecisionError:
        return peak_flops("float32", spec)


def _solver_us(call: Call, spec: Spec) -> float:
    if not isinstance(shape := geometry(call), Solver):
        return 0.0
    rate = _peak(call, spec) * _SOLVER_EFFICIENCY
    return (shape.flops + shape.uncounted_flops) / rate * 1e6 + shape.serial_us


def _scaled_either_way(priced: PricedStep, kernel_us: Floats) -> tuple[Floats, Floats]:
    """A timed kernel whose name says nothing was scaled as the memory is. It may follow the arithmetic instead."""
    if priced.scaled_from not in catalog.boards():
        return kernel_us, kernel_us
    source, spec = catalog.gpu(str(priced.scaled_from)).spec, priced.gpu.spec
    memory = source.memory_gb_per_s / spec.memory_gb_per_s
    shared = {"fp32", "fp16"} & source.flops_per_cycle.keys() & spec.flops_per_cycle.keys()
    factors = [1, *(source.peak_flops(each) / spec.peak_flops(each) / memory for each in shared)]
    guessed = [
        not (label.modelled or multiplies_nothing(label.name))
        and all(type(k) is StreamingKernel for k in own)
        for label, own in zip(priced.labels, priced.kernels, strict=True)
    ]
    is_guessed = np.array([*guessed, False])[priced.item]
    return kernel_us * np.where(is_guessed, min(factors), 1), kernel_us * np.where(
        is_guessed, max(factors), 1
    )
