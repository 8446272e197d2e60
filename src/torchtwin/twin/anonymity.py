"""Removing from a twin what names or describes its owner's model, code, data and machines."""

import math
from dataclasses import replace as replace_fields
from functools import cache

import numpy as np
from msgspec.structs import replace

from torchtwin.twin.builder import Interned, ProgramBuilder
from torchtwin.twin.calls import Atom, Call, Complex, Handle, TensorSpec, Unknown, map_atoms
from torchtwin.twin.model import Environment, Rank, Step, Twin
from torchtwin.twin.operators.families import Family, family
from torchtwin.twin.operators.table_lookups import with_plain_lookups
from torchtwin.twin.program import NONE, Operand, Program, Scope
from torchtwin.twin.summaries import FloatSummary, IntegerSummary, Summary
from torchtwin.twin.timings import KernelKind, Kernels

_PUBLIC = ("aten::", "c10d::", "cuda::", "prims::", "quantized::", "mkldnn::", "fbgemm::", "torchtwin::")
_PUBLIC_WORDS = (
    "none mean sum prod amax amin min max add multiply tanh floor trunc constant reflect replicate circular "
    "ortho forward backward reduced complete r L U fro nuc left right same valid linear lower higher nearest "
    "midpoint gels gelsy gelsd gelss gesvd gesvdj gesvda ij xy"
)
"""The strings that PyTorch's own operators take as options."""
_SHAPED_BY_FLOATS = ("arange", "range", "upsample", "dropout", "bernoulli", "attention")
_TAKES_VALUES = (Family.ELEMENTWISE, Family.FILL, Family.FOREACH)
_FEW_ELEMENTS = 64
_NOTE = "The twin is anonymous: names are numbered, and scalar constants and value summaries are blurred."


def anonymize(twin: Twin) -> Twin:
    names = _Names()
    steps = {step: _step(step, names) for step in dict.fromkeys(s for rank in twin.ranks for s in rank.steps)}
    old = twin.environment
    environment = Environment(
        torch_version=old.torch_version and old.torch_version.partition("+")[0],
        cpu=old.cpu,
        threads=old.threads,
        device_name=old.device_name,
        device_memory_bytes=old.device_memory_bytes,
        switches=old.switches,
        host_unit_us=old.host_unit_us,
        call_us=old.call_us,
    )
    ranks = tuple(
        Rank(
            rank.rank,
            tuple(steps[step] for step in rank.steps),
            tuple(replace(group, name=names.of("group", group.name)) for group in rank.groups),
            _kernels(rank.outside_kernels, names),
        )
        for rank in twin.ranks
    )
    return replace_fields(twin, ranks=ranks, environment=environment, notes=(_NOTE,))


class _Names:
    """Equal names get equal numbers, so that the structure stays."""

    def __init__(self) -> None:
        self._numbers: dict[str, Interned[str]] = {}

    def of(self, kind: str, name: str) -> str:
        return f"{kind}{self._numbers.setdefault(kind, Interned()).number(name) + 1}"

    def operator(self, name: str) -> str:
        return name if name.startswith(_PUBLIC) else self.of("custom::op", name)


def _step(step: Step, names: _Names) -> Step:
    unseen = tuple(replace(work, name=names.operator(work.name)) for work in step.unseen)
    program = _program(with_plain_lookups(step.program), names)
    return replace_fields(
        step, program=program, kernels=_kernels(step.kernels, names), unseen=unseen, start_us=None
    )


def _kernels(kernels: Kernels, names: _Names) -> Kernels:
    kinds = np.zeros(len(kernels.names), np.int64)
    kinds[kernels.name] = kernels.kind
    pairs = zip(kernels.names, kinds.tolist(), strict=True)
    return replace_fields(
        kernels, names=tuple(names.of(KernelKind(kind).name.lower(), name) for name, kind in pairs)
    )


def _program(program: Program, names: _Names) -> Program:
    builder = ProgramBuilder()

    @cache
    def scope_number(old: int) -> int:
        if old == NONE:
            return NONE
        scope = program.scopes[old]
        return builder.scope(scope.kind, _scope_name(scope, names), scope_number(scope.parent))

    calls = {id(call): _call(call, names) for call in program.calls}
    for op in program:
        inputs = tuple(map(_operand, op.inputs, op.call.input_operands))
        outputs = tuple(map(_operand, op.outputs, op.call.output_operands))
        scope = scope_number(op.scope)
        builder.add(
            op._replace(call=calls[id(op.call)], inputs=inputs, outputs=outputs, scope=scope, source=NONE)
        )
    return builder.build()


def _scope_name(scope: Scope, names: _Names) -> str:
    return names.operator(scope.name) if scope.kind == "operator" else names.of(scope.kind, scope.name)


def _call(call: Call, names: _Names) -> Call:
    is_public = call.name.startswith(_PUBLIC)
    keeps_floats = is_public and any(word in call.name for word in _SHAPED_BY_FLOATS)
    keeps_integers = is_public and family(call) not in _TAKES_VALUES

    def blurred(atom: Atom) -> Atom:
        if isinstance(atom, str):
            is_ours = call.name.startswith("torchtwin::")
            return atom if is_ours or (is_public and atom in _PUBLIC_WORDS.split()) else ""
        if isinstance(atom, Unknown):
            return atom if is_public else Unknown()
        if isinstance(atom, Complex):
            return Complex(_one_digit(atom.real), _one_digit(atom.imag))
        return _one_digit(atom) if isinstance(atom, float) and not keeps_floats else atom

    args = list(map_atoms(call.args, blurred))
    for position, argument in enumerate(args):
        # A bare integer given to such an operator is a value, and perhaps an id. Sizes come in lists.
        if type(argument) is int and not keeps_integers and abs(argument) > _FEW_ELEMENTS:
            args[position] = int(math.copysign(1 << (abs(argument).bit_length() - 1), argument))
    overload = call.overload if is_public else None
    return replace(
        call,
        name=names.operator(call.name),
        overload=overload,
        args=tuple(args),
        outputs=map_atoms(call.outputs, blurred),
    )


def _one_digit(value: float) -> float:
    """Rounded towards zero, so that it still fits its type and a decay stays below one."""
    if not value or not math.isfinite(value):
        return value
    digits, _, exponent = f"{value:.12e}".partition("e")
    return float(f"{digits.partition('.')[0]}e{exponent}")


def _operand(operand: Operand, spec: TensorSpec | Handle) -> Operand:
    summary = operand.content.values
    if summary is None or not isinstance(spec, TensorSpec):
        return operand
    return operand._replace(content=replace(operand.content, values=_summary(summary, spec)))


def _summary(summary: Summary, spec: TensorSpec) -> Summary | None:
    """The summary of a small or constant tensor comes close to its value, so it goes."""
    if isinstance(summary, FloatSummary):
        if spec.numel < _FEW_ELEMENTS or not (summary.spread or summary.masked_share):
            return FloatSummary(0.5, 0.125, non_negative=True, at_most_one=True)
        return summary
    if isinstance(summary, IntegerSummary):
        distinct = summary.distinct or 1
        # Where the ids lie is dropped too, unless there are so many that it tells nothing of any one.
        return replace(summary, low=0, high=distinct - 1 if distinct < _FEW_ELEMENTS else summary.high)
    return summary
