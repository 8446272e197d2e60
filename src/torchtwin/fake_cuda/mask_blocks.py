"""Which blocks a `mask_mod` leaves, exactly, without trying each of the billions of pairs of a long sequence.

Interval arithmetic settles most blocks as full or empty. Only the others, along the mask's edges, are tried.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtwin.fake_cuda.operations import Operation, map_tensors
from torchtwin.fake_cuda.placement import HOST, Knowledge, index_of, knowledge_of, plain
from torchtwin.torch_private.flex import indexing_by_tensors
from torchtwin.torch_private.modes import TorchDispatchMode, no_modes

_ELEMENTS_AT_ONCE = 2**20
_QUERY, _KEY = 3, 5
"""Tensors here are [batch, head, query block, query, key block, key]."""


class Trace(TorchDispatchMode):
    """The operators that a `mask_mod` or a `score_mod` runs for one pair, with what it captured."""

    def __init__(self, mod: Callable[..., Any], *, scores: bool = False) -> None:
        super().__init__()
        self.steps: list[tuple[Operation, Any]] = []
        self.knowledge, self._is_tracing = Knowledge.EXACT, True
        with self.on_host():
            score = [torch.zeros((), device=HOST)] * scores
            self.positions = [torch.zeros((), dtype=torch.int64, device=HOST) for _ in range(4)]
            self.steps.clear()
            self.result = mod(*score, *self.positions)
        self._is_tracing = False

    @contextmanager
    def on_host(self) -> Iterator[None]:
        with no_modes(), torch.no_grad(), self, indexing_by_tensors():
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation = Operation(func, args, kwargs or {})
        result = operation.run_on(plain, "cpu")
        if self._is_tracing:
            self.steps.append((operation, result))
            self.knowledge = max([self.knowledge, *map(knowledge_of, operation.tensors)])
        return result


class _Interval(NamedTuple):
    low: Tensor
    high: Tensor


def blocks_left(
    mask_mod: Callable[..., Any], trace: Trace, sizes: tuple[int, ...], block: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """For each batch, head, query block and key block: whether any of its pairs is left, and whether all are."""
    with no_modes():
        batches, heads = (torch.arange(size, device=HOST) for size in sizes[:2])
        queries, keys = map(_positions, sizes[2:], block)
        shape = (*sizes[:2], len(queries), len(keys))
        some, every = (torch.empty(shape, dtype=torch.bool, device=HOST) for _ in range(2))
        rows = max(_ELEMENTS_AT_ONCE // (math.prod(sizes[:2]) * len(keys)), 1)
        for start in range(0, len(queries), rows):
            grid = (batches, heads, queries[start : start + rows], keys)
            placed = [
                t.view(*[1] * at, *t.shape, *[1] * (6 - at - t.dim()))
                for t, at in zip(grid, (0, 1, 2, 4), strict=True)
            ]
            bounds = _bounds(trace, placed)
            every[:, :, start : start + rows], some[:, :, start : start + rows] = (
                t[:, :, :, 0, :, 0] for t in bounds
            )
        over_block = torch.vmap(torch.vmap(mask_mod, (None, None, None, 0)), (None, None, 0, None))
        for where in (some & ~every).nonzero().split(max(_ELEMENTS_AT_ONCE // math.prod(block), 1)):
            b, h, row, column = at = where.unbind(1)
            with trace.on_host():
                left = (
                    torch.vmap(over_block)(b, h, queries[row], keys[column])
                    if len(b)
                    else some[at].view(0, 1, 1)
                )
            flat = left.flatten(1).to(torch.uint8)
            some[at], every[at] = flat.amax(1).bool(), flat.amin(1).bool()
        # What lies past the end of a sequence is masked.
        every[:, :, sizes[2] // block[0] :] = every[:, :, :, sizes[3] // block[1] :] = False
    return some, every


def _positions(length: int, block: int) -> Tensor:
    return torch.arange(length + -length % block, device=HOST).clamp_(max=length - 1).view(-1, block)


def _bounds(trace: Trace, positions: list[Tensor]) -> _Interval:
    """What depends only on the query, or only on the key, is computed exactly."""
    known: dict[int, Any] = dict(zip(map(id, trace.positions), positions, strict=True))

    def value(tensor: Tensor) -> Any:
        return known.get(id(tensor), tensor if index_of(tensor) is None else plain(tensor))

    for operation, result in trace.steps:
        inputs = [known[id(tensor)] for tensor in operation.tensors if id(tensor) in known]
        if not inputs or operation.name.startswith("new_"):
            continue
        is_elementwise = (
            operation.name in (*_RULES, "index") or torch.Tag.pointwise in operation.operator.tags
        )
        if not is_elementwise or operation.traits.written or not isinstance(result, Tensor) or result.dim():
            return _Interval(*(torch.full([1] * 6, end, device=HOST) for end in (0, 1)))
        is_exact = all(isinstance(each, Tensor) for each in inputs)
        if is_exact and any(all(each.shape[dim] == 1 for each in inputs) for dim in (_QUERY, _KEY)):
            known[id(result)] = operation.run_on(value, "cpu").to(result.dtype)
        else:
            known[id(result)] = _apply(operation, map_tensors(operation.args, value), result.dtype)
    return _Interval(
        *(end.expand(torch.broadcast_shapes(end.shape, [1] * 6)) for end in _interval(value(trace.result)))
    )


def _interval(value: Any) -> _Interval:
    if isinstance(value, _Interval):
        return value
    exact = torch.as_tensor(value, dtype=torch.float64, device=HOST)
    if not exact.dim():
        return _Interval(exact, exact)
    return _Interval(exact.amin((_QUERY, _KEY), keepdim=True), exact.amax((_QUERY, _KEY), keepdim=True))


def _apply(operation: Operation, args: tuple[Any, ...], dtype: torch.dtype) -> _Interval:
    """Floats are left unbounded, since their rounding is not followed."""
    is_bool = dtype == torch.bool
    rule = (_LOGIC if is_bool else _ARITHMETIC).get(operation.name) or _CHOICES.get(operation.name)
    widest = (0.0, 1.0) if is_bool else (-math.inf, math.inf)
    takes_flags = all(tensor.dtype == torch.bool for tensor in operation.tensors)
    if (
        rule is None
        or operation.kwargs
        or dtype.is_floating_point
        or ("logical" in operation.name and not takes_flags)
    ):
        return _Interval(*(torch.tensor(end, dtype=torch.float64, device=HOST) for end in widest))
    low, high = (end.double() for end in rule(*map(_interval, args)))
    return _Interval(low.nan_to_num(widest[0]), high.nan_to_num(widest[1]))


def _hull(*ends: Tensor) -> tuple[Tensor, Tensor]:
    return reduce(torch.minimum, ends), reduce(torch.maximum, ends)


def _equal(a: _Interval, b: _Interval) -> tuple[Tensor, Tensor]:
    return (a.low == b.high) & (a.high == b.low), (a.low <= b.high) & (b.low <= a.high)


def _where(condition: _Interval, a: _Interval, b: _Interval) -> tuple[Tensor, Tensor]:
    return _hull(*(torch.where(end > 0, *pair) for end in condition for pair in zip(a, b, strict=True)))


_Rules = dict[str, Callable[..., Any]]
_CHOICES: _Rules = {
    "where": _where,
    "minimum": lambda a, b: map(torch.minimum, a, b),
    "maximum": lambda a, b: map(torch.maximum, a, b),
    **dict.fromkeys(("clone", "alias", "detach"), lambda a: a),
}
_LOGIC: _Rules = {
    **dict.fromkeys(("bitwise_and", "logical_and", "mul"), _CHOICES["minimum"]),
    **dict.fromkeys(("bitwise_or", "logical_or"), _CHOICES["maximum"]),
    "bitwise_not": lambda a: (1 - a.high, 1 - a.low),
    "logical_not": lambda a: (1 - a.high, 1 - a.low),
    "ge": lambda a, b: (a.low >= b.high, a.high >= b.low),
    "gt": lambda a, b: (a.low > b.high, a.high > b.low),
    "le": lambda a, b: (a.high <= b.low, a.low <= b.high),
    "lt": lambda a, b: (a.high < b.low, a.low < b.high),
    "eq": _equal,
    "ne": lambda a, b: (~_equal(a, b)[1], ~_equal(a, b)[0]),
}
_ARITHMETIC: _Rules = {
    "add": lambda a, b: (a.low + b.low, a.high + b.high),
    "sub": lambda a, b: (a.low - b.high, a.high - b.low),
    "mul": lambda a, b: _hull(*(x * y for x in a for y in b)),
    "neg": lambda a: (-a.high, -a.low),
    "abs": lambda a: (torch.maximum(a.low, -a.high).clamp(min=0), torch.maximum(-a.low, a.high)),
}
_RULES = (*_CHOICES, *_LOGIC, *_ARITHMETIC, "_to_copy", "floor_divide")
