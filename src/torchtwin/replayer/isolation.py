"""Replaying in a process of its own, so that an operator that crashes is named and takes nothing else down.

That also keeps a replay's allocator settings, and a CUDA context that it may ruin, from the caller. No torch here.
"""

import os
import signal
import sys
from dataclasses import replace
from typing import NoReturn, TypeVar

from msgspec import Struct, structs

from torchtwin import progress
from torchtwin.agent.job import Job
from torchtwin.agent.link import Message
from torchtwin.agent.script import Script
from torchtwin.errors import TorchtwinError
from torchtwin.replayer import crashes
from torchtwin.replayer.cohort import step_index
from torchtwin.replayer.options import ReplayOptions, Task
from torchtwin.replayer.permitted import is_custom
from torchtwin.twin import Rank, Twin, file

T = TypeVar("T")


class WorkerSettings(Struct):
    twin: bytes
    task: Task


class Progress(Struct):
    activity: str
    done: int | None
    total: int | None


class Workers(Job):
    """Processes of ours that do a task: one, or one for each rank that `torch.distributed` starts here."""

    def __init__(self, twin: Twin, task: Task, processes: int = 1) -> None:
        launcher = ["torch.distributed.run", "--standalone", f"--nproc-per-node={processes}", "-m"]
        command = [sys.executable, "-m", *(launcher if processes > 1 else []), "torchtwin.replayer.worker"]
        environment = {
            "TORCH_CPP_LOG_LEVEL": "ERROR",
            # Modules come from where ours do, and not from a folder that a stranger's twin came in.
            "PYTHONSAFEPATH": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        }
        if processes > 1:  # or the launcher sets it, and says so
            environment["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "1")
        script = Script(command, private=False, variables=environment)
        super().__init__(script, None, WorkerSettings(file.encode(twin), task))

    def receive(self, timeout_s: float | None = None) -> Message | None:
        message = super().receive(timeout_s)
        if message and message.kind == "failed":
            raise TorchtwinError(message.read(str))
        if message and message.kind == "bug":
            raise RuntimeError(f"in the replay's process:\n{message.read(str)}")
        return message

    def check(self) -> NoReturn:
        """A worker waits to be killed, so one that has ended has died."""
        status = self.wait()
        if status == -signal.SIGINT:
            raise KeyboardInterrupt
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        how = f"{how}, as when memory runs out" if status == -signal.SIGKILL else how
        if operator := crashes.last_running(self.folder):
            raise TorchtwinError(crashes.blame(operator, f"crashed the replay's process ({how})"))
        raise TorchtwinError(
            f"the replay's process died ({how}), though not in any operator's first run. Its own output is "
            "above. To find the cause, replay parts of the step with --phase, --only or --ops."
        )


def perform_apart(twin: Twin, task: Task, answer: type[T], processes: int = 1) -> T:
    if processes == 1 and _needs_operators_of_this_process(twin, task.options):
        from torchtwin.replayer.tasks import perform

        result = perform(twin, task)
        assert isinstance(result, answer)
        return result
    progress.report("starting the replay")
    with Workers(twin, task, processes) as workers:
        while (message := workers.receive()) and message.kind == "progress":
            progress.report(*structs.astuple(message.read(Progress)))
        if message is None:
            workers.check()
        return message.read(answer)


def one_step_of(twin: Twin, rank: Rank, step: int | None) -> Twin:
    """All that a worker needs to replay one rank by itself."""
    return replace(twin, ranks=(replace(rank, steps=(rank.steps[step_index(twin, rank, step)],)),))


def _needs_operators_of_this_process(twin: Twin, options: ReplayOptions) -> bool:
    """A notebook's own operators exist nowhere else."""
    if "torch" not in sys.modules or options.torch_only:
        return False
    from torchtwin.torch_private.operators import overloads_of

    programs = {step.program for rank in twin.ranks for step in rank.steps}
    names = {call.name for program in programs for call in program.calls}
    return any(is_custom(name) and overloads_of(name) for name in names)
