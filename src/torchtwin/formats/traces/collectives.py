"""A collective in the twin's one form, from whichever of its events a trace has.

From the outside in, those are a functional collective, a c10d operator, `record_param_comms` and the
backend's label ("nccl:all_reduce").
"""

import re
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import asdict, replace

from torchtwin.formats.traces.events import FixedSignature, Identity, Message, Signature
from torchtwin.formats.traces.groups import GroupTable, strided_members
from torchtwin.formats.traces.loose_json import text, whole, wholes
from torchtwin.formats.traces.names import Role
from torchtwin.ops import Argument, Call, Collective, CollectiveKind, TensorSpec, collective_call, operands_in

_KINDS: dict[str, CollectiveKind] = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
    "send": "send",
    "recv": "recv",
    "barrier": "barrier",
}
_OUT_OF_PLACE = ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter")
_WITH_PEER = ("broadcast", "reduce", "gather", "scatter", "send", "recv")
_REDUCING = ("all_reduce", "reduce_scatter", "reduce")
RECORD = "record_param_comms"


class CollectiveSignature(FixedSignature):
    """A collective. Its tensors are some of those of one of its events, the holder."""

    def __init__(self, call: Call, holder: int, base: Signature, picks: list[int]) -> None:
        super().__init__(call, Role.COLLECTIVE)
        self.holder, self._base, self._picks = holder, base, picks
        self.strides_known = base.strides_known

    @property
    def has_identities(self) -> bool:
        return bool(self._picks)

    def identities(self, recorded: bytes) -> list[Identity]:
        identities = self._base.identities(recorded)
        return [identities[pick] for pick in self._picks]


class _Buffers(NamedTuple):
    inputs: list[int]
    """Positions among the call's operands."""
    outputs: list[int]


def kind_named(name: str) -> CollectiveKind | None:
    plain = re.sub(r"[^a-z]", "", name.rpartition(":")[2].lower())
    return next((kind for word, kind in _KINDS.items() if word in plain), None)


@lru_cache(maxsize=4096)
def described(events: tuple[Signature, ...]) -> Message:
    """All that the events say. Where they differ, the one that says it by name wins."""
    readers = [(event.message, _from_arguments(event)) for event in events]
    records = [
        positional for event, (_, positional) in zip(events, readers, strict=True) if event.name == RECORD
    ]
    messages = [named for named, _ in readers] + records + [positional for _, positional in readers]
    fields = {
        key: value
        for message in reversed(messages)
        for key, value in asdict(message).items()
        if value not in (None, ())
    }
    return Message(**fields)


def is_wait(events: tuple[Signature, ...]) -> bool:
    if events[0].name.endswith("wait_tensor") or described(events).name == "wait":
        return True
    # Without its name, a wait is the record that has no tensor and no backend's label inside it.
    alone = len(events) == 1 and events[0].name == RECORD
    return alone and described(events).name is None and not events[0].call.input_tensors


def exchange(events: tuple[Signature, ...], groups: GroupTable, device: str) -> CollectiveSignature | None:
    """None for an event that moves nothing itself, such as the end of a coalesced batch."""
    message = described(events)
    own = [event for event in events if "functional" not in event.name] or list(events)
    kind = next(filter(None, map(kind_named, [event.name for event in own] + [message.name or ""])), None)
    if kind is None:
        return None
    base = next((event for event in own if _buffers(event, kind).inputs), own[0])
    buffers, operands = _buffers(base, kind), base.call.input_operands + base.call.output_operands
    dtypes = [message.dtype, *(spec.dtype for event in events for spec in event.call.input_tensors)]
    dtype = next(filter(None, dtypes), "float32")
    inputs, outputs = (
        [
            replace(spec, dtype=spec.dtype or dtype)
            for at in side
            if isinstance(spec := operands[at], TensorSpec)
        ]
        for side in buffers
    )
    labels = [event.name.partition(":")[0] for event in events if re.match(r"\w+:\w", event.name)]
    if message.group_size is None and inputs and outputs and kind in ("all_gather", "reduce_scatter"):
        low, high = sorted(sum(spec.numel for spec in side) for side in (inputs, outputs))
        message = replace(message, group_size=high // low if low else None)
    group = groups.number(message, labels[0] if labels else None)
    size = groups.size(group) or message.group_size or 1
    picks = buffers.inputs + buffers.outputs
    if kind != "barrier" and not (inputs and outputs):
        inputs, outputs = _from_counts(
            kind, message, inputs, outputs, size, TensorSpec(dtype, (), device=device)
        )
        picks = picks if len(picks) == len(inputs + outputs) else []
    if kind in ("send", "recv"):
        inputs, outputs, picks = (
            (inputs, [], picks[: len(inputs)]) if kind == "send" else ([], outputs, picks[len(inputs) :])
        )
    uneven = len({*message.input_splits, *message.output_splits}) > 1 and kind == "all_to_all"
    collective = Collective(
        kind,
        group,
        sum(spec.nbytes for spec in inputs),
        sum(spec.nbytes for spec in outputs),
        peer=_peer(message, groups, group) if kind in _WITH_PEER else None,
        reduction=_reduction(events) if kind in _REDUCING else None,
        input_splits=_in_elements(message.input_splits, inputs) if uneven else (),
        output_splits=_in_elements(message.output_splits, outputs) if uneven else (),
        blocking=message.asynchronous is False or kind == "barrier",
    )
    call = collective_call(collective, inputs, outputs)
    return CollectiveSignature(
        replace(call, arguments_known=bool(inputs or outputs) or kind == "barrier"),
        events.index(base),
        base,
        picks,
    )


def own_rank(events: tuple[Signature, ...]) -> tuple[int, int | None] | None:
    """The caller's position in the group, and the group's size, if the events say."""
    message = described(events)
    kind = kind_named(message.name or "")
    if message.rank is None or kind is None or kind in _WITH_PEER:
        return None
    if message.rank < len(message.members):
        return message.members[message.rank], None
    return message.rank, message.group_size or len(message.input_splits) or 1


def _peer(message: Message, groups: GroupTable, group: int) -> int | None:
    if message.rank is not None or message.global_peer is None:
        return message.rank
    return groups.position(group, message.global_peer) if groups.size(group) else message.global_peer


def _from_arguments(event: Signature) -> Message:
    args = event.call.args
    if event.name == RECORD:
        return _from_record(args)
    numbers = [argument for argument in args if type(argument) is int]
    lists = [
        wholes(argument)
        for argument in args
        if isinstance(argument, tuple) and not any(operands_in(argument))
    ]
    kind = kind_named(event.name)
    message = Message(
        rank=whole(numbers[0]) if numbers and kind in _WITH_PEER and "any_source" not in event.name else None
    )
    if kind == "all_to_all" and len(lists) >= 2:
        message = replace(message, output_splits=lists[0], input_splits=lists[1])
    if event.name.startswith("c10d::"):
        flags = [argument for argument in args if isinstance(argument, bool)]
        return replace(message, asynchronous=flags[0] if flags else None)
    names = [argument for argument in args if isinstance(argument, str)]
    return replace(message, group=names[-1]) if event.name.startswith("_c10d") and names else message


def _from_record(args: tuple[Argument, ...]) -> Message:
    """[tensors,] [sequence, group,] rank, name, in splits, out splits, [[start, stride,] size]."""
    args = args[:-1] if args and isinstance(args[-1], bool) else args
    splits = [
        at
        for at in range(2, len(args) - 1)
        if isinstance(args[at], tuple) and isinstance(args[at + 1], tuple)
    ]
    if not splits:
        return Message()
    at = splits[-1]
    before, after = args[: at - 2], args[at + 2 :]
    sequence, group = before[-2:] if len(before) >= 2 else (None, None)
    sequence, group = (
        value[0] if isinstance(value, tuple) and value else value for value in (sequence, group)
    )
    size = whole(after[-1]) if after else None
    return Message(
        name=text(args[at - 1]),
        sequence=whole(sequence),
        group=text(group) if group != 0 else None,
        group_size=size,
        members=strided_members(after[0], after[1], size) if len(after) == 3 else (),
        rank=whole(args[at - 2]),
        input_splits=wholes(args[at]),
        output_splits=wholes(args[at + 1]),
    )


def _buffers(event: Signature, kind: CollectiveKind) -> _Buffers:
    call = event.call
    first, count = list(call.operand_range(0)), len(call.input_operands)
    if kind == "barrier":
        return _Buffers([], [])
    if event.name.startswith("c10d::") and kind in _OUT_OF_PLACE:
        return _Buffers(list(call.operand_range(1)), first)
    results = list(range(count, count + len(call.output_operands)))
    if kind in _OUT_OF_PLACE or "functional" in event.name:
        return _Buffers(first, results)
    return _Buffers(first, first)


def _from_counts(
    kind: CollectiveKind,
    message: Message,
    inputs: list[TensorSpec],
    outputs: list[TensorSpec],
    size: int,
    like: TensorSpec,
) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """Flat tensors for the buffers that the trace gives only as counts, or that follow from the other one."""
    given = sum(spec.numel for spec in inputs) if inputs else message.input_elements
    taken = sum(spec.numel for spec in outputs) if outputs else message.output_elements
    growth = {"all_gather": size, "reduce_scatter": 1 / size, "gather": 0, "scatter": 0}.get(kind, 1)
    if not taken and given:
        taken = round(given * growth)
    if not given and taken and growth:
        given = round(taken / growth)
    return (
        inputs or ([replace(like, shape=(given,))] if given else []),
        outputs or ([replace(like, shape=(taken,))] if taken else []),
    )


def _in_elements(splits: tuple[int, ...], tensors: list[TensorSpec]) -> tuple[int, ...]:
    """PyTorch counts splits in rows."""
    row = sum(spec.numel for spec in tensors) // max(sum(splits), 1)
    return tuple(split * max(row, 1) for split in splits)


def _reduction(events: tuple[Signature, ...]) -> str:
    """Only the functional collectives record it. All reductions cost alike."""
    words = (argument for event in events for argument in event.call.args if isinstance(argument, str))
    return next((word.lower() for word in words if word.lower() in ("avg", "max", "min", "product")), "sum")
