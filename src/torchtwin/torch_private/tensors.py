"""Tensors and storages beneath what Python is shown of them."""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

_C: Any = torch._C
Generator = _C.Generator
Stream, Event = _C.Stream, _C.Event
"""These three stay the real classes while the fake device stands in for `torch`'s."""
address_of = attrgetter("_cdata")
"""Of the C++ object behind a tensor or a storage."""
has_storage = _C._has_storage
device_index = _C.TensorBase.get_device
storage_at = _C._construct_storage_from_data_pointer
make_wrapper = _C.TensorBase._make_wrapper_subclass
printing = torch._tensor_str, "_str"
"""The function that formats every tensor, as its owner and its name."""


def set_bits(tensor: Tensor, *, conjugated: bool, negated: bool) -> None:
    _C._set_conj(tensor, conjugated)
    _C._set_neg(tensor, negated)


def free_cublas_workspaces() -> None:
    _C._cuda_clearCublasWorkspaces()


def spin_gpu(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def raw(tensor: Tensor) -> Tensor | None:
    """Its memory, under a tensor whose changes autograd does not count. None where it has no memory."""
    if hasattr(tensor, "trigger_wait"):  # the result of a functional collective
        tensor = tensor.trigger_wait()
    if tensor.is_meta or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None
    return tensor if tensor.is_sparse else tensor.data


def nested_shapes(tensor: Any) -> tuple[tuple[int, ...], ...]:
    """Of the tensors in a strided nested one. A jagged one is a wrapper, whose plain operators are seen instead."""
    if tensor.layout != torch.strided or not tensor.size(0):
        return ()
    with torch._C._DisableTorchDispatch():
        return tuple(map(tuple, tensor._nested_tensor_size().tolist()))


def nested_over(buffer: Tensor, like: Any) -> Tensor:
    """A strided nested tensor with the shapes of `like`, whose elements are those of a flat one."""
    layout = (
        like._nested_tensor_size(),
        like._nested_tensor_strides(),
        like._nested_tensor_storage_offsets(),
    )
    return torch._nested_view_from_buffer(buffer, *layout)


raw_stream = (_C, "_cuda_getCurrentRawStream")
"""Only CUDA builds have it."""


def is_traced(tensor: torch.Tensor) -> bool:
    """One of those that a compiler keeps, which have no memory."""
    return hasattr(tensor, "fake_mode") or hasattr(tensor, "elem") or torch._is_functional_tensor(tensor)
