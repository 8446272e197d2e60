"""One rank's recording on the fake device, where nothing is timed."""

import dataclasses
from functools import cached_property

from msgspec.structs import replace

from torchtwin.errors import Notice
from torchtwin.fake_cuda.device import FakeDevice
from torchtwin.fake_cuda.ranks import FakeRank
from torchtwin.recorder.environment import describe_environment
from torchtwin.recorder.fake.operators import FakeRecorder
from torchtwin.recorder.fake.stalls import StallWatch, stalls_of
from torchtwin.recorder.loading import loading_of
from torchtwin.recorder.observations import Observation, StepMode
from torchtwin.recorder.session import Optimizers, Session
from torchtwin.recorder.unprofiled import step_of
from torchtwin.twin import Rank, Step, Twin, main_device

_NOMINAL_OP_S = 5e-4


class FakeSession(Session):
    def __init__(
        self,
        device: FakeDevice,
        rank: FakeRank | None,
        skip: int,
        steps: int,
        optimizers: Optimizers,
        usual_shapes: bool = False,
        stalls: StallWatch | None = None,
    ) -> None:
        super().__init__(skip, steps, optimizers, usual_shapes=usual_shapes)
        self._device, self._rank, self._stalls = device, rank, stalls

    def twin(self) -> Twin:
        self.close()
        steps = tuple(map(step_of, self.findings.tapes[: self._steps]))
        if self._stalls:
            steps = tuple(map(self._with_loading, steps, self.recorded))
        number, size = (self._rank.setup.rank, self._rank.setup.world_size) if self._rank else (0, 1)
        environment = replace(
            describe_environment(None),
            device_name=None,
            device_memory_bytes=None,
            fake_gpu=self._device.gpus.questions.seen(),
        )
        notes = self._device.notes
        if any(main_device(step.program) == "cpu" for step in steps):
            notes.append(
                Notice(
                    "no-gpu-work",
                    "The script never used the GPU in its step, so the twin holds the CPU's operators.",
                )
            )
        if self.findings.shapes_vary():
            notes.append(
                Notice("shapes-vary", "Shapes vary from step to step. --steps N records more of them.")
            )
        return Twin(
            (Rank(number, steps, self.findings.groups),), "fake", size, environment, notes=tuple(notes)
        )

    @cached_property
    def nominal_s(self) -> float:
        return (len(self.findings.tapes[0].entries) + 1) * _NOMINAL_OP_S

    def _with_loading(self, step: Step, recorded: Observation) -> Step:
        """From the later steps, since the first ones open files and fill caches."""
        seen = self.findings.of(StepMode.WATCH) or self.findings.of(StepMode.RECORD, StepMode.FOLLOW)
        timed = [each.intake for each in seen[len(seen) // 2 :]]
        stalls = stalls_of(recorded.intake, timed, len(step.program))
        return dataclasses.replace(step, loading=loading_of(timed, [], stalls))

    def _gpu_in_use(self) -> None:
        return None

    def _new_recorder(self) -> FakeRecorder:
        recorder = FakeRecorder(self._rank)
        if self._stalls:
            self._stalls.ops_so_far = lambda: len(recorder.writer.tapes[-1].entries)
        return recorder

    def _schedule(self) -> list[StepMode]:
        return []
