"""The arguments and results of a node in an execution trace."""

import re
from functools import cached_property
from typing import Any, NamedTuple

from msgspec.structs import replace

from torchtwin.formats.limits import MalformedTraceError
from torchtwin.formats.traces.events import Identity, Message, Signature
from torchtwin.formats.traces.loose_json import LARGEST, decoded_list, is_shape, item_at
from torchtwin.formats.traces.names import Role, as_kind, dtype_named, role_named
from torchtwin.ops import Argument, Call, Symbol, TensorSpec, Unknown, tensor_spec
from torchtwin.ops.schemas import Schema, overloads, parse_schema, split_outside_brackets
from torchtwin.twin import IntegerSummary

_TENSOR = re.compile(rb'\[\s*(\d{1,20})\s*,\s*(\d{1,20})\s*,\s*(\d{1,20})\s*,\s*\d+\s*,\s*\d+\s*,(?=\s*")')
_MARK = "<Tensor>"
_MANGLED = re.compile("(?:\uffffff[0-9a-f]{2})+")
_LONGEST_LIST = 4096


class Values(NamedTuple):
    """A node's inputs or outputs, as JSON. Each is empty if absent."""

    values: bytes
    types: bytes
    shapes: bytes
    strides: bytes


def without_identities(values: bytes) -> bytes:
    """Each tensor becomes ["<Tensor>", device], so that the nodes of one call are alike."""
    return _TENSOR.sub(b'["<Tensor>",', values)


def tensor_addresses(values: bytes) -> list[object]:
    return list(_TENSOR.findall(values))


class NodeSignature(Signature):
    def __init__(
        self,
        name: str,
        label: bool,
        schema: str,
        inputs: Values,
        outputs: Values,
        ranges: str = "",
        message: Message | None = None,
    ) -> None:
        super().__init__(name, role_named(name, label=label))
        self._schema_text, self._inputs, self._outputs, self._ranges = schema, inputs, outputs, ranges
        self._message = message
        self._precise: Signature | None = None
        self.strides_known = bool(inputs.strides)
        if schema and self.role in (Role.FUNCTION, Role.LABEL):
            self.role = Role.OPERATOR
        if self.role is Role.OPERATOR:
            own = self.schema
            known = overloads(name)
            same = [entry for entry in known if own and entry.overload == own.overload] or list(known)
            if same and all(entry.composite for entry in same):
                self.role = Role.COMPOSITE

    def refined_by(self, profiled: Signature) -> "NodeSignature":
        """The profiler keeps every digit of a float, and names the group of a collective."""
        refined = NodeSignature(
            self.name, False, self._schema_text, self._inputs, self._outputs, self._ranges, self._message
        )
        refined.role, refined._precise = self.role, profiled
        return refined

    @cached_property
    def schema(self) -> Schema | None:
        return parse_schema(self._schema_text)

    @cached_property
    def call(self) -> Call:
        schema = self.schema
        args, outputs = self._parsed[:2]
        kinds = schema.arguments if schema else ()
        precise = self._precise.call.args if self._precise else ()
        args = tuple(
            _restored(value, kinds[at] if at < len(kinds) else "", precise[at] if at < len(precise) else None)
            for at, value in enumerate(args)
        )
        writes = tuple(position for position in schema.writes if position < len(args)) if schema else ()
        known = bool(args or outputs) or (schema is not None and not schema.arguments)
        return Call(
            self.name, schema.overload if schema else None, args, outputs, writes, arguments_known=known
        )

    @cached_property
    def message(self) -> Message:
        profiled = self._precise.message if self._precise else Message()
        return self._message or (profiled if profiled.name else Message())

    def identities(self, recorded: bytes) -> list[Identity]:
        found = _TENSOR.findall(recorded)
        if len(found) != self._parsed[3]:
            raise MalformedTraceError(
                f"has a tensor in {self.name} that is not as PyTorch writes it. Record it again."
            )
        summaries = self._summaries
        return [
            Identity(
                int(found[at][0]), int(found[at][1]), min(int(found[at][2]), LARGEST >> 8), summaries.get(at)
            )
            for at in self._parsed[2]
        ]

    @cached_property
    def _parsed(self) -> tuple[tuple[Argument, ...], tuple[Argument, ...], list[int], int]:
        """The arguments, the results, which of the tensors in the JSON are operands, and how many there are."""
        parser = _Parser()
        return parser.all(self._inputs), parser.all(self._outputs), parser.operands, parser.tensors

    @cached_property
    def _summaries(self) -> dict[int, IntegerSummary]:
        found = re.findall(r'(\d{1,9})\\?"\s*:\s*\[(-?\d{1,18}),\s*(-?\d{1,18})\]', self._ranges)
        return {int(at): _range_summary(int(low), int(high)) for at, low, high in found}


class _Parser:
    def __init__(self) -> None:
        self.operands: list[int] = []
        self.tensors = 0

    def all(self, recorded: Values) -> tuple[Argument, ...]:
        values, types, shapes, strides = (decoded_list(text) for text in recorded)
        return self._items(values, types, shapes, strides, 0)

    def _items(self, values: list[Any], types: Any, shapes: Any, strides: Any, depth: int) -> tuple[Any, ...]:
        return tuple(
            self._one(value, str(item_at(types, at) or ""), item_at(shapes, at), item_at(strides, at), depth)
            for at, value in enumerate(values)
        )

    def _one(self, value: Any, type_name: str, shape: Any, strides: Any, depth: int) -> Argument:
        if isinstance(value, list) and len(value) == 2 and value[0] == _MARK:
            return self._tensor(str(value[1]), type_name, shape, strides)
        if isinstance(value, list):
            types = split_outside_brackets(type_name.partition("[")[2][:-1]) if depth < 2 else []
            before = len(self.operands)
            items = self._items(value, types, shape, strides, depth + 1)
            cut = len(items) > _LONGEST_LIST and len(self.operands) == before
            return Unknown("int[]" if cut else "list") if cut or depth > 1 else items
        if isinstance(value, str):
            return _from_text(value, type_name)
        if isinstance(value, dict) or (isinstance(value, int) and not -(2**63) <= value < 2**64):
            return Unknown()
        return float(value) if type_name == "Double" and value is not None else value

    def _tensor(self, device: str, type_name: str, shape: Any, strides: Any) -> Argument:
        self.tensors += 1
        dtype = dtype_named(type_name[len("Tensor(") : -1])
        if dtype is None or not is_shape(shape):
            return Unknown("Tensor") if device else None
        self.operands.append(self.tensors - 1)
        if not device:
            return TensorSpec(dtype, tuple(shape), layout="sparse_coo")
        known = is_shape(strides) and len(strides) == len(shape)
        return tensor_spec(dtype, shape, strides if known else None, device.partition(":")[0])


def _from_text(text: str, type_name: str) -> Argument:
    if type_name == "String":
        return _MANGLED.sub(
            lambda run: bytes.fromhex(run[0].replace("\uffffff", "")).decode(errors="replace"), text
        )
    if type_name == "Device":
        return Symbol("device", text.partition(":")[0])
    if type_name == "Double" and re.fullmatch(r"-?(inf|nan|infinity)", text.lower()):
        return float(text)
    return None if text == "<None>" else Unknown(type_name)


def _restored(value: Argument, kind: str, precise: Argument) -> Argument:
    """An execution trace keeps six decimals, so a small float reads as zero."""
    if isinstance(value, float):
        if isinstance(precise, float) and abs(precise - value) <= 1e-6:
            return precise
        if not value and kind[:1] == "e":
            return Unknown("float")
    return as_kind(value, kind)


def _range_summary(low: int, high: int) -> IntegerSummary:
    """Rounded inwards to three binary digits, so that it stays valid and gives no id away."""
    dropped = max(high.bit_length() - 3, 0)
    summary = IntegerSummary(high=max(high, 0) >> dropped << dropped)
    return replace(summary, low=min(1 << (low - 1).bit_length(), summary.high)) if low > 0 else summary
