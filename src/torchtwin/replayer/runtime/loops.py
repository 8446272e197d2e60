"""Running a kernel that `torch.compile` generated: its loops are written as tensor operators, and compiled again."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import groupby
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

Instruction = tuple[str, Sequence[int], Sequence[Any]]
Loop = tuple[int, Sequence[int], int, Sequence[Instruction]]

_SAME_NAME = """abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor ceil copysign cos cosh eq erf erfc erfinv exp exp2 expm1 floor fmod ge gt hypot
    isinf isnan le lgamma log log10 log1p log2 logical_and logical_not logical_or logical_xor lt maximum minimum mul
    ne neg nextafter pow reciprocal relu remainder round rsqrt sigmoid sign signbit sin sinh sqrt square sub tan tanh
    trunc"""
POINTWISE: dict[str, Callable[..., Tensor]] = {name: getattr(torch, name) for name in _SAME_NAME.split()} | {
    **dict.fromkeys(("truediv", "int_truediv", "div_rn"), torch.true_divide),
    "and_": torch.bitwise_and,
    "or_": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "lshift": torch.bitwise_left_shift,
    "rshift": torch.bitwise_right_shift,
    "mul_rn": torch.mul,
    "mod": torch.remainder,
    "floordiv": partial(torch.div, rounding_mode="floor"),
    "truncdiv": partial(torch.div, rounding_mode="trunc"),
    "floor_to_int": lambda value: value.floor().long(),
    "ceil_to_int": lambda value: value.ceil().long(),
    "round_to_int": lambda value: value.round().long(),
    "trunc_to_int": lambda value: value.long(),
    "fma": lambda left, right, addend: left * right + addend,
    "where": lambda condition, chosen, other: torch.where(condition.bool(), chosen, other),
    "identity": lambda value: value,
}
_STRUCTURAL = """index constant load store atomic_add to_dtype to_dtype_bitcast reduce item cumsum sort rand randn
    randint64"""
EXACT = frozenset({*POINTWISE, *_STRUCTURAL.split()})
"""Any other operation runs as a sum."""


class _View(NamedTuple):
    """Of a buffer, by its number."""

    buffer: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.as_strided(self.sizes, self.strides, tensor.storage_offset() + self.offset)


_Compiled = tuple[list[_View], Callable[..., Any]]
_COMPILED: dict[object, _Compiled] = {}
FAILURES: list[Exception] = []


def generated(loops: Sequence[Loop]) -> Callable[[list[Tensor], list[Tensor]], None]:
    kernels = [Kernel(list(fused)) for _, fused in groupby(loops, lambda loop: loop[0])]

    def run(inputs: list[Tensor], outputs: list[Tensor]) -> None:
        for kernel in kernels:
            kernel.run_compiled(inputs + outputs)

    return run


class Kernel:
    def __init__(self, loops: Sequence[Loop]) -> None:
        self._loops = loops
        self._compiled: _Compiled | None = None

    def run(self, operands: list[Tensor]) -> None:
        """One operator at a time, with all its intermediates stored."""
        _Interpreter(operands, lambda view: view.of(operands[view.buffer])).run(self._loops)

    def run_compiled(self, operands: list[Tensor]) -> None:
        if self._compiled is None:
            key = (*self._loops, *((each.dtype, each.device, _span(each)) for each in operands))
            self._compiled = _COMPILED[key] = _COMPILED.get(key) or self._compile(operands)
        views, function = self._compiled
        function(*[view.of(operands[view.buffer]) for view in views])

    def _compile(self, operands: list[Tensor]) -> _Compiled:
        """The graph takes views that are made outside it, so that it has only arithmetic to compile."""
        from torch._inductor import compile as compile_graph
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch.fx.experimental.proxy_tensor import make_fx
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        examples: dict[_View, Tensor] = {}

        def example(view: _View) -> Tensor:
            like = operands[view.buffer]
            made = torch.empty_strided(view.sizes, view.strides, dtype=like.dtype, device=like.device)
            return examples.setdefault(view, made)

        with FakeTensorMode(shape_env=ShapeEnv()):
            _Interpreter(operands, example).run(self._loops)
        views = list(examples)

        def work(*tensors: Tensor) -> tuple[()]:
            _Interpreter(operands, dict(zip(views, tensors, strict=True)).__getitem__).run(self._loops)
            return ()

        graph = make_fx(work, tracing_mode="fake")(*examples.values())
        try:
            return views, cast(Any, compile_graph(graph, list(examples.values())))
        except Exception as error:  # There may be no C++ compiler, or no Triton.
            FAILURES.append(error)
            warnings.warn(f"A generated kernel would not compile, and runs unfused: {error}", stacklevel=1)
            return views, graph


class _Interpreter:
    """A value has the loop's dimensions, with size 1 along those that it does not depend on."""

    def __init__(self, operands: list[Tensor], tensor_for: Callable[[_View], Tensor]) -> None:
        self._spans, self._device = list(map(_span, operands)), operands[-1].device
        self._tensor_for = tensor_for
        self._stored: dict[int, Tensor] = {}
        """The buffers that this kernel has filled, flat."""

    def run(self, loops: Sequence[Loop]) -> None:
        for _, sizes, reduced, body in loops:
            self._sizes, self._reduced, self._body = tuple(sizes), reduced, body
            self._values: dict[int, Any] = {}
            for at, (operation, operands, constants) in enumerate(body):
                if operation in ("store", "atomic_add"):
                    self._store(
                        constants[0], operands[0], self._value(operands[1]), adds=operation != "store"
                    )
                elif operation == "load":
                    self._values[at] = _widened(self._load(constants[0], operands[0]))
                elif operation != "index":
                    self._values[at] = self._compute(operation, list(map(self._value, operands)), constants)

    def _value(self, at: int) -> Any:
        if at not in self._values:  # Most indices only ever become views.
            offset, *strides = self._body[at][2]
            index = torch.full([1] * len(self._sizes), offset, device=self._device)
            for axis, (size, stride) in enumerate(zip(self._sizes, strides, strict=True)):
                if stride:
                    steps = torch.arange(size, device=self._device) * stride
                    index = index + steps.view(size, *[1] * (len(strides) - axis - 1))
            self._values[at] = index
        return self._values[at]

    def _view(self, buffer: int, index: int, span: float) -> _View | None:
        """If the index walks evenly, and stays inside. Under a mask it need not."""
        operation, _, constants = self._body[index]
        if operation != "index" or min(constants) < 0:
            return None
        offset, *strides = constants
        sizes = tuple(size if stride else 1 for size, stride in zip(self._sizes, strides, strict=True))
        last = offset + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        return _View(buffer, sizes, tuple(stride or 1 for stride in strides), offset) if last < span else None

    def _flat(self, buffer: int) -> Tensor:
        return self._tensor_for(_View(buffer, (self._spans[buffer],), (1,), 0))

    def _load(self, buffer: int, index: int) -> Tensor:
        stored = self._stored.get(buffer)
        span = self._spans[buffer] if stored is None else len(stored)
        if view := self._view(buffer, index, span):
            return self._tensor_for(view) if stored is None else view.of(stored)
        flat = self._flat(buffer) if stored is None else stored
        return _gather(flat, self._value(index).long().clamp(0, span - 1))

    def _store(self, buffer: int, index: int, value: Tensor, *, adds: bool) -> None:
        is_operand = buffer < len(self._spans)
        view = None if adds else self._view(buffer, index, self._spans[buffer] if is_operand else math.inf)
        if view is None:
            flat, positions = self._flat(buffer), self._value(index).long().clamp(0, self._spans[buffer] - 1)
            shape = torch.broadcast_shapes(positions.shape, value.shape, self._sizes if adds else ())
            self._stored.pop(buffer, None)
            flat.index_put_((positions.expand(shape),), value.to(flat.dtype).expand(shape), adds)
            return
        value = value.expand(torch.broadcast_shapes(view.sizes, value.shape))
        value = value[tuple(slice(size) for size in view.sizes)]
        order = sorted(range(len(view.sizes)), key=view.strides.__getitem__, reverse=True)
        if is_operand:
            self._tensor_for(view).copy_(value)
        if not view.offset and _span_of(view.sizes, view.strides) == math.prod(view.sizes):
            self._stored[buffer] = value.permute(order).contiguous().view(-1)
        elif not is_operand:
            self._stored[buffer] = flat = value.new_zeros(view.offset + _span_of(view.sizes, view.strides))
            view.of(flat).copy_(value)

    def _compute(self, operation: str, operands: list[Any], constants: Sequence[Any]) -> Any:
        device = self._device
        if operation in POINTWISE:
            return POINTWISE[operation](*operands)
        if operation == "constant":
            dtype = _computed_in(constants[1]) if constants[1:] else None
            return torch.full([1] * len(self._sizes), constants[0], dtype=dtype, device=device)
        if operation == "to_dtype":
            return operands[0].to(_computed_in(constants[0]))
        if operation == "to_dtype_bitcast":
            source, target = map(_dtype, constants[::-1])
            return _widened(operands[0].to(source).view(target))
        if operation == "item":
            return operands[0][constants[0]] if isinstance(operands[0], tuple) else operands[0]
        if operation in ("rand", "randn"):
            return getattr(torch, operation)(operands[1].shape, device=device)
        if operation == "randint64":
            return operands[2] + torch.randint(2**62, operands[1].shape, device=device) % (
                operands[3] - operands[2]
            )
        if operation not in ("reduce", "cumsum", "scan", "sort"):
            return reduce(torch.add, operands)
        kept = self._sizes[: len(self._sizes) - self._reduced]
        rows = [each.expand(self._sizes).reshape(*kept, -1) for each in operands]
        if operation == "reduce":
            found = tuple(each.reshape(kept + (1,) * self._reduced) for each in _reduce(constants[0], *rows))
            return found if len(found) > 1 else found[0]
        if operation != "sort":
            return tuple(each.cumsum(-1).reshape(self._sizes) for each in rows)
        order = rows[0].argsort(dim=-1, descending=bool(constants[0]), stable=True)
        return tuple(each.gather(-1, order).reshape(self._sizes) for each in rows)


def _reduce(kind: str, rows: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
    """Along the last dimension."""
    if kind == "welford_reduce":
        variance, mean = torch.var_mean(rows, -1, correction=0)
        return mean, variance * rows.shape[-1], torch.full_like(mean, rows.shape[-1])
    if kind == "welford_combine":
        squares, weights = others
        mean = (rows * weights).sum(-1, True) / weights.sum(-1, True)
        return mean, (squares + weights * (rows - mean) ** 2).sum(-1), weights.sum(-1)
    if kind == "online_softmax_reduce":
        return rows.amax(-1), (rows - rows.amax(-1, True)).exp().sum(-1)
    if kind.endswith("_with_value"):
        return tuple(rows.max(-1) if "max" in kind else rows.min(-1))
    plain = {
        "max": "amax",
        "min": "amin",
        "prod": "prod",
        "any": "any",
        "argmax": "argmax",
        "argmin": "argmin",
    }
    return (getattr(torch, plain.get(kind, "sum"))(rows, -1),)


def _gather(flat: Tensor, positions: Tensor) -> Tensor:
    gathered: Tensor = torch.ops.aten._unsafe_index(flat, [positions])  # They are clamped already.
    return gathered


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"this PyTorch has no dtype {name}")
    return dtype


def _computed_in(name: str) -> torch.dtype:
    dtype = _dtype(name)
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def _widened(value: Tensor) -> Tensor:
    return value.float() if value.is_floating_point() and value.itemsize < 4 else value


def _span(tensor: Tensor) -> int:
    return _span_of(tensor.shape, tensor.stride()) if tensor.numel() else 0


def _span_of(sizes: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
