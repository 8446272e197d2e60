"""A traced micro-batch, cut into the passes of its embedding, its layer and its head."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from torchtwin.ops import Family, TensorSpec, family, flops
from torchtwin.planning.blocks import Buffer, Line
from torchtwin.twin import NONE, Op, Operand, Phase, Program, Step, lifetimes
from torchtwin.twin.passes import fuse
from torchtwin.twin.passes.fusion import POINTWISE_FAMILIES
from torchtwin.twin.passes.rewriting import Editor, working_family

PIECES = ("embedding", "layer", "head")
UNITS_LABEL = "units"
TENSOR_GROUP = 0

HIDDEN, HIDDEN_GRADIENT = "hidden", "hidden gradient"
"""What a piece gives to the next one, in forward and in backward."""

Pass = tuple[str, bool]
"""A piece, and whether it runs forward."""

_PASSES = {f"{piece} {way}": (piece, way == "forward") for piece in PIECES for way in ("forward", "backward")}


class Unit(NamedTuple):
    """Weights that are gathered and reduced together. A piece's lines call its buffers (ROLE, unit)."""

    number: int
    weights: TensorSpec
    gradient: TensorSpec


@dataclass(frozen=True, eq=False)
class Template:
    lines: dict[Pass, list[Line]]
    units: dict[str, tuple[Unit, ...]]
    """A tied table of words belongs to both the embedding and the head."""
    flops: dict[str, int]
    """Of both passes of each piece, without what is recomputed."""

    def useful_flops(self, layers: int) -> int:
        return self.flops["embedding"] + layers * self.flops["layer"] + self.flops["head"]


def template_of(program: Program, unit_counts: Sequence[int]) -> Template:
    """`unit_counts` says how many units each piece has."""
    traced = _Traced(_fused(program, _Traced(program, unit_counts)), unit_counts)
    lines: dict[Pass, list[Line]] = {each: [] for each in _PASSES.values()}
    useful = dict.fromkeys(PIECES, 0)
    for position, (_, op, (piece, forward), recomputed) in enumerate(traced.kept):
        call = op.call
        if call.collective is not None:
            call = replace(call, collective=replace(call.collective, group=TENSOR_GROUP))
        buffers = [traced.buffer(operand, position, False) for operand in op.inputs]
        buffers += [traced.buffer(operand, position, True) for operand in op.outputs]
        # What is recomputed goes through Python again, and costs the host what forward does.
        phase = Phase.FORWARD if forward or recomputed else Phase.BACKWARD
        lines[piece, forward].append(Line(call, tuple(buffers), phase))
        useful[piece] += 0 if recomputed else flops(call)
    return Template(lines, traced.units, useful)


def _fused(program: Program, traced: "_Traced") -> Program:
    """What Megatron fuses by hand: mask and softmax, bias and activation, bias, dropout and residual."""
    editor, layer = Editor(Step(program)), [each for each in traced.kept if each.within[0] == "layer"]
    masks = [
        each.at
        for each, following in pairwise(layer)
        if each.op.call.base_name == "masked_fill_" and family(following.op.call) is Family.SOFTMAX
    ]
    editor.absorb(masks)
    for at, op, *_ in layer:
        if op.call.base_name == "_softmax_backward_data":
            editor.replace(at, replace(op.call, name="megatron::scaled_masked_softmax_backward"))

    def run_of(each: _Kept) -> tuple[Pass, bool] | None:
        on_gpu = all(spec.device != "cpu" for spec in each.op.call.output_tensors)
        return (
            (each.within, each.recomputed) if on_gpu and family(each.op.call) in POINTWISE_FAMILIES else None
        )

    groups = groupby((each for each in layer if each.at not in masks), run_of)
    runs = [run for key, group in groups if key and len(run := [each.at for each in group]) > 1]
    return fuse(editor.step(), runs, [1] * len(runs)).program


class _Kept(NamedTuple):
    at: int
    op: Op
    within: Pass
    recomputed: bool


class _Traced:
    """The ops that do or allocate something, and what each storage is to the piece that uses it."""

    def __init__(self, program: Program, unit_counts: Sequence[int]) -> None:
        found, touches, places = lifetimes(program), [], []
        births = set(found.born.tolist())
        self.kept: list[_Kept] = []
        for at, op in enumerate(program):
            labels = [scope.name for scope in program.scope_chain(op.scope) if scope.kind == "label"]
            within = next((_PASSES[label] for label in labels if label in _PASSES), None)
            if UNITS_LABEL in labels and op.call.base_name == "zero_":
                touches.append(op)
            elif within and (
                at in births or working_family(op.call) not in (Family.VIEW, Family.BOOKKEEPING)
            ):
                self.kept.append(_Kept(at, op, within, "recompute" in labels))
                places.append(at)
        self.units, self._roles = _units(touches, unit_counts)

        storages, owner = found.storage.tolist(), dict(zip(places, self.kept, strict=True))
        self._nbytes = dict(zip(storages, found.nbytes.tolist(), strict=True))
        self._freed = dict(
            zip(storages, (np.searchsorted(places, found.freed, "right") - 1).tolist(), strict=True)
        )
        self._makers = {
            s: owner[at].within for s, at in zip(storages, found.born.tolist(), strict=True) if at in owner
        }
        self._pass_ends = {kept.within: position for position, kept in enumerate(self.kept)}
        self._users: defaultdict[int, set[str]] = defaultdict(set)
        self._last_writes: dict[tuple[int, str], int] = {}
        for position, (_, op, (piece, _), _) in enumerate(self.kept):
            for operand in op.inputs + op.outputs:
                self._users[operand.storage].add(piece)
            self._last_writes |= {(operand.storage, piece): position for operand in op.outputs}

    def buffer(self, operand: Operand, position: int, is_output: bool) -> Buffer:
        storage, within = operand.storage, self.kept[position].within
        if storage == NONE:
            return Buffer((within, "handle", operand.tensor), None)
        piece, nbytes = within[0], self._nbytes[storage]
        if storage in self._roles:
            return Buffer(
                self._roles[storage], nbytes, 0 if piece == "layer" else None, per_micro_batch=False
            )
        if storage not in self._makers:
            return Buffer(("constant", storage), nbytes, None, per_micro_batch=False)
        held = max(min(self._freed[storage], self._pass_ends[within]) - position, 0)
        if len(self._users[storage]) == 1:
            return Buffer(("local", storage), nbytes, held=held)
        maker, forward = self._makers[storage]
        # Autograd may add to a gradient in place and hand it on. From that op on, it is this piece's own.
        written = self._last_writes.get((storage, piece), len(self.kept))
        handed_on = len(self._users[storage]) == len(PIECES) and position + is_output > written
        own = maker == piece or (handed_on and piece == "layer")
        return Buffer(
            HIDDEN if forward else HIDDEN_GRADIENT, nbytes, 0 if own else -1 if forward else 1, held=held
        )


def _units(
    touches: list[Op], unit_counts: Sequence[int]
) -> tuple[dict[str, tuple[Unit, ...]], dict[int, tuple[str, Unit]]]:
    """Each piece's units, and the name of each of their storages."""
    roles: dict[int, tuple[str, Unit]] = {}
    in_order = []
    for weights, gradient in zip(touches[::2], touches[1::2], strict=True):
        unit = Unit(len(roles) // 2, weights.call.input_tensors[0], gradient.call.input_tensors[0])
        _, unit = roles.setdefault(weights.inputs[0].storage, ("weights", unit))
        roles[gradient.inputs[0].storage] = "gradient", unit
        in_order.append(unit)
    remaining = iter(in_order)
    units = {
        piece: tuple(next(remaining) for _ in range(count))
        for piece, count in zip(PIECES, unit_counts, strict=True)
    }
    return units, roles
