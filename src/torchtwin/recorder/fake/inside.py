"""The hook that `capture --fake` puts inside the user's processes."""

import sys
from typing import Any

from torchtwin.agent.link import Link
from torchtwin.agent.patches import Patches
from torchtwin.emulation.fake_device.checkpoints import Checkpoints
from torchtwin.emulation.fake_device.device import FakeDevice
from torchtwin.emulation.fake_device.failures import lack_behind, traceback_without_us
from torchtwin.emulation.fake_device.ranks import FakeRank
from torchtwin.emulation.launchers import start_only
from torchtwin.recorder.fake.protocol import FakeSettings, Launch, Traffic
from torchtwin.recorder.fake.session import FakeSession
from torchtwin.recorder.inside import ScriptCapture
from torchtwin.recorder.protocol import Outcome


def install(link: Link) -> None:
    FakeCapture(link, link.settings(FakeSettings))


class FakeCapture(ScriptCapture):
    def __init__(self, link: Link, settings: FakeSettings) -> None:
        self._seat, self._is_settled = settings.seat, settings.is_settled
        self._device = FakeDevice(count=self._seat.gpus)
        self._device.install()
        remarks, patches = self._device.gpus.remarks, Patches()
        self._rank = FakeRank(self._seat, remarks, patches)
        self._checkpoints = Checkpoints(link.folder, remarks)
        self._checkpoints.install(patches)
        start_only(patches, self._seat.rank, self._launching)
        sys.excepthook = self._report_failure
        super().__init__(link, settings.capture)

    def _new_session(self) -> Any:
        skip, steps = self._settings.skip, self._settings.steps
        return FakeSession(self._device, self._rank, skip, steps, lambda: self._finder.optimizers)

    def _conclude(self) -> Outcome:
        outcome = super()._conclude()
        self._checkpoints.tidy()
        if outcome.twin is not None:
            self._link.send("traffic", Traffic(tuple(self._rank.groups), self._rank.sent))
        return outcome

    def _report_failure(self, kind: type[BaseException], error: BaseException, _: object) -> None:
        self._checkpoints.tidy()
        if lack := lack_behind(error):
            self._link.send_last("lack", lack)
        sys.stderr.write(traceback_without_us(error))
        self._link.send("notes", self._device.notes)

    def _launching(self, nodes: int, per_node: int) -> None:
        if not self._is_settled:
            self._link.send_last("launch", Launch(nodes, per_node))
