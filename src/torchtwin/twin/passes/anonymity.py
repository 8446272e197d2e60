"""Removing from a twin what names or describes its owner's model, code, data and machines.

Text survives only if a list here allows it. See docs/share.md for what remains.
"""

import math
import re
from dataclasses import replace as replace_fields
from functools import cache, partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from torchtwin.errors import Notice
from torchtwin.ops import (
    Argument,
    Atom,
    Call,
    Complex,
    Family,
    Instruction,
    TensorSpec,
    Unknown,
    family,
    map_atoms,
    operator_named,
)
from torchtwin.ops.entries import TABLE
from torchtwin.ops.triton import NAMESPACE, is_launch
from torchtwin.twin.builder import Interned
from torchtwin.twin.columns import OP_COLUMNS
from torchtwin.twin.model import Environment, FakeGpu, GpuAnswer, Group, Rank, Step, Twin
from torchtwin.twin.passes.rewriting import rewritten
from torchtwin.twin.passes.table_lookups import with_plain_lookups
from torchtwin.twin.program import NONE, Content, Program, Scope
from torchtwin.twin.summaries import FloatSummary, IntegerSummary
from torchtwin.twin.timings import KernelKind, Kernels

_NOTE = Notice(
    "anonymous",
    "The twin is anonymous: names are numbered, and scalar constants and value summaries are blurred.",
)

_PUBLIC = re.compile(r"(aten|c10d|cuda|prims|quantized|mkldnn|fbgemm|inductor|torchtwin)::\w+", re.ASCII)
_OPTIONS = (
    "none mean sum prod amax amin min max add multiply tanh floor trunc constant reflect replicate circular "
    "ortho forward backward reduced complete r L U fro nuc left right same valid linear lower higher nearest "
    "midpoint gels gelsy gelsd gelss gesvd gesvdj gesvda ij xy"
)
"""The strings that PyTorch's own operators take."""
_PUBLIC_WORDS = frozenset(_OPTIONS.split())
_PUBLIC_TYPES = re.compile(r"(Tensor|int|float|bool|list|Generator)(\[\])?")
_PUBLIC_BACKENDS = re.compile(r"((cpu:|cuda:|xpu:)?(nccl|gloo|mpi|ucc|xccl|fake),?)+")
_RANGES = ("arange", "range", "eye")
_SHAPED_BY_FLOATS = re.compile(r"aten::a?range|.*(upsample|dropout|bernoulli|attention)")
_TAKES_VALUES = (Family.ELEMENTWISE, Family.FILL)
_HAVE_A_VALUE = ("constant_pad_nd", "index_fill", "scatter")
"""Among sizes and axes."""
_FEW_ELEMENTS = 64
_ANY_FLOATS = FloatSummary(0.5, 0.125, non_negative=True, at_most_one=True)
_TINY = 2.0**-64


def anonymize(twin: Twin) -> Twin:
    names = _Names()
    program_of, group_of = cache(partial(_program, names)), cache(partial(_group, names))

    @cache
    def step_of(step: Step) -> Step:
        unseen = tuple(replace(work, name=names.operator(work.name)) for work in step.unseen)
        program, kernels = program_of(step.program), _kernels(names, step.kernels)
        return replace_fields(step, program=program, kernels=kernels, unseen=unseen, start_us=None)

    ranks = tuple(
        Rank(
            rank.rank,
            tuple(map(step_of, rank.steps)),
            tuple(map(group_of, rank.groups)),
            _kernels(names, rank.outside_kernels),
        )
        for rank in twin.ranks
    )
    return replace_fields(twin, ranks=ranks, environment=_environment(twin.environment), notes=(_NOTE,))


class _Names:
    """Equal names get equal numbers, so that the structure stays."""

    def __init__(self) -> None:
        self._numbers: dict[str, Interned[str]] = {}

    def of(self, kind: str, name: str) -> str:
        return f"{kind}{self._numbers.setdefault(kind, Interned()).number(name) + 1}"

    def operator(self, name: str) -> str:
        return name if _is_public(name) else self.of("custom::op", name)


def _is_public(name: str) -> bool:
    """A library's operator that has an entry under its whole name is no secret of the owner's."""
    return bool(_PUBLIC.fullmatch(name)) or ("::" in name and name in TABLE)


def _environment(old: Environment) -> Environment:
    release, seen = re.match(r"[0-9]+(\.[0-9]+){1,2}", old.torch_version or ""), old.fake_gpu
    return Environment(
        torch_version=release[0] if release else None,
        cpu=old.cpu,
        threads=old.threads,
        device_name=old.device_name,
        device_memory_bytes=old.device_memory_bytes,
        switches=old.switches,
        host_unit_us=old.host_unit_us,
        own_malloc=old.own_malloc,
        allocator=old.allocator,
        fake_gpu=seen and FakeGpu(seen.name, tuple(GpuAnswer(a.fact, a.value) for a in seen.answers)),
    )


def _group(names: _Names, group: Group) -> Group:
    backend = group.backend if _PUBLIC_BACKENDS.fullmatch(group.backend or "") else None
    return Group(group.ranks, names.of("group", group.name), backend)


def _kernels(names: _Names, kernels: Kernels) -> Kernels:
    if not kernels.names:
        return kernels
    kinds = np.zeros(len(kernels.names), np.int64)
    kinds[kernels.name] = kernels.kind
    pairs = zip(kernels.names, kinds.tolist(), strict=True)
    return replace_fields(
        kernels, names=tuple(names.of(KernelKind(kind).name.lower(), name) for name, kind in pairs)
    )


def _program(names: _Names, program: Program) -> Program:
    changed = rewritten(with_plain_lookups(program), partial(_call, names), _content)
    table = changed.stored
    # The last entry of each is for NONE. Scopes that no op is in would tell of parts that were left out.
    is_used, numbers = np.zeros(len(program.scopes) + 1, bool), np.full(len(program.scopes) + 1, NONE)
    is_used[table.column("scope")] = True
    for number in reversed(range(len(program.scopes))):
        is_used[program.scopes[number].parent] |= is_used[number]
    scopes = Interned[Scope]()
    for number in np.flatnonzero(is_used[:-1]).tolist():
        old = program.scopes[number]
        name = names.operator(old.name) if old.kind == "operator" else names.of(old.kind, old.name)
        numbers[number] = scopes.number(Scope(old.kind, name, int(numbers[old.parent])))
    table.ops[:, OP_COLUMNS.index("scope")] = numbers[table.column("scope")]
    table.ops[:, OP_COLUMNS.index("source")] = NONE
    return replace_fields(changed, scopes=tuple(scopes.values), sources=())


def _call(names: _Names, call: Call) -> Call:
    is_public = _is_public(call.name) or is_launch(call)
    keeps_floats = is_public and _SHAPED_BY_FLOATS.match(call.name)

    def blurred(atom: Atom) -> Atom:
        if isinstance(atom, str):
            return (
                atom if is_public and (atom in _PUBLIC_WORDS or call.name.startswith("torchtwin::")) else ""
            )
        if isinstance(atom, Unknown):
            return atom if is_public and _PUBLIC_TYPES.fullmatch(atom.kind) else Unknown()
        if isinstance(atom, Complex):
            return Complex(_one_digit(atom.real), _one_digit(atom.imag))
        return _one_digit(atom) if isinstance(atom, float) and not keeps_floats else atom

    def hidden(atom: Atom) -> Atom:
        """A trace holds what `item()` gave, which is the user's data."""
        return Unknown(type(atom).__name__) if isinstance(atom, int | float) else blurred(atom)

    args = list(map_atoms(call.args, blurred))
    for position in _value_positions(call) if is_public else range(len(args)):
        args[position : position + 1] = map_atoms((args[position],), _power_of_two)
    return replace(
        call,
        name=names.of(f"{NAMESPACE}::kernel", call.name) if is_launch(call) else names.operator(call.name),
        overload=call.overload if is_public else None,
        args=_with_ordered_bounds(call, args),
        outputs=map_atoms(call.outputs, hidden),
        lengths=call.lengths if operator_named(call.name).summed else (),
        loops=tuple(replace(loop, body=tuple(map(_instruction, loop.body))) for loop in call.loops),
        inside=tuple(_call(names, each) for each in call.inside),
    )


def _instruction(old: Instruction) -> Instruction:
    if old.operation != "constant" or not old.constants or isinstance(value := old.constants[0], str):
        return old
    blurred: Any = _one_digit(value) if isinstance(value, float) else _power_of_two(value)
    return replace(old, constants=(blurred, *old.constants[1:]))


def _value_positions(call: Call) -> list[int]:
    """Where an integer is a value, and perhaps an id, rather than a size or an axis."""
    kind, name = family(call), call.stem
    bare = [position for position, argument in enumerate(call.args) if not isinstance(argument, tuple)]
    if kind is Family.FOREACH:
        return list(range(len(call.args)))
    if kind in _TAKES_VALUES and name not in _RANGES:
        return [position for position in bare if position != call.position("steps")]
    return [
        position for position in bare if name in _HAVE_A_VALUE and position == call.position("value", "src")
    ]


def _with_ordered_bounds(call: Call, args: list[Argument]) -> tuple[Argument, ...]:
    """Blurring must not empty the range that random integers are drawn from."""
    if call.stem in ("randint", "randint_like", "random"):
        bounds = [(position, bound) for position, bound in enumerate(args) if type(bound) is int]
        if len(bounds) > 1 and bounds[0][1] == bounds[1][1]:
            args[bounds[0][0]] = bounds[0][1] - 1
    return tuple(args)


def _power_of_two(atom: Atom) -> Atom:
    """Rounded towards zero, so that it still fits its type."""
    if type(atom) is not int or abs(atom) <= _FEW_ELEMENTS:
        return atom
    return (1 if atom > 0 else -1) << (abs(atom).bit_length() - 1)


def _one_digit(value: float) -> float:
    """Rounded towards zero, so that it still fits its type and a decay stays below one."""
    if not value or not math.isfinite(value):
        return value
    digits, _, exponent = f"{value:.12e}".partition("e")
    return float(f"{digits.partition('.')[0]}e{exponent}")


def _content(content: Content, spec: TensorSpec) -> Content:
    """The summary of a small or constant tensor comes close to its value, so only what steers the time stays."""
    summary = content.values
    if isinstance(summary, FloatSummary):
        if spec.numel < _FEW_ELEMENTS:
            summary = _ANY_FLOATS
        elif not (summary.spread or summary.masked_share):
            # Zeros, and numbers so small that their products underflow, take slow paths.
            scale = _TINY if 0 < abs(summary.mean) < _TINY else 1.0
            summary = replace(
                _ANY_FLOATS,
                mean=_ANY_FLOATS.mean * scale,
                spread=_ANY_FLOATS.spread * scale,
                zero_share=summary.zero_share,
                denormal_share=summary.denormal_share,
            )
    elif isinstance(summary, IntegerSummary):
        distinct = summary.distinct or 1
        # Where the ids lie is dropped too, unless there are so many that it tells nothing of any one.
        summary = replace(summary, low=0, high=distinct - 1 if distinct < _FEW_ELEMENTS else summary.high)
    return replace(content, values=summary)
