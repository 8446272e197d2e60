"""The fake GPU's answers about itself, and a record of who asked: code that asks may take another path elsewhere."""

import sys
import uuid
from pathlib import Path
from traceback import walk_stack
from types import FrameType, SimpleNamespace
from typing import Any

import torch

from torchtwin.agent.sources import owner_of
from torchtwin.hardware.gpus.identity import Identity
from torchtwin.twin import FakeGpu, GpuAnswer

_FACTS = {
    "name": "name",
    **dict.fromkeys(("major", "minor", "gcnArchName"), "compute capability"),
    "total_memory": "memory",
    "multi_processor_count": "SM count",
    **dict.fromkeys(("shared_memory_per_block_optin", "shared_memory_per_multiprocessor"), "shared memory"),
    "L2_cache_size": "cache size",
}
_ONLY_TUNE = (
    "torchtwin.",
    "torch._inductor",
    "torch._dynamo",
    "torch.utils._triton",
    "triton.",
    "torch.distributed.distributed_c10d",
)
"""They ask in order to tune a kernel, which the estimator does again for each target, or to relabel a dtype."""
_MOST_ASKERS = 4
_BUS_BITS = 5120


class Questions:
    def __init__(self, gpu: Identity) -> None:
        self.gpu = gpu
        self._askers: dict[str, dict[str, None]] = {}

    def seen(self) -> FakeGpu:
        facts = self.gpu.facts()
        answers = (
            GpuAnswer(fact, facts[fact], tuple(by)[:_MOST_ASKERS]) for fact, by in self._askers.items()
        )
        return FakeGpu(self.gpu.name, tuple(answers))

    def note(self, fact: str) -> None:
        """Call it from the function that the asker called."""
        if torch.compiler.is_dynamo_compiling():
            return
        frame = sys._getframe(2)
        asker, file = frame.f_globals.get("__name__", ""), frame.f_code.co_filename
        if owner_of(file) == "user":
            asker = f"{Path(file).name}:{frame.f_lineno}"
        if not asker.startswith(_ONLY_TUNE) and not _is_imported_by_another(frame):
            self._askers.setdefault(fact, {})[asker] = None

    def answers(self) -> dict[str, Any]:
        """Functions of `torch.cuda`."""
        gpu, facts = self.gpu, self.gpu.facts()

        def answering(fact: str, value: object) -> Any:
            def answer(device: Any = None) -> object:
                self.note(fact)
                return value

            return answer

        def is_bf16_supported(including_emulation: bool = True) -> bool:
            if not including_emulation:
                self.note("bf16 support")
            return including_emulation or facts["bf16 support"] == "yes"

        return {
            "get_device_name": answering("name", gpu.name),
            "get_device_capability": answering("compute capability", gpu.capability),
            "is_tf32_supported": answering("TF32 support", facts["TF32 support"] == "yes"),
            "is_bf16_supported": is_bf16_supported,
            "get_arch_list": lambda: [gpu.architecture if gpu.is_amd else "sm_{}{}".format(*gpu.capability)],
        }

    def properties(self, index: int) -> "Properties":
        gpu = self.gpu
        shared_per_sm, shared_per_block, threads = gpu.sm_limits
        return Properties(
            name=gpu.name,
            major=gpu.capability[0],
            minor=gpu.capability[1],
            total_memory=gpu.memory_bytes,
            multi_processor_count=gpu.sms,
            max_threads_per_multi_processor=threads,
            regs_per_multiprocessor=2**17 if gpu.is_amd else 2**16,
            shared_memory_per_block=shared_per_block if gpu.is_amd else 48 * 2**10,
            shared_memory_per_block_optin=shared_per_block,
            shared_memory_per_multiprocessor=shared_per_sm,
            max_threads_per_block=1024,
            clock_rate=round(gpu.clock_mhz * 1000),
            # Only their product, the bandwidth, is known.
            memory_clock_rate=round(gpu.memory_gb_per_s * 1e6 * 4 / _BUS_BITS),
            memory_bus_width=_BUS_BITS,
            pci_bus_id=index,
            pci_device_id=0,
            pci_domain_id=0,
            L2_cache_size=gpu.cache_bytes,
            warp_size=64 if gpu.is_amd else 32,
            xcc_count=None,
            is_integrated=0,
            is_multi_gpu_board=0,
            gcnArchName=f"{gpu.architecture}:sramecc+:xnack-" if gpu.is_amd else gpu.name,
            uuid=uuid.UUID(int=index),
            questions=self,
        )


def _is_imported_by_another(asker: FrameType) -> bool:
    """Libraries import whichever others are installed. What those ask as they load says nothing of the script."""
    is_loading, package = False, ""
    for frame, _ in walk_stack(asker):
        if (owner := owner_of(frame.f_code.co_filename)) == "user":
            break
        if owner == "library":
            is_loading, package = is_loading or frame.f_code.co_name == "<module>", _package_of(frame)
    return is_loading and package != _package_of(asker)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "").partition(".")[0])


def _noted(attribute: str) -> property:
    def read(properties: Any) -> Any:
        properties.questions.note(_FACTS[attribute])
        return properties.given[attribute]

    return property(read)


class Properties(SimpleNamespace):
    def __init__(self, **given: Any) -> None:
        super().__init__(**given, given=given)

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if name in _FACTS)
        return f"_CudaDeviceProperties({shown})"


for _attribute in _FACTS:
    setattr(Properties, _attribute, _noted(_attribute))
