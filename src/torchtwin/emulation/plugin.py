"""The plug-in of `emulate`, which reports each step of a real rank."""

import math
import os
from collections import deque
from pathlib import Path
from time import perf_counter

import torch

from torchtwin.agent.link import Link
from torchtwin.agent.plan import Plan
from torchtwin.agent.plugin import Plugin
from torchtwin.agent.steps import Boundary, Change
from torchtwin.agent.torch_hooks import gpu_in_use
from torchtwin.emulation.launchers import start_only
from torchtwin.emulation.rank_clocks import TimedStep
from torchtwin.emulation.settings import RANK_VARIABLE, Run
from torchtwin.emulation.world import Emulation
from torchtwin.errors import Notice
from torchtwin.patches import Patches
from torchtwin.torch_private.failures import needs_a_gpu

_FEWEST_STEPS = 3


class RealRank(Plugin):
    def __init__(self, link: Link, plan: Plan) -> None:
        self._run, self._index = link.read("settings", Run), int(os.environ[RANK_VARIABLE])
        self._world = world = self._run.worlds[self._index]
        start_only(Patches(), world.rank)
        if len(world.real_ranks) > 1 and (gpus := torch.cuda.device_count()):
            # Real ranks share the GPUs where there are too few, which NCCL would refuse.
            os.environ["LOCAL_RANK"] = str(int(world.variables()["LOCAL_RANK"]) % gpus)
        self._emulation = Emulation(
            world, lambda error: link.send_last("gave_up", str(error)), self._joined, link.folder / "store"
        )
        self._laps: deque[TimedStep] = deque()
        self._process: int | None = None
        self._began = self._is_warm = False
        self._measuring_since, self._measured, self._notes_sent = perf_counter(), 0, 0
        super().__init__(link, plan)

    def boundary(self, step: Boundary) -> None:
        awaited = self.steps.expects_training or self.steps.expects_rollout
        if self._process is None and step.completed >= self.steps.skip + _FEWEST_STEPS and not awaited:
            self.link.send_last("alone", (self._index, None))
        if self._process != os.getpid():
            return
        lap = self._emulation.lap()
        if self._began and step.typical:
            self._laps.append(lap)
        self._began, self._measured = True, self._measured + self._is_warm
        if not self._is_warm and step.completed >= self.steps.skip:
            self._report(all_steps=True)
            self._send("warm")
            self._note_other_device()
            self._is_warm, self._measuring_since = True, perf_counter()
        is_late = (
            perf_counter() - self._measuring_since > self._run.seconds and self._measured >= _FEWEST_STEPS
        )
        if (is_late or self._measured >= (self._run.steps or math.inf)) and not awaited:
            self._report(all_steps=True)
            self.link.send_last("stopped", (self._index, None))
        self._report(all_steps=False)
        if step.completed >= 1:
            self._emulation.play_peers()

    def restart(self, change: Change) -> None:
        if change == "evaluation":  # a lap cannot begin again
            return
        if self._process == os.getpid():
            self._report(all_steps=True)
            self._send("restart", change)
        if change != "phase":
            self._began = self._is_warm = False
            self._measured = 0

    def explain(self, error: BaseException) -> str | None:
        if not needs_a_gpu(error) or torch.cuda.is_available():
            return None
        return (
            "the script needs a GPU, and PyTorch finds none here. emulate runs its compute for real. To "
            f"predict the job with no GPU, use `torchtwin capture --fake --world-size {self._world.size}` "
            "and then `torchtwin estimate --cluster`."
        )

    def finish(self, *, failed: bool) -> None:
        if self._process == os.getpid():
            self._report(all_steps=True)
            self._send("ended", self.steps.census())
            self._emulation.clock.close()

    def _joined(self) -> None:
        self._process = os.getpid()
        self._send("joined")

    def _report(self, *, all_steps: bool) -> None:
        while self._laps and (all_steps or self._laps[0].is_over()):
            self._send("step", self._laps.popleft().split())
        for note in list(self._emulation.notes)[self._notes_sent :]:
            self._send("note", note)
            self._notes_sent += 1

    def _note_other_device(self) -> None:
        target = self._world.cluster.target
        device = "CPU" if (gpu := gpu_in_use()) is None else torch.cuda.get_device_name(gpu)
        if target and Path(target).stem.partition("-")[0].lower() not in device.lower():
            self._emulation.note(
                Notice(
                    "other-device",
                    f"compute ran on this machine's {device}, not on the cluster's {target}, so the step and the share "
                    "of communication in it will differ there. `torchtwin capture --fake` and `torchtwin estimate "
                    "--cluster` predict those.",
                )
            )

    def _send(self, kind: str, body: object = None) -> None:
        self.link.send(kind, (self._index, body))
