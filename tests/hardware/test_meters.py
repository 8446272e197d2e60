import sys
import time
from types import SimpleNamespace

import pytest

from torchtwin.hardware.meters import Meter


class NVMLError(Exception):
    pass


@pytest.fixture
def gpu(monkeypatch):
    """A GPU that draws 200 W, on a clock that the test moves."""
    state = SimpleNamespace(now=0.0)

    def by_uuid(uuid):
        if uuid != "GPU-abc":
            raise NVMLError("Not Found")
        return uuid

    state.nvml = SimpleNamespace(
        NVMLError=NVMLError,
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByUUID=by_uuid,
        nvmlDeviceGetTotalEnergyConsumption=lambda handle: 200_000 * state.now,
        nvmlDeviceGetUtilizationRates=lambda handle: SimpleNamespace(gpu=90),
    )
    monkeypatch.setitem(sys.modules, "pynvml", state.nvml)
    monkeypatch.setattr(time, "perf_counter", lambda: state.now)
    return state


def test_energy_and_mean_power_of_a_span(gpu):
    with Meter("abc").measuring() as used:
        gpu.now += 2
    assert (used.energy_j, used.power_w, used.utilization, used.reason) == (400, 200, 0.9, None)


def test_a_span_too_short_for_the_counter_is_unknown(gpu):
    with Meter("abc").measuring() as used:
        gpu.now += 0.05
    assert used.energy_j is None
    assert "0.5 s" in used.reason


@pytest.mark.parametrize(("uuid", "reason"), [(None, "only NVIDIA"), ("other", "Not Found")])
def test_an_absent_gpu_gives_a_reason(gpu, uuid, reason):
    with Meter(uuid).measuring() as used:
        gpu.now += 2
    assert used.power_w is None
    assert reason in used.reason


@pytest.mark.gpu
def test_a_real_gpu_draws_power():
    import torch

    meter = Meter(torch.cuda.get_device_properties(0).uuid)
    with meter.measuring() as used:
        time.sleep(1)
    assert 0 < used.power_w <= meter.power_limit_w()
