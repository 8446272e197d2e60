"""Recording on the fake device in this process, for code of our own that can be run as any rank."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from torchtwin.agent.steps import Boundary
from torchtwin.agent.torch_hooks import watch_new_optimizers
from torchtwin.errors import TorchtwinError
from torchtwin.fake_cuda.device import FakeDevice
from torchtwin.fake_cuda.rank_setup import RankSetup
from torchtwin.fake_cuda.ranks import FakeRank
from torchtwin.hardware.gpus.identity import Identity
from torchtwin.patches import Patches
from torchtwin.recorder.fake.graphs import record_graphs
from torchtwin.recorder.fake.session import FakeSession
from torchtwin.recorder.fake.world import Recording, record_ranks
from torchtwin.torch_private.compiler.frames import stay_out_of_graphs
from torchtwin.torch_private.compiler.marks import mark_compiled_code
from torchtwin.twin import Twin

Build = Callable[[], Callable[[], object]]
"""Sets a job up on "cuda", and returns the function that runs one step."""


class FakeJob:
    def __init__(self, device: FakeDevice, rank: FakeRank) -> None:
        self.device, self.rank = device, rank
        self.optimizers: list[torch.optim.Optimizer] = []

    def record(self, step: Callable[[], object], *, skip: int = 0, follow: bool = False) -> Twin:
        """With `follow` it is run once more, which shows when the tensors that it leaves are freed."""
        session = FakeSession(self.device, self.rank, skip, 1, lambda: self.optimizers)
        try:
            session.boundary(Boundary(0))
            for completed in range(1, skip + follow + 2):
                step()
                session.boundary(Boundary(completed))
        finally:
            session.close()
        return session.twin()


@contextmanager
def fake_job(setup: RankSetup, gpu: Identity | None = None) -> Iterator[FakeJob]:
    """Inside it, "cuda" is the fake device, and torch.distributed is initialised as that rank."""
    if dist.is_initialized():
        raise TorchtwinError("torch.distributed is already initialised here, so a job cannot be faked.")
    with (
        FakeDevice(count=setup.gpus, gpu=gpu) as device,
        Patches() as patches,
        torch.random.fork_rng(devices=[]),
    ):
        patches.set_variables(setup.variables())
        patches.callback(mark_compiled_code())
        stay_out_of_graphs(patches, lambda _, graph: graph)
        job = FakeJob(device, FakeRank(setup, device.gpus.notices, patches))
        patches.callback(watch_new_optimizers(job.optimizers.append))
        record_graphs(device.gpus, job.rank)
        torch.cuda.set_device(setup.rank % setup.gpus)
        dist.init_process_group("nccl")
        try:
            yield job
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()


def record_rank(
    build: Build, *, world_size: int = 1, rank: int = 0, skip: int = 1, gpu: Identity | None = None
) -> Twin:
    """One step of one rank. DDP needs a `skip` of 2 to have settled on its buckets."""
    return _record(build, RankSetup(rank=rank, world_size=world_size), skip, gpu).twin


def record_world(build: Build, *, world_size: int, skip: int = 1) -> Twin:
    """One step of every rank. `build` is called once for each stage of a pipeline."""
    return record_ranks(RankSetup(world_size=world_size), lambda setup: _record(build, setup, skip))


def _record(build: Build, setup: RankSetup, skip: int, gpu: Identity | None = None) -> Recording:
    with fake_job(setup, gpu) as job:
        twin = job.record(build(), skip=skip, follow=True)
        return Recording(twin, tuple(job.rank.groups), job.rank.sent)
