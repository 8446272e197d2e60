"""Running steps when asked, and answering with what they took. The same code measures a script and a replay."""

import os
import time
from collections.abc import Callable, Generator
from typing import Any

import torch

from torchtwin.agent.link import Link
from torchtwin.agent.pacing import Request, Round
from torchtwin.hardware.meters import Meter
from torchtwin.replayer.probes.alignment import match_key, operators_among
from torchtwin.replayer.probes.memory import PeakMeter
from torchtwin.replayer.runtime.clock import StepClock
from torchtwin.replayer.runtime.pages import page_faults
from torchtwin.torch_private.profiler import Profiler, now_us


class Pacer:
    """Call `before_step` and `after_step` around every step. The first blocks until steps are wanted."""

    def __init__(
        self,
        link: Link,
        device: str,
        greeting: object = None,
        others_bytes: int = 0,
        before_round: Callable[[], None] = lambda: None,
    ) -> None:
        """`others_bytes` are of tensors in this process that are not the step's."""
        self._others_bytes, self._before_round = others_bytes, before_round
        self.request = Request("time")
        self._link, self._device = link, device
        self._typical: list[bool] = []
        self.resume: Callable[[], object] = lambda: None
        """Begin the present step again."""
        self._script = self._serve()
        self._make_room()
        link.send("ready", greeting)

    def close(self) -> None:
        """The script has ended, perhaps in the middle of a round."""
        self._script.close()

    def before_step(self) -> None:
        next(self._script)

    def after_step(self, *, typical: bool = True, late_s: float = 0.0) -> None:
        """As in `Boundary`."""
        self._late_s = late_s
        self._typical.append(typical)
        next(self._script)

    def _serve(self) -> Generator[None]:
        """Yields twice for each step: once to let it run, and once after it."""
        while True:
            self.request = self._link.receive().read(Request)
            self._before_round()
            self._move_to(self.request.core)
            actions = {"memory": self._memory, "operators": self._operators}
            answer = yield from actions.get(self.request.action, self._time)()
            answer.typical, self._typical = self._typical[-(len(answer.step_ms) or 1) :], []
            self._make_room()
            self._link.send("round", answer)
            yield

    def _move_to(self, core: int | None) -> None:
        """It is then free to move again, and the scheduler leaves it there."""
        if core is not None and torch.get_num_threads() == 1 and hasattr(os, "sched_setaffinity"):
            allowed = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, [allowed[core % len(allowed)]])
            os.sched_setaffinity(0, allowed)

    def _make_room(self) -> None:
        """The two sides share a GPU. Where it could not hold both peaks, each gives its cache back in turn."""
        device = self._device
        if device != "cpu" and torch.cuda.memory_reserved(device) > torch.cuda.mem_get_info(device)[1] / 3:
            torch.cuda.empty_cache()

    def _time(self) -> Generator[None, None, Round]:
        clock, marks = StepClock(self._device != "cpu", self._device), list[tuple[Any, Any]]()
        starts: list[Any] = []
        self.resume = lambda: starts.append(clock.mark())
        for _ in range(2 * self.request.discard):
            yield
        cpu_s, wall_s, faults = 0.0, 0.0, 0
        with gpu_meter(self._device).measuring() as used:
            while True:
                cpu_s, wall_s, faults = (
                    cpu_s - time.process_time(),
                    wall_s - time.perf_counter(),
                    faults - page_faults(),
                )
                starts.append(clock.mark())
                yield
                marks.append((starts[-1], clock.mark(self._late_s)))
                cpu_s, wall_s, faults = (
                    cpu_s + time.process_time(),
                    wall_s + time.perf_counter(),
                    faults + page_faults(),
                )
                if len(marks) == self.request.steps:
                    break
                yield
            times = [clock.elapsed_ms(*pair) for pair in marks]
        cpu_percent = 100 * cpu_s / max(wall_s, sum(times) / 1000)
        return Round(
            times,
            [],
            cpu_percent,
            faults / len(times),
            used.utilization and 100 * used.utilization,
            used.power_w,
        )

    def _operators(self) -> Generator[None, None, Round]:
        yield from _one_plain_step()
        running, starts = Profiler(cuda=self._device != "cpu"), [now_us()]
        self.resume = lambda: starts.append(now_us())
        try:
            yield
        finally:
            running.stop()
        events = running.events().since(starts[-1])
        totals: dict[str, tuple[int, float]] = {}
        for event in operators_among(events.roots):
            kernels_us = sum(kernel.duration_us for kernel in event.all_kernels())
            name = match_key(event.name)
            calls, time_ms = totals.get(name, (0, 0.0))
            time_us = kernels_us if events.device else event.end_us - event.start_us
            totals[name] = calls + 1, time_ms + time_us / 1000
        return Round(operators=totals)

    def _memory(self) -> Generator[None, None, Round]:
        yield from _one_plain_step()
        meter = PeakMeter(self._device)
        self.resume = meter.begin
        try:
            yield
            yield
            meter.begin()
            yield
        except GeneratorExit:
            meter.abandon()
            raise
        peak, events = meter.finish()
        kernel_ms = sum(kernel.duration_us for kernel in events.device) / 1000
        return Round(
            peak_memory_bytes=peak - self._others_bytes, kernel_ms=kernel_ms if events.device else None
        )


def _one_plain_step() -> Generator[None]:
    """Steps end inside the optimizer's label. If that opens under one profiler and closes under the next, PyTorch
    writes to freed memory."""
    yield
    yield


def gpu_meter(device: str) -> Meter:
    return Meter(None if device == "cpu" else torch.cuda.get_device_properties(device).uuid)
