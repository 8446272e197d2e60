"""The IR's operations on arrays.

An array's first axis is the program, and the others are the block's. Any may have length 1, for a value that is
the same along it. A pointer is a number of bytes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchtwin.triton_kernels.ir import Op, Value

Array = NDArray[Any]
_DTYPES = {"i1": "?", "i8": "i1", "i16": "i2", "i32": "i4", "i64": "i8", "f16": "f2", "f64": "f8"}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def dtype_of(value: Value) -> str:
    return "i8" if value.is_pointer else _DTYPES.get(value.dtype, "f4")


def _unsigned(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arrays: function(*(each.view(f"u{each.itemsize}") for each in arrays))


_NAMED: dict[str, Callable[..., Any]] = {
    "addi addf": np.add,
    "subi subf": np.subtract,
    "muli mulf": np.multiply,
    "divf precise_divf": np.divide,
    "divsi": lambda a, b: (a - np.fmod(a, b)) // b,
    "remsi remf": np.fmod,
    "divui": _unsigned(np.floor_divide),
    "remui": _unsigned(np.remainder),
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
    "shli": np.left_shift,
    "shrsi": np.right_shift,
    "shrui": _unsigned(np.right_shift),
    "minsi minnumf minimumf": np.minimum,
    "maxsi maxnumf maximumf": np.maximum,
    "minui": _unsigned(np.minimum),
    "maxui": _unsigned(np.maximum),
    "absi absf": np.abs,
    "negf": np.negative,
    "select": np.where,
    "extui uitofp": _unsigned(np.asarray),
    "extsi trunci sitofp fptosi fptoui extf truncf ptr_to_int int_to_ptr splat unsplat broadcast": np.asarray,
    **{name: getattr(np, name) for name in ("floor", "ceil", "sqrt", "exp", "exp2", "log", "log2")},
}
_ELEMENTWISE = {name: function for names, function in _NAMED.items() for name in names.split()}
_LANE_BY_LANE = {*_ELEMENTWISE, "constant", "make_range", "cmpi", "cmpf", "addptr", "bitcast"}
KEEP_FIRST_ELEMENT = frozenset({*_LANE_BY_LANE, "load", "expand_dims", "trans", "reshape"})
"""The first element of such a result follows from the first elements of the operands."""
COMPUTED = KEEP_FIRST_ELEMENT | {"get_program_id", "get_num_programs", "reduce", "scan"}
COMPUTED |= {"join", "split", "gather", "histogram"}


def kind(op: Op) -> str:
    return op.name.partition(".")[2]


def aligned(arrays: list[Array], rank: int = 0) -> list[Array]:
    rank = max(rank, *(each.ndim for each in arrays), 0)
    return [
        each if each.ndim == rank else each.reshape(each.shape + (1,) * (rank - each.ndim)) for each in arrays
    ]


def whole(array: Array, value: Value) -> Array:
    return np.broadcast_to(array, (len(array), *value.shape))


def first_element(array: Array) -> Array:
    return array[(slice(None), *(slice(1),) * (array.ndim - 1))]


def compute(op: Op, operands: list[Array], *, only_first: bool) -> list[Array]:
    """For an op that needs neither memory nor a region of its own."""
    name, result = kind(op), op.results[0]
    rank = len(result.shape) + 1
    if name == "constant":
        return [np.full((1,) * rank, _constant(op), dtype_of(result))]
    if name == "make_range":
        start = op.attribute("start")
        return [np.arange(start, start + 1 if only_first else op.attribute("end"), dtype=np.int32)[None]]
    if name == "unsplat" or (name == "reshape" and operands[0].size == len(operands[0])):
        return [operands[0].reshape((-1,) + (1,) * (rank - 1))]
    if name in _LANE_BY_LANE:
        return [_lane_by_lane(op, name, aligned(operands, rank)).astype(dtype_of(result), copy=False)]
    if name == "expand_dims":
        return [np.expand_dims(operands[0], op.attribute("axis") + 1)]
    if name == "trans":
        return [operands[0].transpose(0, *(axis + 1 for axis in op.order))]
    operands = [whole(array, value) for array, value in zip(operands, op.operands, strict=True)]
    if name == "reshape":
        return [operands[0].reshape(-1, *result.shape)]
    if name == "join":
        return [np.stack(np.broadcast_arrays(*operands), -1)]
    if name == "split":
        return [operands[0][..., 0], operands[0][..., 1]]
    if name == "gather":
        axis = op.attribute("axis") + 1
        return [np.take_along_axis(operands[0], operands[1] % operands[0].shape[axis], axis)]
    bins, counted = np.broadcast_arrays(operands[0], operands[1] if len(operands) > 1 else True)
    programs, lanes = np.nonzero(counted & (bins >= 0) & (bins < result.numel))
    counts = np.bincount(programs * result.numel + bins[programs, lanes], minlength=len(bins) * result.numel)
    return [counts.reshape(len(bins), -1).astype(dtype_of(result))]


def _lane_by_lane(op: Op, name: str, operands: list[Array]) -> Any:
    first = operands[0]
    if name.startswith("cmp"):
        predicate = op.text.strip().partition(",")[0]
        compare = _COMPARISONS[predicate[-2:]]
        return (_unsigned(compare) if name == "cmpi" and predicate[0] == "u" else compare)(*operands)
    if name == "addptr":
        return first + operands[1].astype(np.int64) * op.results[0].item_bytes
    if name == "bitcast":
        target = np.dtype(dtype_of(op.results[0]))
        return first.view(target) if target.itemsize == first.itemsize else first
    return _ELEMENTWISE[name](*operands)


def _constant(op: Op) -> Any:
    text = op.text.split()[0].removeprefix("dense<").removesuffix(">")
    if text.startswith("0x"):  # how infinities are printed
        return -np.inf if text[2] == "F" else np.inf
    return text == "true" if text in ("true", "false") else float(text) if "." in text else int(text)
