"""A kernel's matrix products, as the GEMMs or the attention that would do the same work."""

import math
import re
from collections import defaultdict
from typing import NamedTuple

from torchtwin.ops.triton import PRECISIONS
from torchtwin.triton_kernels.arithmetic import kind
from torchtwin.triton_kernels.flow import Kernel, origins, reach
from torchtwin.triton_kernels.ir import DOTS, Block, Op, Value, yielded
from torchtwin.triton_kernels.traffic import Traffic

_PRECISIONS = {"f16": "float16", "bf16": "bfloat16", "f64": "float64", "i8": "int8", "f32": "float32"}
_SCALED = {"e2m1": "float4", "e4m3": "float8", "e5m2": "float8", "bf16": "bfloat16", "fp16": "float16"}


class Dot(NamedTuple):
    """One `tl.dot` over the whole launch. Its sides leave out the padding that masks show."""

    op: Op
    precision: str
    flops: float
    m: float
    n: float
    results: float
    """The elements of its results, once they have been accumulated."""
    left_reuse: float
    right_reuse: float


def dots_of(kernel: Kernel, executions: dict[Block, float], traffic: Traffic) -> list[Dot]:
    stored: dict[tuple[Op, int], list[tuple[Op, int]]] = defaultdict(list)
    for store in kernel.accesses if kernel.dots else ():
        for axis in range(len(store.operands[0].shape) if store.name != "tt.load" else 0):
            for origin in origins(store.operands[1], axis) if executions[store.block] else ():
                stored[origin].append((store, axis))
    entered = _loops_entered(kernel, executions)

    def live(*sides: list[tuple[Op, int]]) -> float:
        return min(max((traffic.live_share(*each) for each in side), default=1) for side in sides)

    def reuse(operand: Value, count: float) -> float:
        loads = [each.op for each in _data_behind(operand) if each.op and each.op.name == "tt.load"]
        load = max(loads, key=lambda each: (each.results[0].numel, traffic.requested(each)), default=None)
        return max(traffic.reuse(load) * count / (executions[load.block] or count), 1) if load else 1

    found = []
    for op in kernel.dots:
        if not (count := executions[op.block]):
            continue
        (left, right), (*batch, m, n) = _operands(op), op.results[0].shape
        rows, columns = stored[op, len(batch)], stored[op, len(batch) + 1]
        height, width = m * live(_loaded(left, -2), rows), n * live(_loaded(right, -1), columns)
        depth = left.shape[-1] * live(_loaded(left, -1), _loaded(right, -2)) * (1 + ("lhs = e2m1" in op.text))
        tiles = count
        if stores := rows + columns:
            tiles = (
                max(executions[each.block] * each.operands[0].numel for each, _ in stores)
                / op.results[0].numel
            )
        elif op.results[0] in reach(yielded(op.block), lambda each: _alike(each, each.sources)):
            tiles = entered.get(op.block, count)
        area = math.prod(batch) * height * width
        sizes = (2 * count * area * depth, height, width, min(tiles, count) * area)
        found.append(Dot(op, _precision(op), *sizes, reuse(left, count), reuse(right, count)))
    return found


def as_gemms(dots: list[Dot]) -> list[int]:
    """One for each precision: its number, then batch, m, n and k.

    A tile's left operand is loaded once for each tile beside it, and its right one for each above it. That gives
    the sides of the whole result.
    """
    numbers = []
    for precision in dict.fromkeys(each.precision for each in dots):
        alike = [each for each in dots if each.precision == precision]
        main, flops = max(alike, key=lambda each: each.flops), sum(each.flops for each in alike)
        n = _count(min(main.n * round(main.left_reuse), main.results / main.m))
        batch = _count(main.results / n / (main.m * main.right_reuse))
        m = _count(main.results / n / batch)
        numbers += [PRECISIONS.index(precision), batch, m, n, _count(flops / (2 * batch * m * n))]
    return numbers


def as_attention(kernel: Kernel, dots: list[Dot], executions: dict[Block, float]) -> list[int]:
    """If the exponentials of one product go into another: the precision's number, tiles, queries, keys, width."""
    fed = {value for each in dots for operand in _operands(each.op) for value in _data_behind(operand)}
    exponents = [each for each in fed if each.op and _is_exponential(each.op)]
    before = {value.op for each in exponents for value in _data_behind(each)}
    if not (scoring := [each for each in dots if each.op in before]):
        return []
    entered = _loops_entered(kernel, executions)
    main = max(scoring, key=lambda each: each.flops)
    # Several products may be summed into one score.
    scores = sum({each.op.block: each.results for each in scoring}.values())
    tiles = _count(min(entered.get(main.op.block, math.inf), main.results / main.m / main.n))
    queries = _count(main.m)
    keys = _count(scores / tiles / queries)
    width = _count(sum(each.flops for each in dots) / (2 * tiles * queries * keys))
    return [PRECISIONS.index(main.precision), tiles, queries, keys, width]


def summed_products(kernel: Kernel) -> list[Op]:
    """Multiplications that are a matrix product by hand: a tile times a broadcast one, only ever summed."""

    def is_summed(value: Value, spread: list[Value]) -> bool:
        if len(users := kernel.users[value]) != 1 or (user := users[0].op) is None:
            return False
        if kind(user) == "extf":
            return is_summed(users[0], spread)
        if user.name == "tt.reduce":
            is_sum = kind(user.regions[0][0].ops[0]) == "addf"
            return is_sum and all(each.shape[user.attribute("axis")] > 1 for each in spread)
        if kind(user) != "addf" or users[0] not in yielded(user.block):
            return False
        # A loop accumulates outer products, or terms that are summed after it.
        after = [each for each in kernel.users[users[0]] if each not in user.block.arguments]
        return len(spread) == 2 or any(is_summed(each, spread) for each in after)

    def is_loaded(value: Value) -> bool:
        return {each.op.name for each in _data_behind(value) if each.op} & {"tt.load", *DOTS} == {"tt.load"}

    found = []
    for op in (each for each in kernel.ops if kind(each) == "mulf"):
        spread = [each.sources[0] for each in op.operands if each.op and kind(each.op) == "broadcast"]
        if spread and is_summed(op.results[0], spread) and all(map(is_loaded, op.operands)):
            found.append(op)
    return found


def _loops_entered(kernel: Kernel, executions: dict[Block, float]) -> dict[Block, float]:
    """For each loop's body, how often the loop was begun."""
    return {op.regions[0][0]: executions[op.block] for op in kernel.ops if op.name == "scf.for"}


def _count(number: float) -> int:
    return max(round(number), 1)


def _is_exponential(op: Op) -> bool:
    return kind(op) in ("exp", "exp2") or (kind(op) == "elementwise_inline_asm" and "ex2" in op.text)


def _operands(dot: Op) -> tuple[Value, Value]:
    is_scaled = dot.name == "tt.dot_scaled" and " scale " in dot.text.partition(",")[0]
    return dot.operands[0], dot.operands[1 + is_scaled]


def _alike(value: Value, sources: list[Value]) -> list[Value]:
    sources = sources[-1:] if value.op and value.op.name in DOTS else sources
    return [each for each in sources if each.shape == value.shape]


def _data_behind(value: Value) -> set[Value]:
    """As far back as a load or a dot."""
    return reach([value], lambda each: () if each.op and each.op.name in ("tt.load", *DOTS) else each.sources)


def _loaded(operand: Value, axis: int) -> list[tuple[Op, int]]:
    """The loads of the operand itself, and not of its scales."""
    found = [(op, at) for op, at in origins(operand, axis) if op.name == "tt.load"]
    largest = max((op.results[0].numel for op, _ in found), default=0)
    return [(op, at) for op, at in found if op.results[0].numel == largest]


def _precision(dot: Op) -> str:
    if dot.name == "tt.dot_scaled":  # it runs in the wider of the two
        return min((_SCALED[each] for each in re.findall(r"hs = (\w+)", dot.text)), key=PRECISIONS.index)
    precision = _PRECISIONS.get(dot.operands[0].dtype, "float8")
    if precision == "float32" and (asked := re.search(r"inputPrecision = (tf32x3|tf32|bf16x)", dot.text)):
        return "tf32" if asked[1] != "tf32x3" else "tf32x3"
    return precision
