"""Describing the machine and the settings that a step ran under."""

import os
import platform
import sys
from contextlib import suppress
from pathlib import Path

import torch

from torchtwin.replayer.runtime.switches import read_switches
from torchtwin.torch_private.allocator import allocator_settings
from torchtwin.twin import Environment
from torchtwin.twin.allocator_settings import AllocatorSettings

_MALLOC_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TOP_PAD_", "MALLOC_MMAP_MAX_")


def describe_environment(host_unit_us: float | None, gpu_index: int | None = None) -> Environment:
    switches = read_switches()
    del switches["threads"]
    gpu = None if gpu_index is None else torch.cuda.get_device_properties(gpu_index)
    return Environment(
        torch_version=str(torch.__version__),
        python_version=platform.python_version(),
        platform=f"{platform.system()} {platform.machine()}",
        host=platform.node(),
        command=tuple(word.encode(errors="replace").decode() for word in sys.orig_argv),
        cpu=_cpu_name(),
        threads=torch.get_num_threads(),
        device_name=gpu.name if gpu else None,
        device_memory_bytes=gpu.total_memory if gpu else None,
        switches=switches,
        host_unit_us=host_unit_us,
        own_malloc=_has_own_malloc(),
        allocator=_allocator_settings(),
    )


def _has_own_malloc() -> bool:
    """PyTorch's builds for Arm carry mimalloc."""
    is_tuned = any(name in os.environ for name in _MALLOC_SETTINGS)
    is_tuned |= "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    is_replaced = "malloc" in os.environ.get("LD_PRELOAD", "")
    return is_tuned or is_replaced or (platform.libc_ver()[0], platform.machine()) != ("glibc", "x86_64")


def _allocator_settings() -> AllocatorSettings:
    """PyTorch reads the first of these variables that is set. The script may have changed more since."""
    names = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
    texts = [next((os.environ[name] for name in names if name in os.environ), "")]
    if torch.cuda.is_initialized():
        texts += [
            allocator_settings(),
            f"per_process_memory_fraction:{torch.cuda.get_per_process_memory_fraction()}",
        ]
    return AllocatorSettings.parse(",".join(text for text in texts if not text.endswith(":1.0")))


def _cpu_name() -> str | None:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or None
