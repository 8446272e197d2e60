"""What a user may set of a GPU and its host."""

from dataclasses import dataclass

import numpy as np

from torchtwin.errors import TorchtwinError
from torchtwin.estimator.priced_step import UnsuitableTargetError
from torchtwin.hardware.gpus.target import Gpu

_ABOVE_IDLE = 1.15
_LARGEST_SETTING = 1_000_000


@dataclass(frozen=True)
class Settings:
    clock_mhz: float | None = None
    power_limit_w: float | None = None
    host_us: float | None = None
    """If given, it replaces both the target's figure and any host times that the twin holds."""
    within_percent: float | None = None
    """If given, the clocks are swept."""

    def __post_init__(self) -> None:
        for flag, value in {"--host-us": self.host_us, "--within": self.within_percent}.items():
            if value is not None and not 0 <= value <= _LARGEST_SETTING:
                raise TorchtwinError(
                    f"{flag} cannot be {value:g}. Give a number from 0 to {_LARGEST_SETTING:,}."
                )


def check_settings(gpu: Gpu, settings: Settings) -> None:
    spec, clock, limit = gpu.spec, settings.clock_mhz, settings.power_limit_w
    if clock is not None and not spec.min_clock_mhz <= clock <= spec.clock_mhz:
        raise UnsuitableTargetError(
            f"{gpu.name} cannot run at a clock of {clock:g} MHz: its range is {spec.min_clock_mhz:g} to "
            f"{spec.clock_mhz:g} MHz. For a faster design, set `clock` in a target file."
        )
    least = float(np.ceil(gpu.curve.idle_w[0] * _ABOVE_IDLE))
    if limit is not None and not least <= limit <= spec.power_limit_w:
        raise UnsuitableTargetError(
            f"{gpu.name} cannot keep to a power limit of {limit:g} W: its range is {least:g} to "
            f"{spec.power_limit_w:g} W. For a stronger board, set `power_limit` in a target file."
        )
