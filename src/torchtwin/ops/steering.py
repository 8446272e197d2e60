"""The operands whose values decide whether a call is valid, how much work it does, or the shape it gives.

The recorder summarises them where they are used, and the replayer makes values that meet these terms.
"""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from torchtwin.ops.calls import Argument, Call, TensorSpec

ControlKind = Literal[
    "indices",  # each below `size`
    "coordinates",  # row i below `sizes[i]`, as in a sparse tensor
    "starts",  # where each segment of `size` items begins
    "bounds",  # the same, and then `size`
    "ends",  # where each segment ends
    "lengths",  # that add up to `size`
    "mask",  # with `size` elements set
    "distinct",  # with `size` different values
    "runs",  # with `size` runs of equal values, or of equal slices along dimension `sizes[0]`
    "bins",  # whose largest value is `size` - 1
    "positive_definite",
    "probabilities",
]


class Control(NamedTuple):
    operand: int
    """Among the call's input operands."""
    kind: ControlKind
    size: int | None = None
    """None where only the recorded values tell."""
    sizes: tuple[int, ...] = ()
    ignored: int | None = None
    """The index that marks an entry to pass over."""
    table_bytes: int = 0
    """Of the table that indices look rows up in."""


ControlRule = Callable[[Call], Iterator[Control]]
"""It raises LookupError or TypeError for a call that has lost what it reads."""


def spec_of(call: Call, *names: str) -> TensorSpec:
    if (spec := call.tensor(*names)) is None:
        raise TypeError
    return spec


def whole(argument: Argument) -> int:
    if not isinstance(argument, int):
        raise TypeError
    return argument


def extent(argument: Argument, dim: Argument) -> int:
    """Along one dimension of a tensor, or of a list of sizes."""
    if not isinstance(argument, tuple | TensorSpec):
        raise TypeError
    shape = argument if isinstance(argument, tuple) else argument.shape
    return whole(shape[whole(dim)]) if shape else 1


def operand(call: Call, *names: str) -> int:
    return call.operand_range(call.position(*names))[0]


def holds(kind: ControlKind, *names: str) -> ControlRule:
    return lambda call: iter([Control(operand(call, *names), kind)])


def counts_result(kind: ControlKind, *names: str) -> ControlRule:
    """An argument whose values decide the length of the result."""
    return lambda call: iter(
        [Control(operand(call, *names), kind, extent(call.outputs[0], 0) if call.outputs else None)]
    )
