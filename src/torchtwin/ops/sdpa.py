"""How `scaled_dot_product_attention` picks a backend on CUDA, after ATen's sdp_utils.cpp."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple, Self

from torchtwin.ops.attention import Attention

Backend = Literal["flash", "efficient", "math", "cudnn"]
Release = tuple[int, ...]

USUAL_ORDER: tuple[Backend, ...] = ("flash", "efficient", "math", "cudnn")
"""Math takes any input, so cuDNN is reached only if the script asks for it."""
CUDNN_FIRST: tuple[Backend, ...] = ("cudnn", "flash", "efficient", "math")
"""On Hopper, and on Blackwell's data-centre chips."""

_HALVES = ("float16", "bfloat16")
_NEWEST: Release = (2, 14)
_LABEL = re.compile(r"sdpa_kernel\(\[([\w, ]*)\](, set_priority=True)?\)")


class BackendSetting(NamedTuple):
    """What the script allows. A twin holds any but the default as a label around the operator."""

    enabled: tuple[Backend, ...] = USUAL_ORDER
    is_priority: bool = False

    @classmethod
    def from_label(cls, label: str) -> Self | None:
        if not (match := _LABEL.fullmatch(label)):
            return None
        names = match[1].split(", ")
        return cls(tuple(each for name in names for each in USUAL_ORDER if each == name), bool(match[2]))

    @property
    def label(self) -> str:
        return f"sdpa_kernel([{', '.join(self.enabled)}]{', set_priority=True' * self.is_priority})"

    def order(self, default: tuple[Backend, ...]) -> tuple[Backend, ...]:
        """`default` has the backends that a GPU can run, as PyTorch orders them for it."""
        ranking, allowed = (self.enabled, default) if self.is_priority else (default, self.enabled)
        return tuple(backend for backend in ranking if backend in allowed)


def release_of(torch_version: str | None) -> Release:
    match = re.match(r"(\d{1,4})\.(\d{1,4})", torch_version or "")
    return tuple(map(int, match.groups())) if match else _NEWEST


def accepts(backend: Backend, shape: Attention, release: Release) -> bool:
    widths, is_half = (shape.head_size, shape.value_size), shape.dtype in _HALVES
    if backend == "flash":
        is_square = shape.queries == shape.keys or not shape.causal
        return is_half and not shape.masked and is_square and shape.head_size == shape.value_size <= 256
    if backend == "efficient":
        is_aligned = not any(width % (8 if is_half else 4) for width in widths)
        takes_heads = shape.heads == shape.kv_heads or release >= (2, 14)
        return (is_half or shape.dtype == "float32") and is_aligned and takes_heads
    if backend == "cudnn":
        fits = widths == (192, 128) or all(width <= 128 and not width % 8 for width in widths)
        in_sixteenths = not shape.dropout * 16 % 1 or release < (2, 12)
        takes_dropout = not shape.dropout or (in_sixteenths and shape.queries > 1)
        return is_half and fits and shape.keys > 1 and takes_dropout
    return True


def backend_for(shape: Attention, order: Iterable[Backend], release: Release) -> Backend | None:
    return next((backend for backend in order if accepts(backend, shape, release)), None)
