"""Who turns autograd's anomaly detection on, and running steps without it."""

import sys
from collections.abc import Callable

import torch

from torchtwin.diagnosis.inside.start import calling_line
from torchtwin.diagnosis.protocol import Line
from torchtwin.patches import replace


class AnomalyMode:
    def __init__(self) -> None:
        self.turned_on_at: Line | None = None
        self._set, self._wanted, self._is_muted = torch.set_anomaly_enabled, (False, True), False
        replace(torch, "set_anomaly_enabled", self._watched)

    def mute(self, is_muted: bool) -> None:
        self._is_muted = is_muted
        self._set(self._wanted[0] and not is_muted, self._wanted[1])

    def begin_step(self) -> None:
        """Only what is on in a step counts."""
        self.turned_on_at = self.turned_on_at if self._wanted[0] else None

    def _watched(self, _: Callable[..., None]) -> Callable[..., None]:
        def set_enabled(enabled: bool, check_nan: bool = True) -> None:
            if enabled and not self._wanted[0]:
                self.turned_on_at = calling_line(sys._getframe(1), users_first=True)
            self._wanted = enabled, check_nan
            self.mute(self._is_muted)

        return set_enabled
