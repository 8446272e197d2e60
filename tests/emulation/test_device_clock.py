"""The GPU's clock with no GPU: on the fake device, with a driver that runs our kernels at once on the host."""

import ctypes
import time

import pytest
import torch
import torch.distributed as dist
from cuda.bindings import driver as real_driver

from torchtwin.emulation.settings import World
from torchtwin.emulation.step_log import overlaps
from torchtwin.emulation.world import emulated
from torchtwin.fake_cuda.device import FakeDevice


class Driver:
    def __getattr__(self, name):
        return lambda *arguments: (0, None)

    def cuModuleGetFunction(self, module, name):
        return 0, getattr(self, name.decode().removeprefix("torchtwin_"))

    def cuLaunchKernel(self, kernel, *arguments):
        pointers = (ctypes.c_uint64 * 5).from_address(arguments[-2])
        address, *others = (ctypes.c_uint64.from_address(each).value for each in pointers)
        kernel((ctypes.c_int64 * 3).from_address(address), *others)
        return (0,)

    def stamp(self, stamps, *_):
        stamps[0] = time.time_ns()

    def transfer(self, stamps, demands, nanoseconds, *_):
        stamps[1] = stamps[0] + nanoseconds
        time.sleep(nanoseconds / 1e9)
        stamps[2] = time.time_ns()

    def stretch(self, stamps, since, millionths, *_):
        stamps[0] = time.time_ns()
        time.sleep((stamps[0] - ctypes.c_int64.from_address(since).value) * millionths / 1e15)
        stamps[1] = time.time_ns()


def steps(cluster, monkeypatch, driver, **what_if):
    monkeypatch.setattr("torchtwin.emulation.communicator.unseen", lambda action: action())
    with FakeDevice(real_values=True), emulated(World(cluster=cluster, size=8, **what_if)) as emulation:
        monkeypatch.setattr("torchtwin.emulation.timer_kernels.driver", driver)
        for name in ("Event", "Stream"):
            monkeypatch.setattr(f"torchtwin.emulation.device_clock.{name}", getattr(torch.cuda, name))
        for _ in range(2):
            emulation.lap()
            time.sleep(0.02)
            dist.all_reduce(torch.ones(10**6, device="cuda"))
            count = torch.ones(1, device="cuda")
            dist.all_reduce(count, async_op=True).wait()
            torch.cuda.current_stream().wait_stream(torch.cuda.Stream())
        assert count.item() == 8
        return emulation.lap().split(), list(emulation.notes)


def test_a_step_is_split_by_the_gpus_stamps(cluster, monkeypatch):
    split, notes = steps(cluster, monkeypatch, Driver(), straggler=2.0)
    assert not notes
    assert split.peer_wait >= 0.02
    assert split.exposed - split.peer_wait >= 0.9 * split.operations["all_reduce"].seconds > 0.005
    assert split.total - split.exposed >= 0.02


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a driver")
def test_the_host_takes_over_where_there_is_no_nvidia_driver(cluster, monkeypatch):
    split, notes = steps(cluster, monkeypatch, real_driver)
    assert "the host timed" in notes[0]
    assert split.exposed + split.hidden >= 0.99 * split.operations["all_reduce"].seconds


@pytest.mark.parametrize(
    ("some", "others", "both"),
    [([(0, 4)], [(1, 2), (3, 9)], [(1, 2), (3, 4)]), ([(0, 1)], [(1, 2)], []), ([(2, 1)], [(0, 3)], [])],
)
def test_overlaps(some, others, both):
    assert overlaps(some, others) == overlaps(others, some) == both
