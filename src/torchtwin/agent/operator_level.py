"""Which operators a twin holds: those below composite ones, leaving out a few that do no work."""

from functools import cache
from typing import Any

import torch
from torch._C import DispatchKey

# A mode makes autograd add detaches of its own. Tensors are known by where they lie, so none of these matter.
NOT_WORK = frozenset(
    {
        "aten::detach",
        "aten::detach_",
        "aten::lift_fresh",
        "aten::set_",
        "aten::record_stream",
        "aten::is_pinned",
        "_c10d_functional::_wrap_tensor_autograd",
    }
)
WAIT_TENSOR = "_c10d_functional::wait_tensor"
_BACKENDS = (DispatchKey.CPU, DispatchKey.CUDA, DispatchKey.CompositeExplicitAutograd)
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
    return _inner_kernel(operator.name()) if isinstance(operator, torch._ops.OpOverload) else None


def _inner_kernel(name: str) -> DispatchKey | None:
    if not torch._C._dispatch_has_kernel(name) or name.startswith("profiler::"):
        return None
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    if name.startswith(_WRAPPERS_OF_COLLECTIVES) and "wait" not in name and "wrap" not in name:
        return DispatchKey.CompositeExplicitAutograd if has_kernel(name, _BACKENDS[-1]) else None
    if name.startswith("fsdp::") and has_kernel(name, DispatchKey.CPU):
        return DispatchKey.CPU  # Python functions that are the same for every device
    key = DispatchKey.CompositeImplicitAutograd
    return key if has_kernel(name, key) and not any(has_kernel(name, other) for other in _BACKENDS) else None
