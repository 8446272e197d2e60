"""Reading the allocator of a GPU, real or fake, and the RAM of its process."""

import multiprocessing
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from torchtwin.agent.torch_hooks import gpu_in_use
from torchtwin.fake_cuda.gpus import installed_gpus
from torchtwin.fake_cuda.placement import believed_device
from torchtwin.patches import replace


class Gauge:
    def __init__(self, *, is_fake: bool) -> None:
        self._is_fake, self._gpu, self._peak = is_fake, 0 if is_fake else None, 0
        self._reset = torch.cuda.reset_peak_memory_stats
        self.close = replace(torch.cuda, "reset_peak_memory_stats", self._keeping_the_peak)

    @property
    def is_on(self) -> bool:
        """Whether the script uses a GPU."""
        self._gpu = gpu_in_use() if self._gpu is None else self._gpu
        return self._gpu is not None

    def holds(self, owner: torch.Tensor | torch.UntypedStorage) -> bool:
        device = believed_device(owner.device)
        return device.type == "cuda" and (self._is_fake or device.index == self._gpu)

    def spans_gpus(self, owners: Iterable[torch.Tensor | torch.UntypedStorage]) -> bool:
        """The fake device counts all its GPUs together, which says nothing of any one."""
        return self._is_fake and len({each.device.index for each in owners if self.holds(each)}) > 1

    def read(self) -> tuple[int, int]:
        """The bytes allocated now, and at most since `reset`."""
        statistics = torch.cuda.memory_stats(self._gpu)
        level, peak = (statistics[f"allocated_bytes.all.{key}"] for key in ("current", "peak"))
        return level, max(peak, self._peak)

    def process_bytes(self) -> int:
        """The highest resident size so far. 0 without a GPU, since the model is then part of it."""
        with suppress(OSError):
            if self.is_on and (found := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())):
                return int(found[1]) * 1024
        return psutil.Process().memory_info().rss * self.is_on

    def host_tensor_bytes(self) -> int:
        return installed_gpus().memory.host_usage.peak if self._is_fake else 0

    def workers_bytes(self) -> int:
        total = 0
        for child in multiprocessing.active_children() if self.is_on else ():
            with suppress(psutil.Error):
                total += psutil.Process(child.pid).memory_full_info().uss
        return total

    def reset(self) -> None:
        self._peak = 0
        if self.is_on:
            self._reset(self._gpu)

    def _keeping_the_peak(self, reset: Callable[..., None]) -> Callable[..., None]:
        def kept(*args: Any, **kwargs: Any) -> None:
            if self.is_on:
                self._peak = self.read()[1]
            reset(*args, **kwargs)

        return kept
