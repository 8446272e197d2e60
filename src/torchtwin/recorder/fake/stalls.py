"""The script's own work between operators on the fake device, such as preparing a batch.

Short stretches are mostly the fake device's own Python, and a target's time for an operator stands for them.
"""

import gc
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchtwin.fake_cuda import flex
from torchtwin.fake_cuda.kernels import Kernels
from torchtwin.fake_cuda.operations import tensors_in, traits_of
from torchtwin.fake_cuda.placement import index_of
from torchtwin.fake_cuda.triton_api import CompiledKernel
from torchtwin.patches import Function, Patches
from torchtwin.recorder import thread_clock
from torchtwin.recorder.loading import Intake, steady_mean, this_thread
from torchtwin.torch_private.autograd import in_backward
from torchtwin.torch_private.compiler.frames import compilations
from torchtwin.torch_private.modes import OperatorMode
from torchtwin.torch_private.operators import OpOverload

_SHORTEST_S, _SHORTEST_BEFORE_UPLOAD_S = 2e-3, 3e-4
_OVER_PARAMETERS = ("torch.optim", "torch.amp", "torch.nn.utils.clip_grad", "torch.distributed.fsdp")
_HOST_OP_S = 2e-6
"""What the smallest operator takes where no mode is active."""
_AMONG_REAL_WORK = 2.0
"""How many times as long the fake device takes as in a tight loop."""


class _Thread(threading.local):
    depth = ops = compilations = 0
    handled_s = 0.0
    entered: thread_clock.Moment
    stretch: thread_clock.Moment | None = None
    """When the last op on the device began."""


class StallWatch:
    """Make it after the fake device has been installed. It keeps our own time off `thread_clock`."""

    def __init__(self, patches: Patches) -> None:
        self.ops_so_far: Callable[[], int] = lambda: 0
        self._thread, self._handling_s, self._calling_s = _Thread(), 0.0, 0.0
        patches.wrap(Kernels, "__torch_dispatch__", self._watch_kernels)
        patches.wrap(OperatorMode, "__torch_dispatch__", self._excluded)
        patches.wrap(torch.optim.Optimizer, "zero_grad", self._excluded)
        for owner, name in ((CompiledKernel, "__init__"), (CompiledKernel, "run"), (flex, "blocks_left")):
            patches.wrap(owner, name, self._excluded)
        gc.callbacks.append(self._collecting)
        patches.callback(gc.callbacks.remove, self._collecting)
        self._calibrate()

    def between_steps(self, work: Callable[[], None]) -> None:
        self._enter()
        try:
            self._end_stretch()
            work()
        finally:
            self._leave()

    def _calibrate(self) -> None:
        tensor, times = torch.ones(1, device="cpu"), []
        for _ in range(50):
            first, began = thread_clock.now(), thread_clock.now()
            tensor.neg()
            reading_s, handled_s = began.own_s(first), self._thread.handled_s
            times.append((handled_s, thread_clock.now().own_s(began) - reading_s - handled_s - _HOST_OP_S))
        handling_s, self._calling_s = map(min, zip(*times, strict=True))
        self._handling_s = handling_s * _AMONG_REAL_WORK

    def _enter(self) -> None:
        if not self._thread.depth:
            self._thread.entered = thread_clock.now()
        self._thread.depth += 1

    def _leave(self) -> None:
        entered = self._thread.entered
        self._thread.depth -= 1
        if not self._thread.depth:
            thread_clock.exclude(thread_clock.now()._replace(excluded_s=entered.excluded_s).own_s(entered))

    def _collecting(self, phase: str, _: object) -> None:
        (self._enter if phase == "start" else self._leave)()

    def _excluded(self, function: Function) -> Function:
        def watched(*args: Any, **kwargs: Any) -> Any:
            self._enter()
            try:
                return function(*args, **kwargs)
            finally:
                self._leave()

        return watched

    def _watch_kernels(self, dispatch: Function) -> Function:
        def timed(mode: Any, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            own = self._thread
            own.ops = ops = own.ops + 1
            began, result = thread_clock.now(), dispatch(mode, operator, types, args, kwargs)
            if result is NotImplemented or any(index_of(t) is not None for t in tensors_in([result, args])):
                self._end_stretch(_SHORTEST_BEFORE_UPLOAD_S if _uploads(operator, args) else _SHORTEST_S)
            elif own.ops == ops:  # The host would compute this one too.
                own.handled_s = thread_clock.now().own_s(began)
                thread_clock.exclude(self._calling_s - max(own.handled_s - self._handling_s, 0) - _HOST_OP_S)
            return result

        return self._excluded(timed)

    def _end_stretch(self, shortest_s: float = _SHORTEST_S) -> None:
        own, loading = self._thread, this_thread
        seconds, has_loaded = own.entered.own_s(own.stretch) if own.stretch else 0.0, loading.has_loaded
        own.stretch, loading.has_loaded = own.entered, False
        if own.compilations != compilations():
            own.compilations, seconds = compilations(), 0.0
        if loading.intake and seconds and (has_loaded or (seconds > shortest_s and not _in_pytorchs_loops())):
            loading.intake.stalls.append((self.ops_so_far(), seconds))


def stalls_of(recorded: Intake, timed: Sequence[Intake], ops: int) -> tuple[tuple[int, float], ...]:
    """Placed as in the recorded step, and as long together as in the mean step."""
    total_us = steady_mean([sum(seconds for _, seconds in each.stalls) for each in timed]) * 1e6
    places = recorded.stalls or [(0, 1.0)]
    scale = total_us / sum(seconds for _, seconds in places)
    return tuple((min(op, ops - 1), seconds * scale) for op, seconds in places) if total_us and ops else ()


def _uploads(operator: Any, args: Any) -> bool:
    """What comes just before is the making of a batch, or of one sample of it."""
    name = traits_of(operator).name if isinstance(operator, OpOverload) else ""
    return name == "lift_fresh" or (name in ("_to_copy", "copy_") and index_of(args[name == "copy_"]) is None)


def _in_pytorchs_loops() -> bool:
    """Those over parameters, which the fake device slows many times over."""
    frames = traceback.walk_stack(None)
    names = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    return in_backward() or any(name.startswith(_OVER_PARAMETERS) for name in names)
