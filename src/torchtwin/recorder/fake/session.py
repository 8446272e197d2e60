"""One rank's recording on the fake device, where nothing is timed."""

from functools import cached_property

from msgspec.structs import replace

from torchtwin.errors import Notice
from torchtwin.fake_cuda.device import FakeDevice
from torchtwin.fake_cuda.ranks import FakeRank
from torchtwin.recorder.environment import describe_environment
from torchtwin.recorder.fake.operators import FakeRecorder
from torchtwin.recorder.fake.steps import step_of
from torchtwin.recorder.observations import StepMode
from torchtwin.recorder.session import Optimizers, Session
from torchtwin.twin import Rank, Twin, main_device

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
    ) -> None:
        super().__init__(skip, steps, optimizers, usual_shapes=usual_shapes)
        self._device, self._rank = device, rank

    def twin(self) -> Twin:
        self.close()
        steps = tuple(map(step_of, self.findings.tapes[: self._steps]))
        number, size = (self._rank.setup.rank, self._rank.setup.world_size) if self._rank else (0, 1)
        environment = replace(describe_environment(None, None), device_name=None, device_memory_bytes=None)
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

    def _gpu_in_use(self) -> None:
        return None

    def _new_recorder(self) -> FakeRecorder:
        return FakeRecorder(self._rank)

    def _schedule(self) -> list[StepMode]:
        return []
