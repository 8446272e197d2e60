"""What a call in a profiler trace must have returned."""

from functools import lru_cache
from typing import Any, NamedTuple

from msgspec.structs import replace

from torchtwin.formats.limits import MalformedTraceError
from torchtwin.formats.traces.loose_json import are_counts, is_shape
from torchtwin.formats.traces.shape_rules import SHAPE_RULES, pointwise
from torchtwin.formats.traces.view_rules import VIEW_RULES, View
from torchtwin.ops import Argument, Call, TensorSpec, Unknown, tensor_spec, tensors_in
from torchtwin.ops.schemas import Schema
from torchtwin.twin.limits import MAX_TENSOR_BYTES

_LOST_ARGUMENT = (
    TypeError,
    ValueError,
    IndexError,
    KeyError,
    AttributeError,
    ArithmeticError,
    MalformedTraceError,
)
_CHANGE_SHAPE = ("resize_", "resize_as_", "set_", "squeeze_", "unsqueeze_", "transpose_", "t_", "as_strided_")


class Results(NamedTuple):
    outputs: tuple[Argument, ...] = ()
    same_as: tuple[int, ...] = ()
    """Of an op that works in place: for each output, which input operand it is."""
    shifts: tuple[int, ...] = ()
    """Of a view: for each output, how many elements into the first input it begins."""


def infer_results(call: Call, schema: Schema | None) -> Results:
    """Nothing, for an operator with no rule or a call that lacks an argument that the rule needs."""
    if schema is None or not call.arguments_known or not schema.results:
        return Results()
    try:
        results = (
            _in_place(call, schema)
            if schema.writes and schema.results[0][0] in "WM"
            else _by_rule(call, schema)
        )
        valid = all(map(_is_possible, tensors_in(results.outputs)))
    except _LOST_ARGUMENT:
        return Results()
    return results if valid and are_counts(list(results.shifts)) else Results()


@lru_cache(maxsize=1 << 14)
def _is_possible(spec: TensorSpec) -> bool:
    sizes = is_shape(list(spec.shape)) and are_counts([*spec.actual_strides, spec.numel])
    return sizes and spec.span_bytes <= MAX_TENSOR_BYTES


def _in_place(call: Call, schema: Schema) -> Results:
    if call.base_name in _CHANGE_SHAPE or len(call.writes) != len(schema.results):
        return Results()
    same_as = tuple(operand for position in call.writes for operand in call.operand_range(position))
    return Results(tuple(call.args[position] for position in call.writes), same_as)


def _from_sparse(name: str, x: TensorSpec) -> tuple[TensorSpec, ...]:
    sparse_dims = len(x.shape) - x.dense_dims
    results = {
        "indices": tensor_spec("int64", (sparse_dims, x.nnz), None, x.device),
        "values": tensor_spec(x.dtype, (x.nnz, *x.shape[sparse_dims:]), None, x.device),
        "coalesce": replace(x, coalesced=True),
        "clone": x,
        "detach": x,
    }
    return (results[name.lstrip("_")],)


def _by_rule(call: Call, schema: Schema) -> Results:
    name, args = call.base_name, call.args
    first: Any = next(iter(args), None)
    if isinstance(first, TensorSpec) and first.is_sparse:
        return Results(_from_sparse(name, first))
    if name in VIEW_RULES:
        found = VIEW_RULES[name](*args)
        views = [found] if isinstance(found, View) else found
        specs = tuple(
            tensor_spec(view.dtype or first.dtype, view.shape, view.strides, first.device) for view in views
        )
        return Results(
            specs if isinstance(found, View) else (specs,), shifts=tuple(view.shift for view in views)
        )
    if name in SHAPE_RULES:
        made = SHAPE_RULES[name](*args)
    elif name.startswith("_foreach_"):
        shapes = [() if name == "_foreach_norm" else spec.shape for spec in first]
        made = (
            tuple(
                replace(spec, shape=shape, strides=None) for spec, shape in zip(first, shapes, strict=True)
            ),
        )
    elif schema.pointwise and schema.results == ("T",):
        made = pointwise(name, *args)
    else:
        return Results()
    outputs = made if isinstance(made, tuple) else (made,)
    return Results(outputs + (Unknown(),) * (len(schema.results) - len(outputs)))
