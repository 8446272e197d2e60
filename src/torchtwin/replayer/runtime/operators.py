"""Finding PyTorch's operators by name."""

from collections.abc import Callable
from typing import Any

import torch


def find(name: str, overload: str) -> Any:
    namespace, _, base = name.partition("::")
    return getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")


def operator(name: str, overload: str = "") -> Callable[..., Any]:
    """The native function behind an operator. Calling it directly saves a microsecond of Python each time."""
    native: Callable[..., Any] = find(name, overload)._op
    return native


def traceable_operator(name: str, overload: str = "") -> Callable[..., Any]:
    """The form that `torch.compile` can see into."""
    traceable: Callable[..., Any] = find(name, overload)
    return traceable
