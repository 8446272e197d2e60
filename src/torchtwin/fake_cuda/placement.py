"""Where a tensor is believed to be, and what is known of its values.

A tensor on "cuda:N" is a plain CPU tensor whose storage is on "cpu:N", a device that PyTorch allows but
never uses. So its C++ code tells the two sides apart and passes the device on, as it would CUDA's, without
reaching for a driver. Only Python is told "cuda".
"""

import ctypes
import mmap
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from torchtwin.torch_private.modes import TorchDispatchMode, no_dispatch, no_torch_function
from torchtwin.torch_private.operators import DispatchKey, kernel_of
from torchtwin.torch_private.tensors import (
    device_index,
    has_storage,
    make_wrapper,
    nested_over,
    set_bits,
    storage_at,
)

Device = torch.device
HOST = Device("cpu")
_CHUNK_BYTES = 2**32
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_ALIGNMENT = 64


class Knowledge(IntEnum):
    """Of a storage's values. What is made from several is as uncertain as the worst of them."""

    EXACT = 0
    INVENTED = 1
    NONE = 2


class Usage:
    """Bytes that are alive on one side."""

    def __init__(self) -> None:
        self.now = self.peak = 0

    def add(self, nbytes: int) -> None:
        self.now += nbytes
        self.peak = max(self.peak, self.now)


class Block:
    """Kept on a storage, and so gone with it. An ordinary host storage has none."""

    __slots__ = ("choice", "knowledge", "nbytes", "owner", "pinned", "usage")

    def __init__(self, knowledge: Knowledge, nbytes: int, usage: Usage, owner: object = None) -> None:
        self.knowledge, self.nbytes, self.usage = knowledge, nbytes, usage
        self.owner, self.pinned = owner, False
        self.choice: Any = None
        """What `routing` knows of values that are otherwise unknown."""
        usage.add(nbytes)

    def __del__(self) -> None:
        self.usage.add(-self.nbytes)


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    storage_bytes: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        offset, nbytes = int(tensor.storage_offset()), tensor.untyped_storage().nbytes()
        return cls(tensor.dtype, tuple(tensor.size()), tensor.stride(), offset, nbytes)


class Memory:
    """Makes the fake device's tensors. Call it with dispatch modes off."""

    in_use = False
    """Whether a fake device is installed. Otherwise "cpu:0" is just the host."""

    def __init__(self) -> None:
        self.device_usage, self.host_usage = Usage(), Usage()
        """The second is of the host's tensors that have no pages."""
        self._chunk: mmap.mmap | None = None
        self._next = self._end = 0
        self._lock = threading.Lock()

    def unbacked(self, layout: Layout, index: int | None) -> Tensor:
        """It has addresses but no pages, so code that escapes us reads zeros and does not crash."""
        size = (layout.storage_bytes // _ALIGNMENT + 1) * _ALIGNMENT
        with self._lock:
            if self._next + size > self._end:
                flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE
                self._chunk = mmap.mmap(-1, max(size, _CHUNK_BYTES), flags=flags)
                self._next = ctypes.addressof(ctypes.c_char.from_buffer(self._chunk))
                self._end = self._next + len(self._chunk)
            address, chunk = self._next, self._chunk
            self._next += size
        return _tensor_at(address, layout, self._block(index, Knowledge.NONE, layout, chunk), index)

    def adopt(self, tensor: Tensor, index: int | None, knowledge: Knowledge) -> Tensor:
        """A host tensor that has just been computed, as one of the device's if `index` is given."""
        if tensor.is_sparse:
            return _sparse_like(tensor, index, lambda part: self.adopt(part, index, knowledge))
        if tensor.is_nested and tensor.layout is torch.strided and index is not None:
            return nested_over(self.adopt(tensor.values(), index, knowledge), tensor)
        if not is_dense(tensor):
            return tensor
        if index is None:
            if knowledge:
                own_block(tensor).knowledge = knowledge
            return tensor
        if tensor._is_zerotensor():  # autograd's, which has no memory
            tensor = torch.zeros(tensor.size(), dtype=tensor.dtype, device=HOST)
        layout, storage = Layout.of(tensor), tensor.untyped_storage()
        placed = _tensor_at(storage.data_ptr(), layout, self._block(index, knowledge, layout, storage), index)
        return _with_bits_of(tensor, placed)

    def _block(self, index: int | None, knowledge: Knowledge, layout: Layout, owner: object) -> Block:
        usage = self.host_usage if index is None else self.device_usage
        return Block(knowledge, layout.storage_bytes, usage, owner)


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def index_of(tensor: Tensor) -> int | None:
    """Which GPU it is believed to be on."""
    index: int = device_index(tensor)
    return index if index >= 0 else None


def device_of(tensor: Tensor) -> str:
    """The kind of device that the script believes a tensor to be on: "cuda", "cpu" or "meta"."""
    return tensor.device.type if index_of(tensor) is None else "cuda"


def block_of(tensor: Tensor) -> Block | None:
    if tensor.is_sparse:
        with no_dispatch():
            tensor = tensor._values()
    return vars(tensor.untyped_storage()).get("block") if has_storage(tensor) else None


def own_block(tensor: Tensor) -> Block:
    block = block_of(tensor)
    if block is None:
        block = Block(Knowledge.EXACT, 0, Usage())
        _attach((tensor._values() if tensor.is_sparse else tensor).untyped_storage(), block)
    return block


def knowledge_of(tensor: Tensor) -> Knowledge:
    block = block_of(tensor)
    return block.knowledge if block else Knowledge.EXACT


def is_pinned(tensor: Tensor) -> bool:
    block = block_of(tensor)
    return block is not None and block.pinned


def plain(tensor: Tensor) -> Tensor:
    """The same memory as an ordinary host tensor, apart from autograd."""
    if device_index(tensor) < 0:
        return tensor
    with no_dispatch(), no_torch_function():
        if tensor.is_sparse:
            return _sparse_like(tensor, None, plain)
        if tensor.is_nested:
            return nested_over(plain(tensor.values()), tensor)
        storage = tensor.untyped_storage()
        block = vars(storage)["block"]
        return _with_bits_of(tensor, _tensor_at(storage.data_ptr(), Layout.of(tensor), block, None))


def as_bytes(storage: UntypedStorage) -> Tensor:
    with no_dispatch(), no_torch_function():
        return _seed(torch.uint8, storage.device.index).data.set_(storage)


def fills_its_storage(tensor: Tensor) -> bool:
    return not is_dense(tensor) or tensor.numel() * tensor.itemsize >= tensor.untyped_storage().nbytes()


@cache
def actual_device(index: int | None) -> torch.device:
    return HOST if index is None else Device("cpu", index)


def believed_device(device: torch.device) -> torch.device:
    is_fake = device.index is not None and device.type == "cpu" and Memory.in_use
    return Device("cuda", device.index) if is_fake else device


def _tensor_at(address: int, layout: Layout, block: Block, index: int | None) -> Tensor:
    storage = storage_at(address, actual_device(index), layout.storage_bytes)
    _attach(storage, block)
    return _seed(layout.dtype, index).data.set_(storage, layout.offset, layout.shape, layout.strides)


def _sparse_like(model: Tensor, index: int | None, place: Callable[[Tensor], Tensor]) -> Tensor:
    """A sparse tensor takes its device from the empty parts that it is first given."""

    class EmptyParts(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is not torch.ops.aten.empty.memory_format:
                return func(*args, **kwargs or {})
            return place(torch.empty(args[0], dtype=kwargs.get("dtype"), device=HOST))

    make = torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors.default
    parts = (
        model.sparse_dim(),
        model.dense_dim(),
        model.size(),
        place(model._indices()),
        place(model._values()),
    )
    options = {
        "dtype": model.dtype,
        "layout": model.layout,
        "device": HOST,
        "is_coalesced": model.is_coalesced(),
    }
    with nullcontext() if index is None else EmptyParts():
        sparse: Tensor = kernel_of(make, DispatchKey.SparseCPU)(*parts, **options)
    return sparse


def _attach(storage: UntypedStorage, block: Block) -> None:
    vars(storage)["block"] = block


def _with_bits_of(model: Tensor, tensor: Tensor) -> Tensor:
    if model.is_conj() or model.is_neg():
        set_bits(tensor, conjugated=model.is_conj(), negated=model.is_neg())
    return tensor


class _Shell(Tensor):
    __torch_dispatch__ = classmethod(lambda *_: NotImplemented)  # type: ignore[assignment]


@cache
def _seed(dtype: torch.dtype, index: int | None) -> Tensor:
    """No factory gives a tensor on "cpu:N", but a wrapper can be put there, and its alias is plain."""
    with torch.inference_mode(False), no_dispatch():
        shell = make_wrapper(_Shell, (0,), dtype=dtype, device=actual_device(index))
        alias: Tensor = torch.ops.aten.alias.default(shell)
        return alias.data
