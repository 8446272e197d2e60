"""Triton launches on a real GPU, as operators in the steps that are recorded and in those that are profiled."""

import sys
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from torchtwin.patches import Patches
from torchtwin.torch_private.modes import no_modes
from torchtwin.torch_private.triton import parameters_of
from torchtwin.triton_kernels.arithmetic import Array
from torchtwin.triton_kernels.flow import Kernel
from torchtwin.triton_kernels.launches import announce, bind, mark, read_kernel

_MOST_BYTES = 2**25


def watch_launches(patches: Patches, *, with_work: bool) -> None:
    """Without `with_work` the operator is empty and quick, for a profile that only needs its kernel's time."""
    if (compiler := sys.modules.get("triton.compiler.compiler")) is None:
        return
    launcher_of = compiler.CompiledKernel.run.fget

    def watched(compiled: Any) -> Any:
        launcher, function = launcher_of(compiled), getattr(compiled.src, "fn", None)
        if function is None or function.__module__.startswith("torch._inductor"):
            return launcher

        def launch(*args: Any) -> None:
            if not with_work or min(args[:3]) <= 0:
                return mark(compiled.src.name, partial(launcher, *args))
            with no_modes():
                bound = bind(args[:3], parameters_of(compiled.src, args[9:]), _integers_in)
            return announce(compiled.src.name, _kernel_of(compiled), *bound, lambda _: launcher(*args))

        return launch

    patches.set(compiler.CompiledKernel, "run", property(watched))


@cache
def _kernel_of(compiled: Any) -> Kernel | None:
    try:
        return read_kernel(compiled.src, compiled.metadata.target, {})
    except Exception:  # the kernel itself has compiled, so the job goes on and its work is unknown
        return None


def _integers_in(tensor: Tensor) -> Array | None:
    is_capturing = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1
    if (
        tensor.is_floating_point()
        or tensor.is_complex()
        or span * tensor.itemsize > _MOST_BYTES
        or is_capturing
    ):
        return None
    return tensor.as_strided((span,), (1,)).cpu().view(torch.uint8).numpy()
