"""Making a job take a few steps at a time, so that two jobs can be timed in turns. `Pacer` is the other end."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Literal, Self

from msgspec import Struct

from torchtwin.agent.job import Job
from torchtwin.errors import ScriptError


class Request(Struct):
    action: Literal["time", "time_without_host", "memory", "operators"]
    steps: int = 2
    discard: int = 0
    """Steps to run first, since the other job has just had the caches."""
    core: int | None = None
    """Where a job of one thread is to begin the round. The cores of a shared machine differ in speed."""


class Round(Struct):
    """One rank's answer."""

    step_ms: list[float] = []
    typical: list[bool] = []
    """For each step: whether it was of the usual kind."""
    cpu_percent: float = 0.0
    page_faults: float = 0.0
    gpu_percent: float | None = None
    power_w: float | None = None
    peak_memory_bytes: int | None = None
    kernel_ms: float | None = None
    operators: dict[str, tuple[int, float]] = {}
    """The calls of each in a profiled step, and their milliseconds."""


class PacedJob:
    """If the command runs out of steps, it is started again."""

    def __init__(self, make_job: Callable[[], Job], ranks: int) -> None:
        self._make_job, self.ranks = make_job, ranks
        self._stack = ExitStack()
        self._job: Job | None = None
        self._processes: list[int] = []
        self.ran_out = 0
        self.greetings: list[bytes] = []
        """What each process said when it was ready, as MessagePack."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def stop(self) -> None:
        """The next request starts a fresh run."""
        self._stack.close()
        self._job, self._processes = None, []

    def start(self) -> None:
        """Without waiting for it, so that another job can start meanwhile."""
        self._running()

    def ask(self, request: Request) -> list[Round]:
        for _ in range(3):
            while len(self._processes) < self.ranks and self._await_greeting():
                pass
            job = self._running()
            for process in self._processes:
                job.send(process, "request", request)
            rounds: list[Round] = []
            while len(rounds) < self.ranks and (message := job.receive()):
                rounds.append(message.read(Round))
            if len(rounds) == self.ranks:
                return rounds
            job.check()
            self.stop()
            self.ran_out += 1
        raise ScriptError("the script ends too soon after its warm-up to be timed. Let it run more steps.")

    def _await_greeting(self) -> bool:
        """Wait for one more process to be ready. False if the command ends first."""
        job = self._running()
        if (message := job.receive()) is None:
            job.check()
            return False
        self._processes.append(message.sender)
        self.greetings.append(bytes(message.body))
        return True

    def _running(self) -> Job:
        if self._job is None:
            self._job, self.greetings = self._stack.enter_context(self._make_job()), []
        return self._job
