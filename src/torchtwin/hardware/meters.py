"""Reading a GPU's energy, power and utilisation through NVML."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

_SHORTEST_SPAN_S = 0.5  # The energy counter moves only every 20 to 100 ms.


@dataclass
class Consumption:
    """What a GPU used over a span. The figures are filled in when the span ends."""

    seconds: float = 0.0
    energy_j: float | None = None
    power_w: float | None = None
    """The mean."""
    utilization: float | None = None
    """The share of the driver's last sample period in which a kernel ran, from 0 to 1."""
    reason: str | None = None
    """Why the energy is unknown, if it is."""


class Meter:
    """One GPU's sensors. A reading that the GPU or its driver cannot give is None, and `reason` says why."""

    def __init__(self, uuid: object | None) -> None:
        """`uuid` is `torch.cuda.get_device_properties(device).uuid`, or None for any other kind of device.

        Indices would not do: NVML's ignore CUDA_VISIBLE_DEVICES.
        """
        self.reason: str | None = None
        self._nvml: Any = None
        self._handle: Any = None
        if uuid is None:
            self.reason = "energy is measured through NVML, which only NVIDIA GPUs have"
            return
        try:
            import pynvml
        except ImportError:
            self.reason = "nvidia-ml-py is not installed"
            return
        name = str(uuid)
        try:
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(
                name if name[:4] in ("GPU-", "MIG-") else f"GPU-{name}"
            )
            self._nvml = pynvml
        except pynvml.NVMLError as error:
            self.reason = f"NVML cannot open the GPU: {error}"

    def energy_j(self) -> float | None:
        """Since the driver was loaded. GPUs before Volta have no such counter."""
        return self._read("energy", lambda nvml, gpu: nvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000)

    def power_w(self) -> float | None:
        return self._read("power", lambda nvml, gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000)

    def power_limit_w(self) -> float | None:
        return self._read("power limit", lambda nvml, gpu: nvml.nvmlDeviceGetEnforcedPowerLimit(gpu) / 1000)

    def utilization(self) -> float | None:
        return self._read("utilisation", lambda nvml, gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100)

    def clock_mhz(self) -> float | None:
        return self._read("clock", lambda nvml, gpu: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM))

    @contextmanager
    def measuring(self) -> Iterator[Consumption]:
        """Measure a span of half a second or more. Synchronise the device at its start and its end."""
        used = Consumption()
        before, started = self.energy_j(), time.perf_counter()
        yield used
        used.seconds, after = time.perf_counter() - started, self.energy_j()
        if before is None or after is None:
            used.reason = self.reason
        elif used.seconds < _SHORTEST_SPAN_S or after <= before:
            used.reason = f"the GPU's energy counter needs a run of {_SHORTEST_SPAN_S} s or more"
        else:
            used.energy_j, used.power_w = after - before, (after - before) / used.seconds
        used.utilization = self.utilization()

    def _read(self, what: str, query: Callable[[Any, Any], float]) -> float | None:
        if self._nvml is None:
            return None
        try:
            return float(query(self._nvml, self._handle))
        except self._nvml.NVMLError as error:
            self.reason = f"NVML cannot read the GPU's {what}: {error}"
            return None
