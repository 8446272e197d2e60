"""The peak of tensor memory, measured from the allocator and not from anything that a twin says."""

import gc
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

import torch
from torch.nn.parallel import DistributedDataParallel

from torchtwin.torch_private.profiler import Events, Profiler, now_us
from torchtwin.torch_private.tensors import address_of, free_cublas_workspaces, is_traced


class PeakMeter:
    """Make it, run a step, call `begin`, run another, and call `finish`.

    The first step is needed because the profiler reports a release only if it saw the allocation.
    """

    def __init__(self, device: str) -> None:
        self._device, self._cuda = device, device.startswith("cuda")
        self._profiler = Profiler(cuda=self._cuda, memory=not self._cuda)
        self._began_us, self._baseline = 0.0, 0

    def begin(self) -> None:
        if self._cuda:
            torch.cuda.synchronize(self._device)
            torch.cuda.reset_peak_memory_stats(self._device)
        else:
            self._baseline = live_tensor_bytes()
        self._began_us = now_us()

    def abandon(self) -> None:
        """A process that exits while its memory is being profiled crashes."""
        self._profiler.stop()

    def finish(self) -> tuple[int, Events]:
        """The peak of the second step, and its profile."""
        events = self._profiler.stop().events().since(self._began_us)
        if self._cuda:
            peak, in_use = (
                torch.cuda.max_memory_allocated(self._device),
                torch.cuda.memory_allocated(self._device),
            )
            workspaces = in_use - live_tensor_bytes(self._device)
            return peak - workspaces, events
        changes = (allocation.nbytes for allocation in events.allocations if allocation.device == "cpu")
        return max(accumulate(changes, initial=self._baseline)), events


def live_tensor_bytes(device: str = "cpu") -> int:
    """On the CPU, of every tensor that Python can reach, and their gradients.

    On a GPU the allocator also holds a cuBLAS workspace for each thread and stream. A script has more of them
    than its replay, whose backward pass has no thread of its own. They are freed, and the next GEMM makes its own.
    """
    if device != "cpu":
        free_cublas_workspaces()
        return torch.cuda.memory_allocated(device)
    gc.collect()
    sizes, flat, buckets = {}, {}, Counter[int]()
    for item in gc.get_objects():
        if issubclass(type(item), torch.Tensor):
            for tensor in (item, item.grad if item.is_leaf else None):
                for part in dense_parts(tensor) if tensor is not None else ():
                    if part.is_cpu and not is_traced(part):
                        storage = part.untyped_storage()
                        sizes[address_of(storage)] = storage.nbytes()
                        if part.dim() == 1 and part.nbytes == storage.nbytes():
                            flat[address_of(storage)] = part.nbytes
        elif issubclass(type(item), DistributedDataParallel) and not item.gradient_as_bucket_view:
            buckets.update(bucket.buffer().nbytes for bucket in item.reducer._get_zeros_like_grad_buckets())
    # DDP's buckets exist only in C++, unless the recorder has seen them and so given them Python objects.
    return sum(sizes.values()) + sum((buckets - Counter(flat.values())).elements())


def dense_parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The plain tensors that hold a tensor's data: itself, or those inside a sparse tensor or a wrapper."""
    if hasattr(tensor, "__tensor_flatten__") and not hasattr(tensor, "fake_mode"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                yield from dense_parts(inner)
    elif tensor.layout == torch.sparse_coo:
        yield from (tensor._indices(), tensor._values())
    elif tensor.layout == torch.strided and not torch.nn.parameter.is_lazy(tensor):
        yield tensor
