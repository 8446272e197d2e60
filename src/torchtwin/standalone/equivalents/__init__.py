"""Running an operator on a device that lacks it. To add one, write a function under `stands_for`."""

from collections.abc import Callable
from typing import Any

import torch

from ..operators import operator
from . import attention, embeddings, layers, recurrent
from .table import TABLE, Home

__all__ = ["TABLE", "attention", "embeddings", "equivalent", "is_home", "layers", "portable", "recurrent"]


def is_home(home: Home | None, device_type: str) -> bool:
    if home == "fbgemm":
        return embeddings.has_fbgemm()
    gpu = "rocm" if torch.version.hip else "cuda"
    return home is None or home in ((gpu, "gpu") if device_type == "cuda" else ("cpu",))


def equivalent(name: str) -> Callable[..., Any]:
    return TABLE[name].function


def portable(name: str, overload: str = "") -> Callable[..., Any]:
    """The operator where it is at home, and its equivalent elsewhere, so one benchmark runs on any device."""
    function, _, home = TABLE[name]
    chosen: dict[str, Callable[..., Any]] = {}

    def run(*args: Any, **kwargs: Any) -> Any:
        device_type = next(arg.device.type for arg in args if isinstance(arg, torch.Tensor))
        if device_type not in chosen:
            chosen[device_type] = operator(name, overload) if is_home(home, device_type) else function
        return chosen[device_type](*args, **kwargs)

    return run
