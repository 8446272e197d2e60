"""The hook that runs inside the user's command, and reports each step of a real rank."""

import math
import os
import sys
import threading
from collections import deque
from multiprocessing.util import Finalize
from pathlib import Path
from time import perf_counter
from typing import Any, NoReturn

import torch

from torchtwin.agent.link import Link
from torchtwin.agent.patches import Patches
from torchtwin.agent.steps import StepFinder
from torchtwin.emulation.fake_device.failures import needs_a_gpu
from torchtwin.emulation.launchers import start_only
from torchtwin.emulation.old_files import OldFiles
from torchtwin.emulation.settings import Run
from torchtwin.emulation.world import Emulation, Lap
from torchtwin.errors import TorchtwinError

_FEWEST_STEPS = 3


def install(link: Link) -> None:
    run = link.settings(Run)
    start_only(Patches(), run.world.rank)
    if len(run.world.real_ranks) > 1 and (gpus := torch.cuda.device_count()):
        # Real ranks share the GPUs where there are too few, which NCCL would refuse.
        os.environ["LOCAL_RANK"] = str(int(run.world.variables()["LOCAL_RANK"]) % gpus)
    _Reporter(link, run)


class _Reporter:
    def __init__(self, link: Link, run: Run) -> None:
        self._link, self._run = link, run
        self._sending = threading.Lock()
        self._emulation = Emulation(run.world, self._fail, self._joined)
        OldFiles(link.folder, self._kept, binary_only=True).install(Patches())
        self._finder = StepFinder(self, run.skip, run.step_on)
        self._laps: deque[tuple[int, Lap]] = deque()
        self._process: int | None = None
        self._measuring_since: float | None = None
        self._began = False
        self._notes_sent = 0
        self._show_error, sys.excepthook = sys.excepthook, self._explain

    def boundary(self, completed: int) -> None:
        if (
            self._process is None
            and completed == self._run.skip + _FEWEST_STEPS
            and not self._finder.may_train_later
        ):
            self._send("alone")
        if self._process != os.getpid():
            return
        lap = self._emulation.lap()
        if self._began:
            self._laps.append((completed, lap))
        self._began = True
        measured = completed - self._run.skip
        if measured >= 0 and self._measuring_since is None:
            self._note_other_device()
            self._measuring_since = perf_counter()
        elapsed = perf_counter() - (self._measuring_since or perf_counter())
        enough = measured >= (self._run.steps or math.inf) or (
            elapsed > self._run.seconds and measured >= _FEWEST_STEPS
        )
        if enough and not self._finder.may_train_later:
            self._report(all_steps=True)
            self._last_words("stopped")
        self._report(all_steps=False)
        if completed >= 1:
            self._emulation.play_peers()

    def restart(self) -> None:
        self._laps.clear()
        self._measuring_since, self._began = None, False
        if self._process == os.getpid():
            self._send("restart")

    def _joined(self) -> None:
        self._process = os.getpid()
        self._send("joined")
        Finalize(None, self._at_exit, exitpriority=100)

    def _at_exit(self) -> None:
        self._report(all_steps=True)
        self._send("ended", self._finder.explain_shortage(self._run.skip + 1))
        self._emulation.clock.close()

    def _report(self, *, all_steps: bool) -> None:
        while self._laps and (all_steps or self._laps[0][1].is_over()):
            completed, lap = self._laps.popleft()
            self._send("step", (completed, lap.split()))
        for note in list(self._emulation.notes)[self._notes_sent :]:
            self._send("note", note)
            self._notes_sent += 1

    def _note_other_device(self) -> None:
        target = self._run.world.cluster.target
        device = torch.cuda.get_device_name() if torch.cuda.is_initialized() else "CPU"
        if target and Path(target).stem.partition("-")[0].lower() not in device.lower():
            self._emulation.note(
                f"compute ran on this machine's {device}, not on the cluster's {target}, so the step and the share "
                "of communication in it will differ there. `torchtwin capture --fake` and `torchtwin estimate "
                "--cluster` predict those."
            )

    def _kept(self, path: Path) -> None:
        self._emulation.note(
            f"the script overwrites or removes {path}. It was kept as it was before the run."
        )

    def _explain(self, kind: type[BaseException], error: BaseException, trace: Any) -> None:
        self._show_error(kind, error, trace)
        if needs_a_gpu(error) and not torch.cuda.is_available():
            self._last_words(
                "failed",
                "the script needs a GPU, and PyTorch finds none here. emulate runs its compute for real. To "
                f"predict the job with no GPU, use `torchtwin capture --fake --world-size {self._run.world.size}` "
                "and then `torchtwin estimate --cluster`.",
            )

    def _fail(self, error: TorchtwinError) -> None:
        self._last_words("failed", str(error))

    def _send(self, kind: str, body: object = None) -> None:
        with self._sending:
            self._link.send(kind, body)

    def _last_words(self, kind: str, body: object = None) -> NoReturn:
        with self._sending:
            self._link.send_last(kind, body)
