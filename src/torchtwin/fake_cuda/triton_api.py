"""Triton with no driver. A kernel goes through Triton's own front end, and a launch becomes an operator."""

import importlib
import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtwin.errors import Notice
from torchtwin.fake_cuda.custom_ops import CustomOps
from torchtwin.fake_cuda.gpus import installed_gpus
from torchtwin.fake_cuda.guesses import MOST_INTEGERS
from torchtwin.fake_cuda.placement import (
    Knowledge,
    as_bytes,
    index_of,
    is_pinned,
    knowledge_of,
    own_block,
    plain,
)
from torchtwin.patches import Function, Patches, returning
from torchtwin.torch_private.modes import no_dispatch, no_torch_function
from torchtwin.torch_private.triton import launch_wrapped_kernels_plainly, parameters_of
from torchtwin.triton_kernels.arithmetic import Array
from torchtwin.triton_kernels.launches import announce, bind, read_kernel
from torchtwin.triton_kernels.programs import Launch
from torchtwin.triton_kernels.traffic import ELSEWHERE
from torchtwin.triton_kernels.work import Work, write_integers

_COMPARABLE = (torch.float16, torch.float32, torch.float64)
_GUESSED = Notice(
    "guessed-shape",
    "a Triton kernel's work depends on values that a fake run makes up. Choices such as topk's were spread evenly.",
)


def answer_for_triton(patches: Patches) -> None:
    patches.set_variables(
        {"TRITON_INTERPRET": "0"}
    )  # the interpreter would compute on tensors with no values
    patches.when_imported("triton", partial(_answer, patches))
    CustomOps(patches)
    launch_wrapped_kernels_plainly(patches)


def _answer(patches: Patches, triton: Any) -> None:
    if not hasattr(triton, "JITFunction"):  # a folder of the user's by that name
        return
    for name in ("_default", "_active"):
        patches.set(triton.runtime.driver, name, _driver(triton))
    for module in (triton, triton.compiler, triton.compiler.compiler):
        patches.set(module, "compile", partial(CompiledKernel, triton))

    def forgetting(create: Function) -> Function:
        def created(function: Any) -> Any:
            patches.callback(function.device_caches.clear)
            return create(function)

        return created

    patches.wrap(triton.JITFunction, "create_binder", forgetting)
    patches.wrap(triton.runtime.Autotuner, "prune_configs", partial(_choosing, triton))
    patches.set(triton.runtime.Autotuner, "_bench", returning([0.0] * 3))


def _driver(triton: Any) -> Any:
    def properties(device: int) -> dict[str, int]:
        gpu: Any = torch.cuda.get_device_properties(device)
        return {
            "max_shared_mem": gpu.shared_memory_per_block_optin,
            "max_num_regs": gpu.regs_per_multiprocessor,
            "multiprocessor_count": gpu.multi_processor_count,
            "warpSize": gpu.warp_size,
            "sm_clock_rate": gpu.clock_rate,
            "mem_clock_rate": gpu.memory_clock_rate,
            "mem_bus_width": gpu.memory_bus_width,
        }

    kind = importlib.import_module("triton.backends.nvidia.driver").CudaDriver
    driver = kind.__new__(kind)
    driver.utils = SimpleNamespace(get_device_properties=properties)
    driver.get_device_capability = torch.cuda.get_device_capability
    driver.get_current_device, driver.set_current_device = torch.cuda.current_device, torch.cuda.set_device
    driver.get_current_stream = returning(0)
    if torch.version.hip:
        gpu = torch.cuda.get_device_properties(0)
        target = triton.backends.compiler.GPUTarget("hip", gpu.gcnArchName.partition(":")[0], gpu.warp_size)
        driver.get_current_target = returning(target)
    return driver


def _choosing(triton: Any, prune: Function) -> Function:
    """With nothing to time, the autotuner takes the largest tile that leaves every SM a program, and compiles."""

    def chosen(tuner: Any, kwargs: dict[str, Any]) -> list[Any]:
        configs, sms = prune(tuner, kwargs), torch.cuda.get_device_properties(0).multi_processor_count
        if "grid" not in kwargs or kwargs.get("warmup"):
            return list(configs)
        tuner.cache_results = False  # the choice must not outlive the fake device

        def merit(config: Any) -> tuple[int, int]:
            grid, programs = kwargs["grid"], sms
            with suppress(KeyError):  # the grid needs what a heuristic has yet to add
                programs = math.prod(
                    grid(tuner.nargs | kwargs | config.all_kwargs()) if callable(grid) else grid
                )
            return min(programs, sms), -programs

        given = list(tuner.nargs.values())
        for config in sorted(configs, key=merit, reverse=True):
            with suppress(triton.compiler.errors.CompileTimeAssertionFailure):
                if config.pre_hook:
                    config.pre_hook(tuner.nargs | kwargs | config.all_kwargs())
                tuner.fn.run(*given, **kwargs | config.all_kwargs() | {"warmup": True})
                return [config]
        return list(configs[:1])

    return chosen


class CompiledKernel:
    """What `triton.compile` returns. Scripts size persistent grids by its registers and shared memory."""

    n_regs, n_spills, n_max_threads = 64, 0, 1024
    function = packed_metadata = None

    def __init__(self, triton: Any, src: Any, target: Any = None, options: Any = None, **_: Any) -> None:
        target, options = target or triton.runtime.driver.active.get_current_target(), dict(options or {})
        self.src, self.name, self.asm = src, getattr(src, "name", "kernel"), defaultdict[str, str](str)
        self.metadata = SimpleNamespace(**options | {"name": self.name, "shared": 1024, "target": target})
        self._kernel = read_kernel(src, target, options)

    def _init_handles(self) -> None:
        pass

    def launch_metadata(self, *_: Any) -> None:
        pass

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return lambda *args, stream=None: self.run(*(*grid, 1, 1)[:3], *[None] * 6, *args)

    def run(self, x: int, y: int, z: int, *arguments: Any) -> None:
        """Its own arguments follow six for the driver."""
        grid = (int(x), int(y), int(z))
        if min(grid) <= 0:
            return
        launch, tensors = bind(grid, parameters_of(self.src, arguments[6:]), _known_bytes)
        if any(index_of(each) is None and each.numel() and not is_pinned(each) for each in tensors):
            raise ValueError(f"A tensor that is given to the Triton kernel {self.name} is on the host.")
        announce(self.name, self._kernel, launch, tensors, partial(self._write, launch, tensors))

    def _write(self, launch: Launch, tensors: list[Tensor], work: Work) -> None:
        known = [knowledge_of(each) for each in tensors if knowledge_of(each) is not Knowledge.NONE]
        if any(knowledge_of(tensors[number]) is Knowledge.INVENTED for number in work.steering):
            installed_gpus().notices.here(_GUESSED)
        computed = write_integers(self._kernel, launch) if self._kernel else set()
        for number in sorted(work.written.keys() - {ELSEWHERE}, key=computed.__contains__, reverse=True):
            own_block(tensors[number]).knowledge = max(known) if number in computed else Knowledge.NONE


def _known_bytes(tensor: Tensor) -> Array | None:
    is_usable = tensor.dtype in _COMPARABLE or not (tensor.is_floating_point() or tensor.is_complex())
    if not is_usable or tensor.requires_grad or knowledge_of(tensor) is Knowledge.NONE:
        return None
    if tensor.untyped_storage().nbytes() > 8 * MOST_INTEGERS:
        return None
    with no_dispatch(), no_torch_function():
        found = np.from_dlpack(as_bytes(plain(tensor).untyped_storage()))
    return found[tensor.storage_offset() * tensor.itemsize :]
