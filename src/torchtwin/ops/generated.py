"""The kernels that `torch.compile` generates. Their bytes and instructions follow from their loops."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from typing import Any

from msgspec.structs import astuple

from torchtwin.ops.calls import Call, Loop, TensorSpec
from torchtwin.ops.dtypes import item_bytes
from torchtwin.ops.entries import UNKNOWN_OPERATOR, Family, Operator, Traffic
from torchtwin.ops.kernels import Access, StreamingKernel

GENERATED, TEMPLATE = "inductor::kernel", "inductor::template"
"""A template is a Triton kernel that stands for an operator, such as a GEMM under max-autotune."""

_COSTS = {
    "index constant item": 0,
    "exp exp2 log log2 sqrt rsqrt reciprocal sigmoid truediv floordiv mod": 4,
    "tanh erf erfc erfinv sin cos tan pow log1p expm1 atan atan2 lgamma": 16,
    "rand randn randint64": 60,  # Philox has ten rounds.
}
_INSTRUCTIONS = {name: cost for names, cost in _COSTS.items() for name in names.split()}


def kernel_count(call: Call) -> int:
    return len({loop.kernel for loop in call.loops})


def plain_loops(loops: tuple[Loop, ...]) -> tuple[Any, ...]:
    return tuple((*astuple(loop)[:3], tuple(map(astuple, loop.body))) for loop in loops)


def loaded_operands(loops: tuple[Loop, ...]) -> set[int]:
    """The buffers whose earlier values matter."""
    loaded, stored = set[int](), set[int]()
    for instruction in (each for loop in loops for each in loop.body):
        if instruction.operation in ("load", "store", "atomic_add"):
            buffer = int(instruction.constants[0])
            (stored if instruction.operation == "store" else loaded).update({buffer} - stored)
    return loaded


def _kernels(call: Call, _: Traffic | None = None) -> list[StreamingKernel]:
    groups = groupby(call.loops, attrgetter("kernel"))
    return [_kernel(list(loops), call.input_tensors) for _, loops in groups]


def _kernel(loops: list[Loop], operands: list[TensorSpec]) -> StreamingKernel:
    reads, writes = defaultdict[int, dict[object, int]](dict), defaultdict[int, dict[object, int]](dict)
    for loop in loops:
        for operation, buffer, pattern, elements in _accesses(loop):
            if buffer < len(operands) and operation != "store" and buffer not in writes:
                reads[buffer][pattern] = elements
            if buffer < len(operands) and operation != "load":
                writes[buffer][pattern] = elements
    read, written = (
        sum(
            min(sum(found.values()) * item_bytes(operands[buffer].dtype), operands[buffer].nbytes)
            for buffer, found in side.items()
        )
        for side in (reads, writes)
    )
    elements = max(max(math.prod(loop.sizes) for loop in loops), 1)
    instructions = sum(
        math.prod(loop.sizes) * sum(_INSTRUCTIONS.get(each.operation, 1) for each in loop.body)
        for loop in loops
    )
    rows = [math.prod(loop.sizes[: -loop.reduced]) for loop in loops if loop.reduced]
    blocks = max(*rows, 1) if rows else 1e9
    return StreamingKernel(Access.CONTIGUOUS, elements, read, written, instructions / elements, blocks=blocks)


def _accesses(loop: Loop) -> Iterator[tuple[str, int, object, int]]:
    """Each load and store: its buffer, what tells it from others, and the most elements that it can touch."""
    axes: list[frozenset[int]] = []
    for each in loop.body:
        if each.operation == "index":
            axes.append(frozenset(at for at, stride in enumerate(each.constants[1:]) if stride))
            continue
        axes.append(frozenset[int]().union(*(axes[at] for at in each.operands)))
        if each.operation in ("load", "store", "atomic_add"):
            index = each.operands[0]
            elements = math.prod(loop.sizes[at] for at in axes[index])
            yield each.operation, int(each.constants[0]), (loop.sizes, loop.body[index]), elements


def _traffic(call: Call) -> Traffic:
    kernels = _kernels(call)
    return Traffic(int(sum(each.read for each in kernels)), int(sum(each.written for each in kernels)))


_POINTWISE = Operator(Family.ELEMENTWISE, traffic=_traffic, kernels=_kernels)
_REDUCING = replace(_POINTWISE, family=Family.REDUCTION)
_POINTWISE.define(
    GENERATED,
    "inputs outputs",
    variant=lambda call: _REDUCING if any(loop.reduced for loop in call.loops) else None,
)
UNKNOWN_OPERATOR.define(TEMPLATE, "inputs outputs")
