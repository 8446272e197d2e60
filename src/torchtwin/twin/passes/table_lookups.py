"""FBGEMM's table lookups in one form, whichever schema a trace has.

A trace gives a lookup's backward pass only the incoming gradient. Here it also gets the tables and indices of
the lookup that it belongs to, so that it can do the same work.
"""

import math
import re
from typing import NamedTuple

from msgspec.structs import replace

from torchtwin.ops import (
    LOOKUP,
    LOOKUP_BACKWARD,
    Argument,
    Call,
    TensorSpec,
    is_floating,
    is_integer,
    operands_in,
)
from torchtwin.twin.builder import ProgramBuilder
from torchtwin.twin.program import Op, Operand, Program

_FORWARD = re.compile(r"fbgemm::(?:dense|split)_embedding_codegen_lookup_(?:(\w+?)_)?function")
_BACKWARD = re.compile(r"Split\w*LookupFunction_(\w+?)_Op")
_NO_POOLING = 2

_Tensor = tuple[TensorSpec, Operand]


class _Lookup(NamedTuple):
    weights: _Tensor
    indices: _Tensor
    offsets: _Tensor
    scales: _Tensor | None
    state: _Tensor | None
    settings: tuple[int, int, int, int, str]
    """Tables, rows in each, width, pooling mode and optimizer."""
    output_shape: tuple[int, int]


def with_plain_lookups(program: Program) -> Program:
    """The same ops in the same order."""
    if not any(call.name.startswith("fbgemm::") for call in program.calls):
        return program
    ops = list(program)
    unpaired: dict[int, _Lookup] = {}
    for index, op in enumerate(ops):
        if (match := _FORWARD.match(op.call.name)) and (lookup := _read_lookup(op, match[1] or "dense")):
            unpaired[index] = lookup
            ops[index] = _forward(op, lookup, None)
        elif (match := _BACKWARD.search(op.call.name)) and op.call.input_tensors:
            grad = (op.call.input_tensors[0], op.inputs[0])
            wanted = (match[1].lower(), grad[0].shape)
            partners = [
                at for at, each in unpaired.items() if (each.settings[4], each.output_shape) == wanted
            ]
            if partners:
                pairing, lookup = partners[-1], unpaired.pop(partners[-1])
                ops[pairing] = _forward(ops[pairing], lookup, pairing)
                tensors = (grad, lookup.weights, lookup.indices, lookup.offsets, lookup.state)
                ops[index] = _with_call(op, LOOKUP_BACKWARD, tensors, (*lookup.settings, pairing))
        elif op.call.name.endswith("_sparse_data") and len(op.call.args) > 4:
            # The recorded total is of other lengths than the made-up ones, and FBGEMM would trust it.
            ops[index] = op._replace(call=replace(op.call, args=(*op.call.args[:4], None)))
    builder = ProgramBuilder(like=program)
    for op in ops:
        builder.add(op)
    return builder.build()


def _read_lookup(op: Op, optimizer: str) -> _Lookup | None:
    """Every schema has D_offsets, total_D, max_D, hash sizes, their bits, indices, offsets and the pooling mode
    in a row, with the weights before them and the optimizer's state after."""
    call = op.call

    def tensors(positions: range) -> list[_Tensor]:
        start, stop = (
            len(operands_in(call.args[: max(end, 0)])) for end in (positions.start, positions.stop)
        )
        specs, operands = call.input_operands, range(start, stop)
        return [(spec, op.inputs[at]) for at in operands if isinstance(spec := specs[at], TensorSpec)]

    def largest_floats(positions: range) -> _Tensor | None:
        floats = [pair for pair in tensors(positions) if is_floating(pair[0].dtype) and pair[0].numel > 1]
        return max(floats, key=lambda pair: pair[0].numel, default=None)

    kinds = "".join(map(_kind_letter, call.args))
    at = kinds.find("TiiTiTTi")
    weights = largest_floats(range(at))
    total_width, most_width, pooling = (call.args[at + step] if at >= 0 else None for step in (1, 2, 7))
    if (
        not weights
        or not isinstance(total_width, int)
        or not isinstance(most_width, int)
        or not isinstance(pooling, int)
    ):
        return None
    (widths, _), _, indices, offsets = tensors(range(at, at + 7))
    count = widths.numel - 1
    if min(count, total_width, most_width) < 1 or (offsets[0].numel - 1) % count:
        return None
    width = most_width if pooling == _NO_POOLING else math.ceil(total_width / count)
    # Features may share a table, so there can be fewer rows than features.
    rows = weights[0].numel // width // count
    batch = (offsets[0].numel - 1) // count
    shape = (indices[0].numel, width) if pooling == _NO_POOLING else (batch, total_width)
    scales, state = largest_floats(range(at + 8, at + 9)), largest_floats(range(at + 9, len(call.args)))
    return (
        _Lookup(weights, indices, offsets, scales, state, (count, rows, width, pooling, optimizer), shape)
        if rows
        else None
    )


def _kind_letter(argument: Argument) -> str:
    if isinstance(argument, TensorSpec):
        return "T" if is_integer(argument.dtype) else "F"
    return "i" if type(argument) is int else "."


def _forward(op: Op, lookup: _Lookup, pairing: int | None) -> Op:
    tensors = (lookup.weights, lookup.indices, lookup.offsets, lookup.scales, lookup.state)
    return _with_call(op, LOOKUP, tensors, (*lookup.settings, lookup.output_shape[1], pairing))


def _with_call(op: Op, name: str, tensors: tuple[_Tensor | None, ...], settings: tuple[Argument, ...]) -> Op:
    call = Call(name, "", (*(pair[0] if pair else None for pair in tensors), *settings), op.call.outputs)
    return op._replace(call=call, inputs=tuple(pair[1] for pair in tensors if pair))
