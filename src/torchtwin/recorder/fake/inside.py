"""The hook that `capture --fake` puts inside the user's processes."""

import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from torchtwin.emulation.fake_device.device import FakeDevice
from torchtwin.emulation.fake_device.failures import lack_behind, traceback_without_us
from torchtwin.emulation.fake_device.keepsafe import Keepsafe
from torchtwin.emulation.fake_device.patches import Patches, returning
from torchtwin.emulation.fake_device.ranks import FakeRank
from torchtwin.launch.link import Link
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
        self._keepsafe = Keepsafe(Path(settings.scratch), remarks)
        self._keepsafe.install(patches)
        self._start_only_this_rank(patches)
        sys.excepthook = self._report_failure
        super().__init__(link, settings.capture)

    def _new_session(self) -> Any:
        skip, steps = self._settings.skip, self._settings.steps
        return FakeSession(self._device, self._rank, skip, steps, lambda: self._finder.optimizers)

    def _conclude(self) -> Outcome:
        outcome = super()._conclude()
        self._keepsafe.tidy()
        if outcome.twin is not None:
            self._link.send("traffic", Traffic(tuple(self._rank.groups), self._rank.sent))
        return outcome

    def _report_failure(self, kind: type[BaseException], error: BaseException, _: object) -> None:
        self._keepsafe.tidy()
        if lack := lack_behind(error):
            self._link.send_last("lack", lack)
        sys.stderr.write(traceback_without_us(error))
        self._link.send("notes", self._device.notes)

    def _start_only_this_rank(self, patches: Patches) -> None:
        def launch_agent(config: Any, entrypoint: Any, args: list[Any], *_: Any, **__: Any) -> Any:
            self._launching(Launch(config.max_nodes, config.nproc_per_node))
            if callable(entrypoint):
                return {self._seat.rank: entrypoint(*args)}
            return os.execvp(entrypoint, [entrypoint, *map(str, args)])

        def start_processes(
            fn: Callable[..., Any], args: Any = (), nprocs: int = 1, *_: Any, **__: Any
        ) -> Any:
            self._launching(Launch(1, nprocs))
            fn(self._seat.rank % nprocs, *args)
            return SimpleNamespace(join=returning(True))

        patches.set(importlib.import_module("torch.distributed.launcher.api"), "launch_agent", launch_agent)
        for module in (torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]):
            patches.set(module, "start_processes", start_processes)

    def _launching(self, launch: Launch) -> None:
        if not self._is_settled:
            self._link.send_last("launch", launch)
