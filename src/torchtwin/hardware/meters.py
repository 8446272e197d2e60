"""Reading a GPU's energy, power and utilisation through NVML."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

# The energy counter moves only every 20 to 100 ms. NVML's reading of power would not do: on newer GPUs it is the
# mean of the last second.
_SHORTEST_SPAN_S, _LONGEST_PERIOD_S, _POLL_S = 0.5, 1.0, 0.002


class _Step(NamedTuple):
    at_s: float
    before_j: float
    after_j: float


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
    was_too_short: bool = False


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
        try:
            pynvml.nvmlInit()
            handle = _whole_gpu(pynvml, str(uuid).removeprefix("GPU-").removeprefix("MIG-"))
        except pynvml.NVMLError as error:
            self.reason = f"NVML cannot open the GPU: {error}"
            return
        if handle is None:
            self.reason = "the GPU is split by MIG, and its sensors cover all the slices together"
        else:
            self._nvml, self._handle = pynvml, handle

    def power_limit_w(self) -> float | None:
        return self._read("power limit", lambda nvml, gpu: nvml.nvmlDeviceGetEnforcedPowerLimit(gpu) / 1000)

    @contextmanager
    def measuring(self) -> Iterator[Consumption]:
        """Measure a span of half a second or more. Synchronise the device at its start and its end.

        The counter moves in steps, so readings at the span's ends would be off by up to a step each. The power
        is that between its first and last step within the span. Finding the last holds the end up by two more.
        """
        used, ended, found = Consumption(), threading.Event(), list[_Step | None]()
        watcher = threading.Thread(target=lambda: found.append(self._next_step(ended)), daemon=True)
        if self._nvml is not None:
            watcher.start()
        started = time.perf_counter()
        try:
            yield used
        finally:
            used.seconds = time.perf_counter() - started
            ended.set()
        used.reason = self.reason
        if self._nvml is None:
            return
        used.utilization = self._read(
            "utilisation", lambda nvml, gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100
        )
        watcher.join()
        if found[0] and used.seconds >= _SHORTEST_SPAN_S:
            used.power_w = self._power_since(found[0])
        used.energy_j = used.power_w and used.power_w * used.seconds
        if used.power_w:
            used.reason = None
        elif self._energy_j() is None:
            used.reason = self.reason
        elif used.seconds < _SHORTEST_SPAN_S:
            used.was_too_short = True
            used.reason = f"the GPU's energy counter needs a run of {_SHORTEST_SPAN_S} s or more"
        else:
            used.reason = "the GPU's energy counter moved too seldom during the run"

    def _power_since(self, first: _Step) -> float | None:
        never = threading.Event()
        after = self._next_step(never)
        later = after and self._next_step(never)
        if not (after and later) or after.before_j <= first.after_j:
            return None
        # The whole span gives the period far more exactly than the one that was just seen.
        periods = round((after.at_s - first.at_s) / (later.at_s - after.at_s))
        if periods < 2:
            return None
        return (after.before_j - first.after_j) / ((after.at_s - first.at_s) * (periods - 1) / periods)

    def _next_step(self, cancelled: threading.Event) -> _Step | None:
        before, deadline = self._energy_j(), time.perf_counter() + _LONGEST_PERIOD_S
        while before is not None and time.perf_counter() < deadline and not cancelled.wait(_POLL_S):
            if (after := self._energy_j()) is not None and after != before:
                return _Step(time.perf_counter(), before, after)
        return None

    def _energy_j(self) -> float | None:
        """Since the driver was loaded. GPUs before Volta have no such counter."""
        return self._read("energy", lambda nvml, gpu: nvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000)

    def _read(self, what: str, query: Callable[[Any, Any], float]) -> float | None:
        if self._nvml is None:
            return None
        try:
            return float(query(self._nvml, self._handle))
        except self._nvml.NVMLError as error:
            self.reason = f"NVML cannot read the GPU's {what}: {error}"
            return None


def _whole_gpu(nvml: Any, uuid: str) -> Any:
    """None for a MIG slice, to which CUDA gives its own UUID or that of its board."""
    try:
        handle = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except nvml.NVMLError:
        nvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
        return None
    with suppress(nvml.NVMLError):  # a GPU that has no MIG
        if nvml.nvmlDeviceGetMigMode(handle)[0] == nvml.NVML_DEVICE_MIG_ENABLE:
            return None
    return handle
