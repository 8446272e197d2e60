"""The operands whose values decide whether a call is valid, how much work it does, or the shape it gives.

The recorder summarises them where they are used, and the replayer makes values that meet these terms.
"""

import math
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from torchtwin.twin.calls import Argument, Call, TensorSpec
from torchtwin.twin.dtypes import item_bytes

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


_Rule = Callable[[Call], Iterator[Control]]


def controls(call: Call) -> list[Control]:
    rule = _RULES.get(call.name) or _RULES.get(call.name.removesuffix("_"))
    try:
        return list(rule(call)) if rule else []
    except (LookupError, TypeError, ZeroDivisionError):  # a trace that lacks what the rule reads
        return []


def _spec(argument: Argument) -> TensorSpec:
    if not isinstance(argument, TensorSpec):
        raise TypeError
    return argument


def _whole(argument: Argument) -> int:
    if not isinstance(argument, int):
        raise TypeError
    return argument


def _extent(argument: Argument, dim: Argument) -> int:
    shape = argument if isinstance(argument, tuple) else _spec(argument).shape
    return _whole(shape[_whole(dim)]) if shape else 1


def _at(call: Call, position: int) -> int:
    return call.operand_range(position)[0]


def _result_length(call: Call) -> int | None:
    return _extent(call.outputs[0], 0) if call.outputs else None


def _along(source: int, dim: int, index: int) -> _Rule:
    def rule(call: Call) -> Iterator[Control]:
        table = call.args[source]
        nbytes = table.nbytes if isinstance(table, TensorSpec) else 0
        yield Control(_at(call, index), "indices", _extent(table, call.args[dim]), table_bytes=nbytes)

    return rule


def _flat(index: int) -> _Rule:
    return lambda call: iter([Control(_at(call, index), "indices", _spec(call.args[0]).numel)])


def _embedding(call: Call) -> Iterator[Control]:
    table = _spec(call.args[0])
    yield Control(_at(call, 1), "indices", table.shape[0], table_bytes=table.nbytes)


def _embedding_backward(rows: int) -> _Rule:
    return lambda call: iter([Control(_at(call, 1), "indices", _whole(call.args[rows]))])


def _embedding_bag(call: Call) -> Iterator[Control]:
    yield from _embedding(call)
    yield Control(_at(call, 2), "bounds" if call.argument(7) is True else "starts", _spec(call.args[1]).numel)


def _embedding_bag_backward(call: Call) -> Iterator[Control]:
    yield Control(_at(call, 1), "indices", _whole(call.args[6]))
    closed = _spec(call.args[2]).numel > _extent(call.args[0], 0)
    yield Control(_at(call, 2), "bounds" if closed else "starts", _spec(call.args[1]).numel)


def _advanced_index(call: Call) -> Iterator[Control]:
    source, indices = _spec(call.args[0]), call.args[1]
    dim, operand, indexed = 0, _at(call, 1), 1
    found = []
    for index in indices if isinstance(indices, tuple) else ():
        if not isinstance(index, TensorSpec):
            dim += 1
            continue
        is_mask = index.dtype in ("bool", "uint8")
        width = len(index.shape) if is_mask else 1
        size = None if is_mask else source.shape[dim]
        found.append(Control(operand, "mask" if is_mask else "indices", size, table_bytes=source.nbytes))
        indexed *= math.prod(source.shape[dim : dim + width])
        dim, operand = dim + width, operand + 1
    picked = (call.outputs or (None,))[0] if "put" not in call.name else call.args[2]
    slice_size = source.numel // indexed if indexed else 0
    if len(found) == 1 and found[0].kind == "mask" and isinstance(picked, TensorSpec) and slice_size:
        is_whole = "put" not in call.name or picked.numel > slice_size
        found[0] = found[0]._replace(size=picked.numel // slice_size if is_whole else None)
    yield from found


def _class_targets(scores: int, target: int, ignore: int | None) -> _Rule:
    def rule(call: Call) -> Iterator[Control]:
        shape = _spec(call.args[scores]).shape
        ignored = None if ignore is None else call.argument(ignore)
        classes = shape[1] if len(shape) > 1 else _extent(shape, 0)
        yield Control(
            _at(call, target), "indices", classes, ignored=ignored if type(ignored) is int else None
        )

    return rule


def _ctc_targets(scores: int) -> _Rule:
    return lambda call: iter([Control(_at(call, scores + 1), "indices", _extent(call.args[scores], -1))])


def _segment_reduce(data: int, lengths: int, offsets: int) -> _Rule:
    def rule(call: Call) -> Iterator[Control]:
        position = offsets if call.args[lengths] is None else lengths
        if len(_spec(call.args[position]).shape) == 1:
            kind: ControlKind = "lengths" if position == lengths else "bounds"
            yield Control(_at(call, position), kind, _extent(call.args[data], 0))

    return rule


def _unique_slices(dim_position: int) -> _Rule:
    def rule(call: Call) -> Iterator[Control]:
        dim = call.argument(dim_position)
        count = _extent(call.outputs[0], dim or 0)
        yield Control(0, "runs", count, sizes=() if dim is None else (_whole(dim),))

    return rule


def _unpool(call: Call) -> Iterator[Control]:
    size = call.args[2]
    yield Control(_at(call, 1), "indices", math.prod(map(_whole, size if isinstance(size, tuple) else ())))


def _counted(position: int, kind: ControlKind) -> _Rule:
    return lambda call: iter([Control(_at(call, position), kind, _result_length(call))])


def _sparse_coordinates(call: Call) -> Iterator[Control]:
    sizes = tuple(_extent(call.args[2], dim) for dim in range(_whole(call.args[0])))
    row_bytes = _spec(call.args[4]).nbytes // max(_extent(call.args[4], 0), 1)
    yield Control(_at(call, 3), "coordinates", sizes=sizes, table_bytes=math.prod(sizes) * row_bytes)


def _grouped_mm(offsets: int) -> _Rule:
    def rule(call: Call) -> Iterator[Control]:
        left, right = _spec(call.args[0]), _spec(call.args[1])
        by_rows = left.shape[0 if len(right.shape) == 3 else 1]
        total = right.shape[-1] if len(left.shape) == 3 else by_rows
        # Kernels need each group of a reduced or innermost dimension to begin on 16 bytes.
        aligned = left.device != "cpu" and len(right.shape) == 2
        step = 16 // item_bytes(left.dtype) if aligned else 1
        yield Control(_at(call, offsets), "ends", total, sizes=(step,))

    return rule


def _packed_sequences(query: int, key: int, query_bounds: int) -> _Rule:
    def rule(call: Call) -> Iterator[Control]:
        for tensor, position in ((query, query_bounds), (key, query_bounds + 1)):
            if isinstance(bounds := call.args[position], TensorSpec) and bounds.numel > 1:
                yield Control(_at(call, position), "bounds", _extent(call.args[tensor], -3))

    return rule


def _table_lookup(indices: int) -> _Rule:
    def rule(call: Call) -> Iterator[Control]:
        weights, ids = _spec(call.args[indices - 1]), _spec(call.args[indices])
        yield Control(_at(call, indices), "indices", _whole(call.args[6]), table_bytes=weights.nbytes)
        yield Control(_at(call, indices + 1), "bounds", ids.numel)

    return rule


def _bounds_check(call: Call) -> Iterator[Control]:
    yield Control(_at(call, 0), "lengths", _spec(call.args[0]).numel)  # one row in each table
    yield Control(_at(call, 1), "indices", 1)
    yield Control(_at(call, 2), "bounds", _spec(call.args[1]).numel)


def _permute_sparse_data(call: Call) -> Iterator[Control]:
    yield Control(_at(call, 0), "indices", _extent(call.args[1], 0))
    yield Control(_at(call, 1), "lengths", _spec(call.args[2]).numel)


def _values(kind: ControlKind, *positions: int) -> _Rule:
    return lambda call: iter([Control(_at(call, position), kind) for position in positions])


_ATEN_RULES: dict[str, _Rule] = {
    "index_select gather scatter scatter_add scatter_reduce index_add index_copy index_fill index_reduce": (
        _along(0, 1, 2)
    ),
    "take put": _flat(1),
    "embedding embedding_renorm": _embedding,
    "embedding_dense_backward": _embedding_backward(2),
    "_embedding_bag _embedding_bag_forward_only": _embedding_bag,
    "_embedding_bag_backward": _embedding_bag_backward,
    "_embedding_bag_dense_backward": _embedding_backward(5),
    "index _unsafe_index index_put _index_put_impl _unsafe_index_put": _advanced_index,
    "nll_loss_forward nll_loss2d_forward": _class_targets(0, 1, 4),
    "nll_loss_backward nll_loss2d_backward": _class_targets(1, 2, 5),
    "multi_margin_loss": _class_targets(0, 1, None),
    "multi_margin_loss_backward": _class_targets(1, 2, None),
    "max_unpool2d max_unpool3d": _unpool,
    "nonzero": _counted(0, "mask"),
    "masked_select": _counted(1, "mask"),
    "masked_scatter masked_scatter_backward": _values("mask", 1),
    "_unique _unique2": _counted(0, "distinct"),
    "unique_consecutive": _unique_slices(3),
    "unique_dim unique_dim_consecutive": _unique_slices(1),
    "_ctc_loss": _ctc_targets(0),
    "_ctc_loss_backward": _ctc_targets(1),
    "segment_reduce": _segment_reduce(0, 2, 4),
    "_segment_reduce_backward": _segment_reduce(2, 4, 5),
    "bincount": _counted(0, "bins"),
    "repeat_interleave": _counted(0, "lengths"),
    "_sparse_coo_tensor_with_dims_and_tensors": _sparse_coordinates,
    "_grouped_mm": _grouped_mm(2),
    "_scaled_grouped_mm": _grouped_mm(4),
    "_flash_attention_forward": _packed_sequences(0, 1, 3),
    "_flash_attention_backward": _packed_sequences(1, 2, 6),
    "linalg_cholesky_ex cholesky linalg_inv_ex _linalg_solve_ex cholesky_inverse linalg_lu_factor_ex": (
        _values("positive_definite", 0)
    ),
    "multinomial": _values("probabilities", 0),
}
_RULES = {f"aten::{name}": rule for names, rule in _ATEN_RULES.items() for name in names.split()}
_RULES |= {
    "transformers::grouped_mm_fallback": _grouped_mm(2),
    "torchtwin::table_lookup": _table_lookup(1),
    "torchtwin::table_lookup_backward": _table_lookup(2),
    "fbgemm::bounds_check_indices": _bounds_check,
    "fbgemm::permute_1D_sparse_data": _permute_sparse_data,
    "fbgemm::permute_2D_sparse_data": _permute_sparse_data,
}
