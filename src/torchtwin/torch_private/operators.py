"""The dispatcher's operators, and which a twin holds: those below composite ones, less a few that do no work."""

from collections.abc import Callable
from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch
from torch._C import DispatchKey as DispatchKey

OpOverload = torch._ops.OpOverload
schema_of = attrgetter("_schema")
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key

# A mode makes autograd add detaches of its own. Tensors are known by where they lie, so none of these matter.
NOT_WORK = frozenset(
    {
        "aten::detach",
        "aten::detach_",
        "aten::lift_fresh",
        "aten::set_",
        "aten::shallow_copy_data_",
        "aten::record_stream",
        "aten::is_pinned",
        "_c10d_functional::_wrap_tensor_autograd",
    }
)
WAIT_TENSOR = "_c10d_functional::wait_tensor"
COALESCING = ("_start_coalescing", "_end_coalescing")
"""The methods of a process group that open and close a batch."""
_BACKENDS = (DispatchKey.CPU, DispatchKey.CUDA, DispatchKey.CompositeExplicitAutograd)
_OF_FSDP = (
    DispatchKey.CPU,
    DispatchKey.CompositeExplicitAutograd,
    DispatchKey.CompositeExplicitAutogradNonFunctional,
)
_WRAPPERS_OF_COLLECTIVES = ("_c10d_functional", "_dtensor")


@cache
def is_registered(name: str, overload: str) -> bool:
    try:
        return "::" in name and torch._C._dispatch_has_kernel(f"{name}.{overload}" if overload else name)
    except RuntimeError:  # it does not even parse as an operator's name
        return False


@cache
def is_composite(name: str, overload: str) -> bool:
    """Whether an operator only calls others, so that the twin holds those instead."""
    return _inner_kernel(f"{name}.{overload}" if overload else name) is not None


@cache
def kernel_to_look_inside(operator: Any) -> DispatchKey | None:
    """Autograd opens composite operators before we see them, but it is off under `inference_mode`."""
    return _inner_kernel(operator.name()) if isinstance(operator, OpOverload) else None


def _inner_kernel(name: str) -> DispatchKey | None:
    if not torch._C._dispatch_has_kernel(name) or name.startswith("profiler::"):
        return None
    if name.startswith(_WRAPPERS_OF_COLLECTIVES) and "wait" not in name and "wrap" not in name:
        return DispatchKey.CompositeExplicitAutograd if has_kernel(name, _BACKENDS[-1]) else None
    if name.startswith(
        "fsdp::"
    ):  # Each has a kernel that calls ATen's operators, and is the same for every device.
        return next((key for key in _OF_FSDP if has_kernel(name, key)), None)
    key = DispatchKey.CompositeImplicitAutograd
    return key if has_kernel(name, key) and not any(has_kernel(name, other) for other in _BACKENDS) else None


def overloads_of(name: str) -> list[str]:
    """TorchScript has built-ins of the same names, which are not tensor operators."""
    found = (schema.overload_name for schema in torch._C._jit_get_schemas_for_operator(name))
    return [overload for overload in found if is_registered(name, overload)]


def kernel_of(operator: Any, key: DispatchKey) -> Callable[..., Any]:
    return partial(operator._op_dk, key)


def cpu_kernel_of(operator: Any) -> Callable[..., Any]:
    """Below dispatch modes, which so see only what it calls."""
    return partial(operator.redispatch, torch._C.DispatchKeySet(DispatchKey.CPU))


def bare_call(operator: Any) -> Any:
    """Without the Python wrapper, as a replay calls it."""
    return operator._op


def cpu_multiplies_natively(dtype: str) -> bool:
    """Of "bfloat16" or "float16"."""
    onednn = torch.ops.mkldnn
    ask = "_is_mkldnn_bf16_supported" if dtype == "bfloat16" else "_is_mkldnn_fp16_supported"
    return torch.backends.mkldnn.is_available() and bool(getattr(onednn, ask)())
