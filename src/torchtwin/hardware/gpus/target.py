"""A target: a device's figures, the constants that were fitted for it, and how far to trust them."""

from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from torchtwin.hardware.gpus.spec import Spec
from torchtwin.hardware.gpus.tuning import Tuning
from torchtwin.twin import Floats

Basis = Literal["fitted", "same chip", "spec sheet", "calibrated"]
"""What the constants come from: measurements of this board, of another board with its chip, of other chips
only, or `calibrate device`."""


class Evidence(Struct, frozen=True):
    basis: Basis
    error_percent: float | None
    """The mean absolute error on cases of this kind that were left out of the fit."""
    sources: tuple[str, ...] = ()


class ClockCurve(Struct, frozen=True):
    clock_mhz: tuple[float, ...]
    idle_w: tuple[float, ...]
    voltage: tuple[float, ...]
    """As a multiple of the lowest."""

    def idle_at(self, clock_mhz: ArrayLike) -> Floats:
        return np.asarray(np.interp(np.asarray(clock_mhz, np.float64), self.clock_mhz, self.idle_w))

    def voltage_at(self, clock_mhz: ArrayLike) -> Floats:
        return np.asarray(np.interp(np.asarray(clock_mhz, np.float64), self.clock_mhz, self.voltage))

    def scaled(self, clock: float = 1.0, idle: float = 1.0) -> "ClockCurve":
        clocks, watts = (
            tuple(x * by for x in xs) for xs, by in ((self.clock_mhz, clock), (self.idle_w, idle))
        )
        return ClockCurve(clocks, watts, self.voltage)


class Gpu(Struct, frozen=True):
    name: str
    spec: Spec
    tuning: Tuning
    curve: ClockCurve
    time: Evidence
    power: Evidence
    price_per_hour: float | None = None


CPU_TERMS = ("a call", "a million FLOPs or elements", "a MB read", "a MB written", "a MB beyond the cache")


class Cpu(Struct, frozen=True):
    """A host that `calibrate device` measured."""

    name: str
    threads: int
    memory_bytes: int
    costs: dict[str, tuple[float, ...]]
    """For each kind of operator, the microseconds that each of CPU_TERMS takes."""
    time: Evidence
    price_per_hour: float | None = None


Target = Gpu | Cpu
