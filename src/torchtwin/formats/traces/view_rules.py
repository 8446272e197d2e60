"""Where the result of a view operator lies in its input's storage."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torchtwin.ops import Symbol, TensorSpec, contiguous_strides, item_bytes

_MOST_PIECES = 4096
_COMPLEX = {"float16": "complex32", "float32": "complex64", "float64": "complex128"}


class View(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    shift: int = 0
    """Elements from the input's first."""
    dtype: str | None = None
    """If it is not the input's."""


def _whole(x: TensorSpec, *_: Any) -> View:
    return View(x.shape, x.actual_strides)


def _permute(x: TensorSpec, order: Any) -> View:
    return View(tuple(x.shape[dim] for dim in order), tuple(x.actual_strides[dim] for dim in order))


def _transpose(x: TensorSpec, first: Any = 0, second: Any = -1) -> View:
    order = list(range(len(x.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return _permute(x, order)


def _view(x: TensorSpec, size: Any) -> View:
    if isinstance(size, Symbol):
        if item_bytes(size.name) != item_bytes(x.dtype):
            raise ValueError("its last dimension would change its length")
        return View(x.shape, x.actual_strides, 0, size.name)
    rest = x.numel // (abs(math.prod(size)) or 1)
    shape = tuple(rest if length == -1 else length for length in size)
    if x.strides is None or not x.numel:
        return View(shape, contiguous_strides(shape))
    # Each new dimension takes its stride from the run of old ones that it subdivides.
    old = [(length, stride) for length, stride in zip(x.shape, x.strides, strict=True) if length != 1]
    strides, (left, stride) = [], old.pop() if old else (1, 1)
    for length in reversed(shape):
        if left == 1 and old and length != 1:
            left, stride = old.pop()
        while left % length:
            left *= old.pop()[0]
        strides.append(stride)
        left, stride = left // length, stride * length
    return View(shape, tuple(reversed(strides)))


def _expand(x: TensorSpec, size: Any, *_: Any) -> View:
    new = len(size) - len(x.shape)
    pairs = list(zip(size, (1,) * new + x.shape, (0,) * new + x.actual_strides, strict=True))
    shape = tuple(old if length == -1 else length for length, old, _ in pairs)
    return View(shape, tuple(stride if length in (-1, old) else 0 for length, old, stride in pairs))


def _slice(x: TensorSpec, dim: Any, start: Any, end: Any, step: Any = 1) -> View:
    taken = range(x.shape[dim])[start:end:step]
    shape, strides = list(x.shape), list(x.actual_strides)
    shape[dim], strides[dim] = len(taken), strides[dim] * step
    return View(tuple(shape), tuple(strides), taken.start * x.actual_strides[dim])


def _without(x: TensorSpec, dims: Any, shift: int = 0) -> View:
    gone = {range(len(x.shape))[dim] for dim in dims}
    return _permute(x, [dim for dim in range(len(x.shape)) if dim not in gone])._replace(shift=shift)


def _select(x: TensorSpec, dim: Any, index: Any) -> View:
    return _without(x, [dim], range(x.shape[dim])[index] * x.actual_strides[dim])


def _squeeze(x: TensorSpec, dims: Any = None) -> View:
    chosen = (
        range(len(x.shape)) if dims is None or not x.shape else (dims,) if isinstance(dims, int) else dims
    )
    return _without(x, [dim for dim in chosen if x.shape[dim] == 1])


def _unsqueeze(x: TensorSpec, dim: Any) -> View:
    dim, strides = range(len(x.shape) + 1)[dim], x.actual_strides
    stride = x.shape[dim] * strides[dim] if dim < len(x.shape) else 1
    return View((*x.shape[:dim], 1, *x.shape[dim:]), (*strides[:dim], stride, *strides[dim:]))


def _unfold(x: TensorSpec, dim: Any, size: Any, step: Any) -> View:
    windows = _slice(x, dim, 0, x.shape[dim] - size + 1, step)
    return View((*windows.shape, size), (*windows.strides, x.actual_strides[dim]))


def _diagonal(x: TensorSpec, offset: Any, first: Any, second: Any) -> View:
    rest, strides, (down, right) = (
        _without(x, [first, second]),
        x.actual_strides,
        (max(-offset, 0), max(offset, 0)),
    )
    length = max(min(x.shape[first] - down, x.shape[second] - right), 0)
    shift = down * strides[first] + right * strides[second]
    return View((*rest.shape, length), (*rest.strides, strides[first] + strides[second]), shift)


def _as_complex(x: TensorSpec) -> View:
    return View(x.shape[:-1], tuple(stride // 2 for stride in x.actual_strides[:-1]), 0, _COMPLEX[x.dtype])


def _as_real(x: TensorSpec) -> View:
    real = {complex_: real for real, complex_ in _COMPLEX.items()}[x.dtype]
    return View((*x.shape, 2), (*(2 * stride for stride in x.actual_strides), 1), 0, real)


def _split_with_sizes(x: TensorSpec, sizes: Any, dim: Any) -> list[View]:
    pieces, start = [], 0
    for length in sizes:
        pieces.append(_slice(x, dim, start, start + length))
        start += length
    return pieces


def _pieces(starts: range) -> range:
    if len(starts) > _MOST_PIECES:
        raise ValueError("too many pieces to list")
    return starts


def _split(x: TensorSpec, size: Any, dim: Any) -> list[View]:
    return [_slice(x, dim, start, start + size) for start in _pieces(range(0, x.shape[dim], size))]


VIEW_RULES: dict[str, Callable[..., View | list[View]]] = {
    "alias": _whole,
    "detach": _whole,
    "lift_fresh": _whole,
    "t": _transpose,
    "transpose": _transpose,
    "permute": _permute,
    "view": _view,
    "_unsafe_view": _view,
    "_reshape_alias": lambda x, size, strides: View(tuple(size), tuple(strides)),
    "as_strided": lambda x, size, strides, *_: View(tuple(size), tuple(strides)),
    "expand": _expand,
    "unfold": _unfold,
    "diagonal": _diagonal,
    "view_as_complex": _as_complex,
    "view_as_real": _as_real,
    "slice": _slice,
    "select": _select,
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "split": _split,
    "unsafe_split": _split,
    "split_with_sizes": _split_with_sizes,
    "unbind": lambda x, dim: [_select(x, dim, index) for index in _pieces(range(x.shape[dim]))],
}
"""Each takes the operator's arguments. One that the trace lost makes it raise."""
