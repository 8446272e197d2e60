"""EnergAIzer's op lists: JSON, a list of `[query, kind]` for one pass of a model, with no data flow."""

import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import msgspec
import numpy as np

from torchtwin.errors import InputError, Notice, TorchtwinError
from torchtwin.files.text import as_utf8, shown
from torchtwin.files.units import parse_count
from torchtwin.formats.input_file import InputFile
from torchtwin.formats.limits import MAX_OP_LIST_BYTES
from torchtwin.ops import Argument, Call, Symbol, TensorSpec, item_bytes
from torchtwin.twin import (
    NONE,
    OP_COLUMNS,
    OPERAND_COLUMNS,
    Content,
    Environment,
    Interned,
    OpTable,
    Phase,
    Program,
    Rank,
    Step,
    Twin,
    bounds_of,
)
from torchtwin.twin.limits import MAX_TENSOR_BYTES

NAME = "op list"

Query = dict[str, Any]

_START = re.compile(rb'\s*\[\s*\[\s*\{\s*"')
_DTYPES = {
    "fp64": "float64",
    "fp32": "float32",
    "tf32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp8": "float8_e4m3fn",
    "int8": "int8",
}
_UNARY = ("relu", "tanh", "sigmoid", "silu", "exp", "sqrt", "rsqrt", "neg", "hardswish")
_BINARY = ("add", "sub", "mul", "div")
_ELEMENTWISE = re.compile("|".join([*_UNARY, r"gelu|typecast_to_\w+|(pointwise|scalar|unspecified)_\w+"]))


def recognises(file: InputFile) -> bool:
    return _START.match(file.text_head) is not None


def read(file: InputFile) -> Twin:
    name, text = str(file), b"".join(as_utf8([file.whole(MAX_OP_LIST_BYTES)]))
    try:
        entries = msgspec.json.decode(text, type=list[msgspec.Raw])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{name} is not a whole op list: {error}. Export it again.") from error
    if not entries:
        raise InputError(f"{name} is an op list with no operator in it. Export it again.")
    reader = _Reader()
    for position, entry in enumerate(entries, 1):
        try:
            reader.add(bytes(entry))
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise InputError(
                f"{name}, operator {position}: {error}. Each entry is [query, kind], such as "
                '[{"batch": 1, "dimM": 64, "dimN": 64, "dimK": 64, "precM": "bf16"}, ["gemm"]].'
            ) from error
    notes = [
        Notice("unknown-operators", f"{name} has operators of the unknown kind {kind}.")
        for kind in sorted(reader.unknown_kinds)[:10]
    ]
    precision = "high" if reader.tf32 else "highest"
    environment = Environment(switches={"matmul_precision": precision, "cudnn_tf32": reader.tf32})
    rank = Rank(0, (Step(reader.program()),))
    return Twin((rank,), "op_list", environment=environment, dataflow_inferred=True, notes=tuple(notes))


class _Reader:
    """Turns entries into calls, and guesses the data flow: an op reads the latest result of its size."""

    def __init__(self) -> None:
        self.tf32 = False
        self.unknown_kinds: set[str] = set()
        self._calls = Interned[Call]()
        self._contents = Interned[Content]()
        self._operand = cache(self._new_operand)
        self._parsed: dict[tuple[bytes, tuple[int, ...]], _Parsed] = {}
        self._scores: tuple[int, ...] = ()
        self._latest: dict[int, int] = {}
        self._ops: list[int] = []
        self._operands: list[int] = []
        self._storages = 0

    def add(self, entry: bytes) -> None:
        key = (entry, self._scores)
        if key not in self._parsed:
            self._parsed[key] = self._parse(entry)
        number, inputs, outputs, self._scores = self._parsed[key]
        self._ops.append(number)
        for nbytes, content, is_weight in inputs:
            storage = None if is_weight else self._latest.get(nbytes)
            self._operands += (self._fresh() if storage is None else storage, content)
        for nbytes, content, _ in outputs:
            self._latest[nbytes] = self._fresh()
            self._operands += (self._storages, content)

    def program(self) -> Program:
        ops = np.zeros((len(self._ops), len(OP_COLUMNS)), np.int64)
        ops[:] = (0, NONE, NONE, 0, 0, Phase.FORWARD)
        ops[:, 0] = self._ops
        storage, content = np.array(self._operands, np.int64).reshape(-1, 2).T
        operands = np.zeros((len(storage), len(OPERAND_COLUMNS)), np.int64)
        widths = np.zeros(len(self._calls.values), np.int64)
        for number, inputs, outputs, _ in self._parsed.values():
            widths[number] = len(inputs) + len(outputs)
        table = OpTable(ops, operands, bounds_of(widths[ops[:, 0]]))
        table.column("storage")[:], table.column("content")[:] = storage, content
        # Each operand is a view of its own, because one result is read in several shapes.
        table.column("tensor")[:] = np.arange(len(storage))
        return Program(tuple(self._calls.values), (), (), tuple(self._contents.values), table)

    def _fresh(self) -> int:
        self._storages += 1
        return self._storages

    def _parse(self, entry: bytes) -> "_Parsed":
        spelled, kinds = _decode_entry(entry)
        query = {_key(key): value for key, value in spelled.items()}
        kind = (kinds if isinstance(kinds, str) else kinds[0] if kinds else "").strip().lower()
        dtype = _dtype(str(query.get("precm", query.get("prec", ""))))
        if kind in ("gemm", "conv2d") and dtype == "float32":
            self.tf32 |= (
                _key(str(query.get("usetensorcore"))) in ("true", "1")
                or _key(str(query.get("precm"))) == "tf32"
            )
        if kind == "elementwise":
            op = str(query.get("op", "")).strip().lower()
            if not _ELEMENTWISE.fullmatch(op):
                self.unknown_kinds.add(f"{op[:60]!r}, which count as elementwise multiplications")
            call = _elementwise(op, _size(query, "dim"), dtype, self._scores)
        elif kind == "gemm" or (kind == "conv2d" and "hw" not in query):
            call = _gemm(query, dtype, lambda elements: elements * item_bytes(dtype) in self._latest)
        elif kind in _MAKERS:
            call = _MAKERS[kind](query, dtype)
        else:
            self.unknown_kinds.add(repr(kind[:60]))
            call = _unknown(query, dtype, kind)
        weighted = kind != "elementwise" and call.name != "aten::bmm"
        inputs = [self._operand(spec, weighted and at > 0) for at, spec in enumerate(call.input_tensors)]
        outputs = [self._operand(spec, False) for spec in call.output_tensors]
        scores = self._scores if kind == "elementwise" else ()
        if call.name == "aten::bmm":
            scores = call.output_tensors[0].shape
        return self._calls.number(call), inputs, outputs, scores

    def _new_operand(self, spec: TensorSpec, is_weight: bool) -> tuple[int, int, bool]:
        nbytes = spec.numel * item_bytes(spec.dtype)
        if nbytes > MAX_TENSOR_BYTES:
            raise ValueError(f"a tensor of {spec} is larger than the limit of {MAX_TENSOR_BYTES >> 40:,} TiB")
        return nbytes, self._contents.number(Content(nbytes, "parameter" if is_weight else None)), is_weight


_Parsed = tuple[int, list[tuple[int, int, bool]], list[tuple[int, int, bool]], tuple[int, ...]]
_decode_entry = msgspec.json.Decoder(tuple[Query, list[str] | str]).decode


@lru_cache(maxsize=256)
def _key(spelled: str) -> str:
    key = re.sub(r"[\s_-]", "", spelled.lower())
    return "batch" if key == "batchsize" else key


def _size(query: Query, key: str, default: int | None = None, least: int = 1) -> int:
    value = query.get(key.lower(), default)
    if type(value) is int and least <= value < 1 << 40:
        return value
    if value is None:
        raise ValueError(f"{key} is missing")
    try:
        return parse_count(value, least=least)
    except TorchtwinError:
        raise ValueError(f"{key} is {shown(value)}, not a whole number from {least} to 2^40") from None


def _dtype(precision: str) -> str:
    precision = precision.strip().lower().removeprefix("torch.")
    if precision not in _DTYPES and precision not in _DTYPES.values():
        named = shown(precision) if precision else "missing"
        raise ValueError(f"its precision is {named}, not one of {', '.join(_DTYPES)}")
    return _DTYPES.get(precision, precision)


def _tensor(dtype: str, *shape: int) -> TensorSpec:
    return TensorSpec(dtype, shape, None, "cuda")


def _gemm(query: Query, dtype: str, was_computed: Callable[[int], bool]) -> Call:
    batch, m, n, k = (
        _size(query, "batch", 1),
        _size(query, "dimM"),
        _size(query, "dimN"),
        _size(query, "dimK"),
    )
    if batch > 1:
        operands = (_tensor(dtype, batch, m, k), _tensor(dtype, batch, k, n))
        return Call("aten::bmm", "", operands, (_tensor(dtype, batch, m, n),))
    # Lists give a layer's tokens as dimM or as dimN. The weight is the side that no earlier op computed.
    if was_computed(n * k) > was_computed(m * k) or (n % 8 and not m % 8):
        m, n = n, m
    return Call("aten::mm", "", (_tensor(dtype, m, k), _tensor(dtype, k, n)), (_tensor(dtype, m, n),))


def _convolution(query: Query, dtype: str) -> Call:
    batch, filters, channels, size, width = (_size(query, key) for key in ("b", "m", "c", "hw", "rs"))
    stride, padding = _size(query, "stride", 1), _size(query, "padding", 0, least=0)
    out = (size + 2 * padding - width) // stride + 1
    if out < 1:
        raise ValueError(f"a filter of {width} does not fit an image of {size}")
    # Only the length of the reduction shows that a convolution has groups.
    groups = max(channels * width**2 // _size(query, "dimK", channels * width**2), 1)
    if channels % groups or filters % groups:
        groups = 1
    source = _tensor(dtype, batch, channels, size, size)
    weight = _tensor(dtype, filters, channels // groups, width, width)
    args = (source, weight, None, (stride, stride), (padding, padding), (1, 1), False, (0, 0), groups)
    return Call("aten::convolution", "", args, (_tensor(dtype, batch, filters, out, out),))


def _softmax(query: Query, dtype: str) -> Call:
    rows = _tensor(dtype, _size(query, "batch"), _size(query, "dim"))
    return Call("aten::_softmax", "", (rows, -1, False), (rows,))


def _layer_norm(query: Query, dtype: str) -> Call:
    count, width = _size(query, "batch"), _size(query, "dim")
    rows, weight, statistic = (
        _tensor(dtype, count, width),
        _tensor(dtype, width),
        _tensor("float32", count, 1),
    )
    return Call(
        "aten::native_layer_norm", "", (rows, (width,), weight, weight, 1e-5), (rows, statistic, statistic)
    )


def _elementwise(op: str, size: int, dtype: str, scores: tuple[int, ...]) -> Call:
    """`scores` is the shape of the batched GEMM before it. What is added to that is a shared mask."""
    own = other = _tensor(dtype, size)
    if scores and scores[0] * scores[1] * scores[2] == size:
        own, other = _tensor(dtype, *scores), _tensor(dtype, scores[0], 1, scores[2])
    form, _, verb = op.partition("_")
    if op.startswith("typecast_to_"):
        result = _tensor(_dtype(op.removeprefix("typecast_to_")), *own.shape)
        args: tuple[Argument, ...] = (own, Symbol("dtype", result.dtype), None, None, None, False, None)
        return Call("aten::_to_copy", "", args, (result,))
    if op == "unspecified_tensor" and own is not other:  # A mask that is not added selects.
        return Call("aten::where", "self", (_tensor("bool", 1, *scores[1:]), own, _tensor(dtype, 1)), (own,))
    if op == "gelu":
        return Call("aten::gelu", "", (own, "none"), (own,))
    if op in _UNARY:
        return Call(f"aten::{op}", "", (own,), (own,))
    paired = form == "pointwise" or verb == "tensor"
    verb = verb if verb in _BINARY else "mul"
    args = (own, other if paired else 2.0, *((1,) if verb in ("add", "sub") else ()))
    return Call(f"aten::{verb}", "Tensor" if paired else "Scalar", args, (own,))


def _unknown(query: Query, dtype: str, kind: str) -> Call:
    call = Call(f"op_list::{re.sub(r'[^a-z0-9_]', '_', kind) or 'unnamed'}")
    if "dim" not in query:
        return msgspec.structs.replace(call, arguments_known=False)
    rows = _tensor(dtype, _size(query, "batch", 1), _size(query, "dim"))
    return msgspec.structs.replace(call, args=(rows,), outputs=(rows,))


_MAKERS = {"conv2d": _convolution, "softmax": _softmax, "layernorm": _layer_norm}
