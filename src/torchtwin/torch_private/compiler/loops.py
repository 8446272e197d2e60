"""Inductor's loop bodies in the twin's terms."""

from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any

import torch

from torchtwin.ops import Instruction, Loop

_IGNORED = ("check_bounds", "device_assert_async")
_SYMBOLIC = {
    "Add": "add",
    "Mul": "mul",
    "FloorDiv": "floordiv",
    "CleanDiv": "floordiv",
    "Mod": "mod",
    "PythonMod": "mod",
    "Max": "maximum",
    "Min": "minimum",
    "Pow": "pow",
    "IntTrueDiv": "truediv",
    "FloatTrueDiv": "truediv",
    "StrictLessThan": "lt",
    "LessThan": "le",
    "StrictGreaterThan": "gt",
    "GreaterThan": "ge",
    "Equality": "eq",
}
_UNARY = {"FloorToInt": "floor", "floor": "floor", "CeilToInt": "ceil", "ceiling": "ceil", "Abs": "abs"}
_RENAMED = {"store_reduction": "store", "index_expr": "to_dtype", "value_expr": "to_dtype"}


def sizes_in(body: Any) -> set[Any]:
    """The symbols of dynamic shapes that it needs."""
    sizes = (*body.indexing_exprs.values(), *body.var_ranges.values(), *body.indirect_var_ranges.values())
    found = {symbol for size in sizes for symbol in getattr(size, "free_symbols", ())}
    return found - {*body.var_ranges, *body.indirect_var_ranges}


def buffers_in(body: Any) -> Iterator[tuple[str, bool]]:
    """The name of each that it touches, and whether it writes there."""
    for kind, entries in body.memory_usage.items():
        yield from ((each.buffer_name, "STORE" in kind.name) for each in entries if each.buffer_name)


def loop_of(body: Any, kernel: int, buffer: Callable[[str], int], sizes: Mapping[Any, int]) -> Loop:
    writer = _Writer(body, buffer, sizes)
    writer.block(body.root_block)
    ranges = tuple(int(writer.fixed(body.var_ranges[variable])) for variable in writer.variables)
    return Loop(kernel, ranges, len(body.reduce_vars), tuple(writer.body))


class _Value(int):
    """The number of an instruction."""


class _Writer:
    def __init__(self, body: Any, buffer: Callable[[str], int], sizes: Mapping[Any, int]) -> None:
        self._body, self._buffer, self._sizes = body, buffer, sizes
        self.variables = [*body.iter_vars, *body.reduce_vars]
        self.body: list[Instruction] = []
        self._indirect: dict[str, _Value] = {}

    def fixed(self, size: Any) -> Any:
        return size.xreplace(self._sizes) if self._sizes and hasattr(size, "xreplace") else size

    def block(self, block: Any) -> Any:
        values: dict[Any, Any] = {}
        for node in block.graph.nodes:
            args = torch.fx.node.map_arg((*node.args, *node.kwargs.values()), values.get)
            if node.op == "output":
                return args[0]
            if node.op == "call_module":
                values[node] = self._shim(node.target, *args)
            elif node.op == "call_method":
                values[node] = self._operation(node.target, *args[1:])
            elif node.op == "call_function":
                values[node] = self._add("item", *args)
        return None

    def _shim(self, name: str, *args: Any) -> Any:
        if name == "get_index":
            return self._index(self.fixed(self._body.indexing_exprs[args[0]]))
        if name.startswith("set_"):
            return self._indirect.setdefault(name.removeprefix("set_"), args[0])
        if name.startswith("scan"):
            return self._add(
                "cumsum" if _is_sum(self._body.submodules[name], len(args[1])) else "scan", *args[1]
            )
        mask, other = args
        inside = self.block(self._body.subblocks[name])
        return inside if inside is None else self._add("where", mask, inside, self._add("constant", other))

    def _operation(self, name: str, *args: Any) -> Any:
        name = _RENAMED.get(name, name)
        if name in ("load", "store"):
            is_atomic = args[3:] == ("atomic_add",)
            return self._add("atomic_add" if is_atomic else name, self._buffer(args[0]), *args[1:3])
        if name == "load_seed":
            index = self._add("index", args[1], *[0] * len(self.variables))
            return self._add("load", self._buffer(args[0]), index)
        if name == "reduction":
            return self._add("reduce", args[2], *(args[3] if isinstance(args[3], tuple | list) else args[3:]))
        if name == "sort":
            return self._add(name, *args[1], args[3])
        if name in ("to_dtype", "constant", "to_dtype_bitcast"):
            return self._add(name, *args[: 3 if name == "to_dtype_bitcast" else 2])
        return None if name in _IGNORED else self._add(name, *(each for each in args if type(each) is _Value))

    def _index(self, expression: Any) -> _Value:
        if isinstance(expression, int):
            return self._add("index", expression, *[0] * len(self.variables))
        if expression.is_number and not expression.is_integer:
            return self._add("constant", float(expression))
        if expression.is_Symbol and expression.name in self._indirect:
            return self._indirect[expression.name]
        if not expression.is_Add and not expression.is_Mul and not expression.is_Atom:
            return self._function(expression)
        strides, others = dict.fromkeys([1, *self.variables], 0), []
        for term, factor in expression.as_coefficients_dict().items():
            if term in strides and factor.is_integer:
                strides[term] += int(factor)
            elif factor == 1:
                others.append(self._function(term))
            else:
                others.append(self._add("mul", self._index(factor), self._index(term)))
        affine = [self._add("index", *strides.values())] if any(strides.values()) or not others else []
        return reduce(lambda left, right: self._add("add", left, right), affine + others)

    def _function(self, term: Any) -> _Value:
        if term.is_Symbol:
            return self._indirect[term.name]
        kind, operands = type(term).__name__, list(map(self._index, term.args))
        if kind == "ModularIndexing":
            return self._add("mod", self._add("floordiv", *operands[:2]), operands[2])
        if kind == "Where":
            return self._add("where", *operands)
        if kind in _UNARY:
            return self._add(_UNARY[kind], *operands)
        # What is left only changes the type, or keeps SymPy from simplifying.
        return reduce(lambda left, right: self._add(_SYMBOLIC.get(kind, "add"), left, right), operands)

    def _add(self, operation: str, *args: Any) -> _Value:
        operands = tuple(int(each) for each in args if type(each) is _Value)
        constants = tuple(_constant(each) for each in args if type(each) is not _Value)
        self.body.append(Instruction(operation, operands, constants))
        return _Value(len(self.body) - 1)


def _is_sum(scan: Any, width: int) -> bool:
    from torch._inductor.virtualized import V

    class Names:
        def __getattr__(self, operation: str) -> Any:
            return lambda *_, **__: operation

    with V.set_ops_handler(Names()):  # type: ignore[arg-type]
        combined = scan.clone.keywords["combine_fn"](("left",) * width, ("right",) * width)
    return [str(each) for each in combined] == ["add"]


def _constant(value: Any) -> bool | int | float | str:
    if isinstance(value, bool | int | float | str):
        return value
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else float(value)
