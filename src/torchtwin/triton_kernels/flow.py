"""What a kernel's IR says before any program is run: where its pointers lead, and which values can be known."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cache

from torchtwin.triton_kernels.arithmetic import COMPUTED, KEEP_FIRST_ELEMENT, kind
from torchtwin.triton_kernels.ir import ACCESSES, DOTS, Block, Op, Value, parse, walk, yielded


class Runs(IntEnum):
    """What is known of how often a block runs."""

    EXACTLY = 0
    AT_MOST = 1
    """It is behind a condition that is not known."""
    UNKNOWN = 2
    """It is in a loop whose bounds are not known."""


class Kernel:
    def __init__(self, text: str) -> None:
        self.body = parse(text)
        self.parameters = self.body[0].arguments
        self.ops = list(walk(self.body))
        self.accesses = [op for op in self.ops if op.name in ACCESSES]
        self.dots = [op for op in self.ops if op.name in DOTS]
        blocks = [*self.body, *(block for op in self.ops for region in op.regions for block in region)]
        self.users: dict[Value, list[Value]] = defaultdict(list)
        for value in [v for op in self.ops for v in op.results] + [v for b in blocks for v in b.arguments]:
            for source in value.sources + value.conditions:
                self.users[source].append(value)
        self.bases = {op: self._bases(op.operands[0]) for op in self.accesses}
        """For each access, the positions of the parameters that it may point into."""
        self.written = frozenset(at for op in self.accesses if op.name != "tt.load" for at in self.bases[op])
        others = {at for op in self.accesses if not _counts(op) for at in self.bases[op]}
        self.counters = self.written - others
        self.knowing = cache(self._knowing)

    def _bases(self, pointer: Value) -> list[int]:
        def sources(value: Value) -> list[Value]:
            is_cast = value.op is not None and kind(value.op) != "load" and not value.is_pointer
            pointers = [each for each in value.sources if each.is_pointer]
            if value.op is not None and kind(value.op) == "load":
                return []  # an address from a table
            return value.sources if is_cast or not pointers else pointers

        found = reach([pointer], sources)
        return [at for at, each in enumerate(self.parameters) if each.is_pointer and each in found]

    def _knowing(self, tensors: frozenset[int]) -> "Knowledge":
        """If the values of these parameters' tensors are known."""

        def is_computed(op: Op) -> bool:
            if op.name == "tt.load" or is_sum(op):
                return len(self.bases[op]) == 1 and self.bases[op][0] in tensors
            return kind(op) in COMPUTED and all(
                kind(inner) in COMPUTED for region in op.regions for inner in list(walk(region))[:-1]
            )

        lost = [value for op in self.ops for value in op.results if value.op and not is_computed(op)]
        knowledge = Knowledge(reach(lost, self.users.__getitem__), {}, [])
        knowledge.follow(self.body, Runs.EXACTLY)
        return knowledge


@dataclass(eq=False)
class Knowledge:
    unknown: set[Value]
    runs: dict[Block, Runs]
    conditions: list[Value]
    """Those that steer programs, and are known."""

    def follow(self, region: list[Block], runs: Runs) -> None:
        for block in region:
            self.runs[block] = runs
            for op in block.ops:
                conditions = conditions_of(op)
                is_known = self.unknown.isdisjoint(conditions)
                self.conditions += conditions if is_known else []
                doubt = Runs.UNKNOWN if op.name in ("scf.for", "scf.while") else Runs.AT_MOST
                inner = runs if is_known or _only_waits(op) else max(runs, doubt)
                for each in op.regions if op.name.startswith(("scf.", "tt.call")) else ():
                    self.follow(each, inner)
                runs = inner if op.jumps else runs

    def factors(self, mask: Value | None) -> list[Value]:
        """The known conditions that a mask joins. The others are taken to be true."""
        if mask is not None and mask.op is not None and kind(mask.op) in ("andi", "broadcast", "splat"):
            return [factor for source in mask.sources for factor in self.factors(source)]
        return [] if mask is None or mask in self.unknown else [mask]


def _only_waits(loop: Op) -> bool:
    """As for a lock or a flag."""
    inside = [op for region in loop.regions for op in walk(region)]
    is_scalar = not any(value.shape for op in inside for value in op.operands)
    return loop.name == "scf.while" and is_scalar and all(op.name != "tt.store" for op in inside)


def _counts(op: Op) -> bool:
    is_fixed = all(each.op and kind(each.op) == "constant" for each in op.operands[1:])
    return is_sum(op) and is_fixed and not op.operands[0].shape and op.operands[0].op is None


def is_sum(op: Op) -> bool:
    return op.name == "tt.atomic_rmw" and op.text.startswith(" add,")


def conditions_of(op: Op) -> list[Value]:
    if op.name == "scf.while":
        return yielded(op.regions[0][0])[:1]
    return op.operands[: {"scf.for": 3, "scf.if": 1, "cf.cond_br": 1}.get(op.name, 0)]


def reach(values: Iterable[Value], neighbours: Callable[[Value], Iterable[Value]]) -> set[Value]:
    found = set(pending := list(values))
    while pending:
        new = set(neighbours(pending.pop())) - found
        found |= new
        pending += new
    return found


def behind(values: Iterable[Value]) -> set[Value]:
    """All that these are computed from, and themselves."""

    def sources(value: Value) -> list[Value]:
        regions = value.op.regions if value.op else ()
        return value.sources + [each for region in regions for each in yielded(region[0])]

    return reach(values, sources)


def needed_whole(firsts: set[Value]) -> set[Value]:
    """What must be computed in every element, so that the first elements of these can be."""
    return behind(each for each in firsts if each.op and kind(each.op) not in KEEP_FIRST_ELEMENT)


def origins(value: Value, axis: int) -> Iterator[tuple[Op, int]]:
    """The loads and dots whose data lies along an axis of a value, each with its own axis."""
    pending, seen = [(value, axis % len(value.shape))], set()
    while pending:
        if (item := pending.pop()) in seen:
            continue
        seen.add(item)
        (value, axis), op = item, item[0].op
        if op is not None and op.name in ("tt.load", *DOTS):
            yield op, axis
            pending += [(op.operands[-1], axis)] if op.name in DOTS else []
        elif op is not None and op.name == "tt.trans":
            pending.append((op.operands[0], op.order[axis]))
        elif value.shape[axis] > 1:
            pending += [(each, at) for each in value.sources for at in _same_axis(value, axis, each)]


def _same_axis(value: Value, axis: int, source: Value) -> list[int]:
    if len(source.shape) == len(value.shape):
        return [axis] if source.shape[axis] == value.shape[axis] else []
    own, theirs = ([at for at, size in enumerate(each.shape) if size > 1] for each in (value, source))
    return [theirs[own.index(axis)]] if len(own) == len(theirs) and source.numel == value.numel else []
