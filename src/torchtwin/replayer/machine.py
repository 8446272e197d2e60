"""Getting this machine ready for a replay: the device, its memory, global settings and custom operators."""

import importlib
import os
import sys
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

import torch

from torchtwin.errors import TorchtwinError
from torchtwin.ops import flops
from torchtwin.replayer.memory import check_memory, free_host_bytes, memory_needed
from torchtwin.replayer.runtime.switches import Setting
from torchtwin.torch_private.operators import cpu_multiplies_natively
from torchtwin.twin import Environment, Program
from torchtwin.twin.liveness import Lifetimes

_TOO_MUCH_TO_EMULATE_FLOPS = 20e9


def choose_device(asked: str | None, recorded: str) -> str:
    if asked is None:
        return "cuda" if recorded != "cpu" and torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(asked.lower())
    except RuntimeError:
        raise TorchtwinError(f"there is no device {asked!r}. Use cpu, cuda or cuda:N.") from None
    if device.type not in ("cpu", "cuda"):
        raise TorchtwinError(f"replay runs on cpu and cuda devices, not on {asked}.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        found = f"PyTorch {torch.__version__} sees {torch.cuda.device_count()} GPUs here"
        raise TorchtwinError(f"cannot replay on {asked}: {found}. Use --device cpu.")
    return "cpu" if device.type == "cpu" else str(device)


def settings_for(environment: Environment, threads: int | None) -> dict[str, Setting]:
    recorded = min(environment.threads, usable_cores()) if environment.threads else None
    return {**environment.switches, "threads": max(threads or recorded or torch.get_num_threads(), 1)}


def slow_types(program: Program, device: str, chosen: Collection[str]) -> dict[str, str]:
    """Swaps for the half types that this CPU only emulates, where that would take minutes a step."""
    work: Counter[str] = Counter()
    for call, count in zip(program.calls, program.call_counts.tolist(), strict=True):
        work.update({spec.dtype: flops(call) * count for spec in call.input_tensors[:1]})
    heavy = [
        name
        for name in ("bfloat16", "float16")
        if work[name] > _TOO_MUCH_TO_EMULATE_FLOPS and name not in chosen
    ]
    return {name: "float32" for name in heavy if device == "cpu" and not cpu_multiplies_natively(name)}


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def check_room(lives: Lifetimes, device: str) -> int:
    """Refuse a replay that would not fit. Returns the bytes that it needs in all."""
    needed = memory_needed(lives)
    if device == "cpu":
        check_memory(needed, free_host_bytes(), device)
        return needed
    on_host = memory_needed(lives, "cpu") if set(lives.device.tolist()) - {"cpu", "meta"} else 0
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    check_memory(needed - on_host, torch.cuda.mem_get_info(device)[0] + cached, device)
    check_memory(on_host, free_host_bytes(), "the host")
    return needed


def load_custom_operators(modules: Iterable[str]) -> None:
    """Each is a module's name, a Python file or a shared library. The user names them; a twin never does."""
    for name in modules:
        sys.path.insert(0, str(Path(name).resolve().parent if name.endswith(".py") else Path.cwd()))
        try:
            if name.endswith((".so", ".dylib")):
                torch.ops.load_library(name)
            else:
                importlib.import_module(Path(name).stem if name.endswith(".py") else name)
        except Exception as error:  # it is the user's code
            raise TorchtwinError(f"--import {name} failed: {type(error).__name__}: {error}") from error
        finally:
            del sys.path[0]
