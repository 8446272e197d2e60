"""One rank's recording on the fake device. Nothing is timed, so it ends a step after the recorded ones."""

import os
from collections.abc import Callable, Iterable

import torch
from msgspec.structs import replace

from torchtwin.agent.steps import Shapes
from torchtwin.emulation.fake_device.device import FakeDevice
from torchtwin.emulation.fake_device.ranks import FakeRank
from torchtwin.recorder.environment import describe_environment
from torchtwin.recorder.fake.operators import FakeRecorder
from torchtwin.recorder.fake.steps import step_of
from torchtwin.recorder.tape import Entry, Tape
from torchtwin.twin.lifetimes import main_device
from torchtwin.twin.model import Group, Rank, Twin

Optimizers = Callable[[], Iterable[torch.optim.Optimizer]]


class FakeSession:
    """Tell it of each boundary between steps until `is_complete`, or until there are no more."""

    def __init__(
        self, device: FakeDevice, rank: FakeRank | None, skip: int, steps: int, optimizers: Optimizers
    ):
        self.is_complete = False
        self._device, self._rank = device, rank
        self._skip, self._steps, self._optimizers = skip, steps, optimizers
        self._recorder: FakeRecorder | None = None
        self._tapes: list[Tape] = []
        self._groups: tuple[Group, ...] = ()
        self._position, self._process = -1, os.getpid()

    @property
    def recorded_steps(self) -> int:
        return min(len(self._tapes), self._steps)

    def boundary(self, completed: int, shapes: Shapes = ()) -> None:
        if self.is_complete or os.getpid() != self._process:
            return
        counts, self._position = completed > self._position, completed
        if self._recorder is None:
            self._recorder = FakeRecorder(self._rank) if completed >= self._skip else None
            return
        if counts:
            self._tapes.append(self._recorder.writer.tapes[-1])
        # The step after the last recorded one shows when the tensors that it left are freed.
        if len(self._tapes) > self._steps:
            self.close()
        else:
            self._recorder.next_step(self._optimizers())
            self._recorder.writer.summarising = len(self._tapes) < self._steps

    def close(self) -> None:
        if self._recorder is not None:
            self._recorder.stop(self._optimizers())
            self._groups, self._recorder = tuple(self._recorder.collectives.groups.values), None
        self.is_complete = True

    def twin(self) -> Twin:
        self.close()
        steps = tuple(map(step_of, self._tapes[: self._steps]))
        number, size = (self._rank.seat.rank, self._rank.seat.world_size) if self._rank else (0, 1)
        environment = replace(describe_environment(None, None), device_name=None, device_memory_bytes=None)
        notes = self._device.notes
        if any(main_device(step.program) == "cpu" for step in steps):
            notes.append("The script never used the GPU in its step, so the twin holds the CPU's operators.")
        if len({tuple(map(_shapes, tape.entries)) for tape in self._tapes}) > 1:
            notes.append("Shapes vary from step to step. --steps N records more of them.")
        return Twin((Rank(number, steps, self._groups),), "fake", size, environment, notes=tuple(notes))


def _shapes(entry: Entry) -> Shapes:
    return tuple(spec.shape for spec in entry.call.input_tensors)
