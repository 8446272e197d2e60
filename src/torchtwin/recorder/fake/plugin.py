"""The plug-in of `capture --fake`."""

from functools import partial
from typing import Any

from torchtwin.agent.link import Link
from torchtwin.agent.plan import Plan
from torchtwin.agent.steps import Boundary
from torchtwin.agent.view.paths import Paths
from torchtwin.emulation.launchers import start_only
from torchtwin.fake_cuda.checkpoints import Checkpoints
from torchtwin.fake_cuda.deepspeed_ops import stand_in_for_deepspeed
from torchtwin.fake_cuda.device import FakeDevice
from torchtwin.fake_cuda.failures import lack_behind
from torchtwin.fake_cuda.ranks import FakeRank
from torchtwin.fake_cuda.weights.loaders import load_without_weights
from torchtwin.patches import Patches
from torchtwin.recorder.choice import Choice
from torchtwin.recorder.fake.graphs import record_graphs
from torchtwin.recorder.fake.protocol import FakeSettings, Launch, Traffic
from torchtwin.recorder.fake.session import FakeSession
from torchtwin.recorder.fake.stalls import StallWatch
from torchtwin.recorder.memory_watch import MemoryWatch
from torchtwin.recorder.plugins import Capture
from torchtwin.recorder.protocol import Outcome


class FakeCapture(Capture):
    def __init__(self, link: Link, plan: Plan) -> None:
        self._fake = settings = link.read("settings", FakeSettings)
        self._device = FakeDevice(count=settings.setup.gpus, gpu=settings.gpu)
        self._device.install()
        notices, patches = self._device.gpus.notices, Patches()
        self._rank = FakeRank(settings.setup, notices, patches)
        assert plan.view is not None
        view = Paths(str(link.folder), *plan.view)

        def is_real(path: str) -> bool:
            return view.is_real(view.name(path))

        Checkpoints(notices, is_real).install(patches)
        load_without_weights(patches, notices, link.folder / "weights", is_real)
        stand_in_for_deepspeed(patches)
        start_only(patches, settings.setup.rank, self._launching)
        patches.when_imported("transformers.generation.utils", partial(_search_to_full_length, patches))
        self._stalls = StallWatch(patches)
        super().__init__(link, plan)
        record_graphs(self._device.gpus, self._rank, self.steps)

    def boundary(self, step: Boundary) -> None:
        self._stalls.between_steps(partial(super().boundary, step))

    def explain(self, error: BaseException) -> str | None:
        self.link.send("notes", list(map(str, self._device.notes)))
        return None if self._chooser.has_measured else lack_behind(error)

    def _new_session(self, skip: int) -> FakeSession:
        steps, usual_shapes = self.settings.steps, self.settings.steps == 1 and not self._pinned
        return FakeSession(
            self._device, self._rank, skip, steps, lambda: self.steps.optimizers, usual_shapes, self._stalls
        )

    def _watch_memory(self) -> MemoryWatch:
        return MemoryWatch(self.steps, self._new_session, is_fake=True)

    def _outcome(self, choice: Choice, *, has_ended: bool = False) -> Outcome:
        self.link.send("traffic", Traffic(tuple(self._rank.groups), self._rank.sent))
        return super()._outcome(choice, has_ended=has_ended)

    def _has_peers(self) -> bool:
        return False

    def _launching(self, nodes: int, per_node: int) -> None:
        if not self._fake.is_settled:
            self.link.send_last("launch", Launch(nodes, per_node))


def _search_to_full_length(patches: Patches, generation: Any) -> None:
    """A beam search asks its scores whether it can still improve, and made-up ones would end it at once."""

    def has_unfinished(improves: Any, finished: Any, must_stop: Any, *_: object) -> Any:
        return ~must_stop.all()

    patches.set(
        generation.GenerationMixin, "_beam_search_has_unfinished_sequences", staticmethod(has_unfinished)
    )
