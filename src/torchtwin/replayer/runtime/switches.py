"""PyTorch's global settings that decide which kernels run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

Setting = bool | int | str
_Switch = tuple[Callable[[], Setting], Callable[[Any], object]]


def _attribute(owner: object, name: str) -> _Switch:
    return (lambda: getattr(owner, name)), (lambda value: setattr(owner, name, value))


def _set_default_dtype(name: str) -> None:
    dtypes = {"float16": torch.half, "bfloat16": torch.bfloat16, "float64": torch.double}
    torch.set_default_dtype(dtypes.get(name, torch.float32))


def _flushes_denormals() -> bool:
    tiny = float("1e-310")
    return tiny * 0.5 == 0


_backends: Any = torch.backends
SWITCHES: dict[str, _Switch] = {
    "matmul_precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "cudnn_tf32": _attribute(_backends.cudnn, "allow_tf32"),
    # The newer names. Once a script has set these, reading the two above can raise.
    "matmul_fp32_precision": _attribute(_backends.cuda.matmul, "fp32_precision"),
    "conv_fp32_precision": _attribute(_backends.cudnn.conv, "fp32_precision"),
    "cudnn_enabled": _attribute(_backends.cudnn, "enabled"),
    "cudnn_benchmark": _attribute(_backends.cudnn, "benchmark"),
    "cudnn_deterministic": _attribute(_backends.cudnn, "deterministic"),
    "fp16_reduced_reduction": _attribute(_backends.cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    "bf16_reduced_reduction": _attribute(_backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    "mkldnn_enabled": _attribute(_backends.mkldnn, "enabled"),
    "deterministic": (
        torch.are_deterministic_algorithms_enabled,
        lambda on: torch.use_deterministic_algorithms(on, warn_only=on),
    ),
    "default_dtype": (lambda: str(torch.get_default_dtype()).removeprefix("torch."), _set_default_dtype),
    "flush_denormal": (_flushes_denormals, torch.set_flush_denormal),
    "threads": (torch.get_num_threads, torch.set_num_threads),
}
_REFUSALS = (RuntimeError, AttributeError, TypeError)


def read_switches() -> dict[str, Setting]:
    settings = {}
    for name, (read, _) in SWITCHES.items():
        with suppress(*_REFUSALS):
            settings[name] = read()
    return settings


@contextmanager
def switched(settings: Mapping[str, Setting]) -> Iterator[list[str]]:
    """Apply settings for a while. Yields the names of those that this PyTorch would not take."""
    refused = [name for name in settings if name not in SWITCHES]
    with ExitStack() as stack:
        for name, (read, write) in SWITCHES.items():
            try:
                if name in settings and (before := read()) != settings[name]:
                    write(settings[name])
                    stack.callback(write, before)
            except _REFUSALS:
                refused.append(name)
        yield refused
