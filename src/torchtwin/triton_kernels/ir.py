"""Triton's IR, read from the text that its front end prints."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_NAME = re.compile(r"%[\w$.-]+(?:#\d+)?")
_DECLARED = re.compile(r"(%[\w$.-]+): ((?:tensor)?<[^%]*>|[^\s,)]+)")
_OP = re.compile(r'(?:(%[^=]*) = )?"?([\w.]+)"?(.*)')
_TYPE = re.compile(r"(?:tensor<((?:\d+x)+))?(!tt\.ptr<)?(\w+)")
_FUNCTION = re.compile(r'@("[^"]*"|[^\s(]+)')
_JUMP = re.compile(r"(\^\w+)(\([^)]*\))?")
_LIBDEVICE = re.compile(r'symbol = "__nv_(?:fast_)?(floor|ceil|sqrt|exp2?|log2?)f?"')
ACCESSES = ("tt.load", "tt.store", "tt.atomic_rmw", "tt.atomic_cas")
DOTS = ("tt.dot", "tt.dot_scaled")


@dataclass(eq=False, repr=False)
class Value:
    shape: tuple[int, ...] = ()
    dtype: str = ""
    """In MLIR's words, such as "bf16" or "i32". Of a pointer, what it points to."""
    is_pointer: bool = False
    op: "Op | None" = None
    """None for a parameter, and for a value that control flow hands over."""
    sources: list["Value"] = field(default_factory=list)
    """The operands of its op, or the values that may be handed over."""
    conditions: list["Value"] = field(default_factory=list)
    """What decides which is handed over."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def item_bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return max(int(bits[0]) // 8, 1) if bits else 8


@dataclass(eq=False, repr=False)
class Block:
    label: str
    arguments: list[Value]
    ops: list["Op"] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class Op:
    name: str
    text: str
    """All that follows its name."""
    operands: list[Value]
    block: Block
    results: list[Value] = field(default_factory=list)
    regions: list[list[Block]] = field(default_factory=list)
    """A call has the function's body, of which each call site has a copy."""
    jumps: list[tuple[str, list[Value]]] = field(default_factory=list)

    def attribute(self, name: str) -> int:
        found = re.search(rf"\b{name} = (-?\d+)", self.text)
        return int(found[1]) if found else 0

    @property
    def order(self) -> list[int]:
        """Of a transposition's axes."""
        return [int(axis) for axis in self.text.partition("array<i32:")[2].partition(">")[0].split(",")]

    @property
    def mask(self) -> Value | None:
        position = {"tt.load": 1, "tt.store": 2, "tt.atomic_rmw": 2}.get(self.name, len(self.operands))
        return self.operands[position] if position < len(self.operands) else None


def parse(text: str) -> list[Block]:
    """The body of the module's kernel. Its first block's arguments are the kernel's parameters."""
    functions: dict[str, list[str]] = {}
    lines: list[str] = []
    for line in map(str.strip, text.splitlines()):
        if line.startswith("tt.func"):
            name = "" if line.startswith("tt.func public") else _FUNCTION.findall(line)[0]
            lines = functions[name] = []
        lines.append(line)
    return _Parser(functions, "").body()


def walk(region: list[Block]) -> Iterator[Op]:
    for block in region:
        for op in block.ops:
            yield op
            for inner in op.regions:
                yield from walk(inner)


class _Parser:
    def __init__(self, functions: dict[str, list[str]], name: str) -> None:
        self._functions, self._lines = functions, iter(functions[name])
        self._values: dict[str, Value] = {}

    def body(self) -> list[Block]:
        return self._region(self._declared(next(self._lines)))[0]

    def _declared(self, line: str) -> list[Value]:
        return [self._define(name, _typed(kind)) for name, kind in _DECLARED.findall(line)]

    def _define(self, name: str, value: Value) -> Value:
        self._values[name] = value
        return value

    def _named(self, text: str) -> list[Value]:
        return [self._values[name] for name in _NAME.findall(text)]

    def _region(self, arguments: list[Value]) -> tuple[list[Block], str]:
        """Its blocks, and the line that closes it."""
        blocks = [Block("", arguments)]
        while not (line := next(self._lines)).startswith("}"):
            if line.startswith("^"):
                block = Block(_JUMP.findall(line)[0][0], self._declared(line))
                blocks = [*blocks, block] if blocks[0].ops else [block]
            else:
                blocks[-1].ops.append(self._op(line, blocks[-1]))
        labelled = {block.label: block for block in blocks}
        for block in blocks:
            for label, values in block.ops[-1].jumps if block.ops else ():
                _hand_over(values, labelled[label].arguments, _branch_conditions(blocks))
        return blocks, line

    def _op(self, line: str, block: Block) -> Op:
        names, name, text = _OP.findall(line)[0]
        if name == "tt.extern_elementwise" and (function := _LIBDEVICE.search(text)):
            name = f"math.{function[1]}"
        elif name == "ub.poison":  # any value will do
            name, text = "arith.constant", f" 0{text}"
        bound = re.findall(r"(%[\w$.-]+) = ", text) if name.startswith("scf.") else []
        op = Op(name, text, self._named(re.sub(r'%[\w$.-]+ = |"[^"]*"', "", text.partition("^")[0])), block)
        op.jumps = [(label, self._named(values)) for label, values in _JUMP.findall(text) if "cf." in name]
        # A loop's own arguments have the types of what they start from.
        arguments = [
            self._define(each, _like(first)) for each, first in zip(bound, _starts(op), strict=False)
        ]
        while line.endswith("{"):
            region, line = self._region(arguments)
            op.regions.append(region)
            arguments = []
        if name == "tt.call":
            op.regions = [_Parser(self._functions, _FUNCTION.findall(text)[0]).body()]
        labels = [
            f"{first}#{at}" if count else first
            for first, count in re.findall(r"(%[\w$.-]+)(?::(\d+))?", names)
            for at in range(int(count or 1))
        ]
        op.results = _connect(op) or _results(op, line, len(labels))
        for label, result in zip(labels, op.results, strict=True):
            self._define(label, result)
        return op


def _starts(op: Op) -> list[Value]:
    return [op.operands[0], *op.operands[3:]] if op.name == "scf.for" else op.operands


def _typed(text: str) -> Value:
    sizes, pointer, dtype = next(iter(_TYPE.findall(text)), ("", "", ""))
    return Value(tuple(map(int, sizes.split("x")[:-1])), dtype, bool(pointer))


def _like(value: Value) -> Value:
    return Value(value.shape, value.dtype, value.is_pointer)


def _results(op: Op, last_line: str, count: int) -> list[Value]:
    types = re.sub(r", #[^>]*", "", re.split(r" -> | to | : ", last_line)[-1]).strip("()").split(", ")
    results = [_typed(each) for each in (types if len(types) == count else types[-1:] * count)]
    for result in results:
        result.op, result.sources = op, op.operands
        if op.name == "tt.addptr":
            result.dtype, result.is_pointer = op.operands[0].dtype, True
        elif op.name == "tt.load":
            result.is_pointer = False
        elif op.name.startswith("arith.cmp") or op.text in (" true", " false"):
            result.dtype = "i1"
    return results


def _connect(op: Op) -> list[Value]:
    """Follow the values that control flow hands over. Returns the op's results, if it is of that kind."""
    if op.name not in ("scf.if", "scf.for", "scf.while", "tt.call"):
        return []
    first, conditions = op.regions[0][0], op.operands[:1]
    if op.name == "scf.if":
        given = [yielded(region[0]) for region in op.regions]
    elif op.name == "scf.for":
        conditions, given = op.operands[:3], [op.operands[3:], yielded(first)]
        _hand_over(_starts(op), first.arguments, conditions)
        _hand_over(given[1], first.arguments[1:], [])
    elif op.name == "scf.while":
        conditions, given, body = yielded(first)[:1], [yielded(first)[1:]], op.regions[1][0]
        _hand_over(op.operands, first.arguments, conditions)
        _hand_over(yielded(body), first.arguments, [])
        _hand_over(given[0], body.arguments, conditions)
    else:
        conditions = _branch_conditions(op.regions[0])
        given = [block.ops[-1].operands for block in op.regions[0] if block.ops[-1].name == "tt.return"]
        _hand_over(op.operands, first.arguments, [])
    results = [_like(value) for value in given[0]]
    for values in given:
        _hand_over(values, results, conditions)
    return results


def yielded(block: Block) -> list[Value]:
    """The printer leaves out a yield of nothing."""
    ends = block.ops and block.ops[-1].name.endswith(("yield", "condition", "return"))
    return block.ops[-1].operands if ends else []


def _branch_conditions(blocks: list[Block]) -> list[Value]:
    return [op.operands[0] for block in blocks for op in block.ops[-1:] if op.name == "cf.cond_br"]


def _hand_over(values: list[Value], takers: list[Value], conditions: list[Value]) -> None:
    for value, taker in zip(values, takers, strict=True):
        taker.sources.append(value)
        taker.conditions += conditions
