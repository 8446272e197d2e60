"""Running an operator on a device that lacks it. The operator's entry in `ops` names its function here.

A function takes the operator's own arguments and gives its results, with None for those that it lacks.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..operators import operator
from . import attention, embeddings, layers, quantized, ragged, recurrent, triton


def is_home(home: str | None, device_type: str) -> bool:
    if home == "fbgemm":
        return embeddings.has_fbgemm()
    gpu = "rocm" if torch.version.hip else "cuda"
    return home is None or home in ((gpu, "gpu") if device_type == "cuda" else ("cpu",))


def equivalent(name: str, overload: str, function: str, home: str | None = None) -> Callable[..., Any]:
    """With a `home`, the operator itself runs there, so that one benchmark runs on any device."""
    module, _, attribute = function.partition(".")
    stand_in: Callable[..., Any] = getattr(globals()[module], attribute)
    chosen: dict[str, Callable[..., Any]] = {}

    def run(*args: Any, **kwargs: Any) -> Any:
        device_type = next(arg.device.type for arg in args if isinstance(arg, torch.Tensor))
        if device_type not in chosen:
            chosen[device_type] = operator(name, overload) if is_home(home, device_type) else stand_in
        return chosen[device_type](*args, **kwargs)

    return run if home else stand_in
