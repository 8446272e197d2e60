"""Showing a launch to dispatch modes as an operator, `triton::NAME`, with its tensors and its work."""

import re
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.library import Library, fallthrough_kernel

from torchtwin.ops.triton import NAMESPACE, OVERLOAD, SCHEMA
from torchtwin.torch_private.modes import no_torch_function
from torchtwin.torch_private.triton import Argument, ir_of
from torchtwin.triton_kernels.arithmetic import Array
from torchtwin.triton_kernels.flow import Kernel
from torchtwin.triton_kernels.programs import Buffer, Launch
from torchtwin.triton_kernels.traffic import ELSEWHERE
from torchtwin.triton_kernels.work import Work, at_a_guess, work_of

_pending = threading.local()


def read_kernel(source: Any, target: Any, options: dict[str, Any]) -> Kernel | None:
    """Raises what Triton's own compiler would for a faulty kernel. None for one in Gluon, its lower dialect."""
    text = ir_of(source, target, options)
    try:
        return Kernel(text) if text else None
    except (LookupError, ValueError, StopIteration):  # a later release prints what we cannot read
        return None


def bind(
    grid: tuple[int, int, int], arguments: Sequence[Argument], values_of: Callable[[Tensor], Array | None]
) -> tuple[Launch, list[Tensor]]:
    """The launch, and the tensor of each buffer. `values_of` gives a tensor's bytes, if they are known."""
    buffers: dict[object, tuple[Buffer, Tensor]] = {}

    def bound(argument: Argument) -> Buffer | float:
        if not isinstance(argument, Tensor):
            return argument
        key = (argument.data_ptr(), argument.dtype, argument.shape, argument.stride())
        if key not in buffers:
            sizes = zip(argument.shape, argument.stride(), strict=True)
            nbytes = (
                torch.Size(size if stride else min(size, 1) for size, stride in sizes).numel()
                * argument.itemsize
            )
            buffers[key] = Buffer(len(buffers), nbytes, values_of(argument) if nbytes else None), argument
        return buffers[key][0]

    with no_torch_function():
        return Launch(grid, tuple(map(bound, arguments))), [tensor for _, tensor in buffers.values()]


def announce(
    name: str, kernel: Kernel | None, launch: Launch, tensors: list[Tensor], run: Callable[[Work], object]
) -> None:
    """`run` is called inside the operator, so that a profile finds the kernel there."""
    try:
        work = work_of(kernel, launch) if kernel else at_a_guess(None, launch)
    except Exception:  # the job goes on, and the kernel is reported as unknown work
        work = at_a_guess(kernel, launch)
    outputs = [number for number in range(len(tensors)) if number in work.written]
    inputs = [number for number in range(len(tensors)) if number not in work.written]
    _pending.run = partial(run, work)
    with no_torch_function():
        _operator(name)(
            [tensors[number] for number in inputs],
            [tensors[number] for number in outputs],
            launch.grid,
            [work.read.get(number, 0) for number in (*inputs, *outputs, ELSEWHERE)],
            [work.written.get(number, 0) for number in (*outputs, ELSEWHERE)],
            *work[2:-1],
        )


def mark(name: str, run: Callable[[], object]) -> None:
    """The operator with no tensors and no work."""
    _pending.run = run
    _operator(name)([], [], [], [], [], 0, 0, 0, 0, [], [], True)


def _run(*_: Any) -> None:
    run, _pending.run = getattr(_pending, "run", None), None
    if run is not None:
        run()


@cache
def _library() -> Library:
    return Library(NAMESPACE, "FRAGMENT")


@cache
def _operator(kernel_name: str) -> Any:
    # A last underscore would make it an in-place operator.
    return _defined(re.sub(r"\W", "_", kernel_name, flags=re.ASCII).rstrip("_") or "kernel")


@cache
def _defined(name: str) -> Any:
    overload = f"{name}.{OVERLOAD}"
    _library().define(overload + SCHEMA)
    _library().impl(overload, _run, "CompositeExplicitAutograd")
    # Autograd knows nothing of a launch, nor that it writes.
    _library().impl(overload, fallthrough_kernel, "Autograd")
    return getattr(getattr(getattr(torch.ops, NAMESPACE), name), OVERLOAD)
