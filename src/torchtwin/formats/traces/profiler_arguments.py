"""The arguments of an operator in a profiler trace: shapes and plain values, but no identities or results."""

import re
from functools import cached_property, lru_cache
from typing import Any

from torchtwin.formats.traces.events import Message, Signature
from torchtwin.formats.traces.loose_json import decoded_list, is_shape, item_at
from torchtwin.formats.traces.names import Role, as_kind, dtype_named, role_named
from torchtwin.ops import Argument, Atom, Call, Complex, Symbol, TensorSpec, Unknown, tensor_spec
from torchtwin.ops.schemas import TENSOR_KINDS, TENSOR_LIST_KINDS, Schema, overloads

UNTYPED = ""
"""The dtype of a tensor in a list, which the profiler does not record."""

_SCALARS = {"Scalar": "", "Int": "int", "Double": "float", "Bool": "bool"}
_LOST = {"i": "int", "f": "float", "e": "float", "b": "bool", "s": "Scalar", "z": "str", "I": "int[]"}
_LOST |= {"d": "ScalarType", "y": "Layout", "m": "MemoryFormat", "v": "Device", "F": "list"}
_LOST |= {"L": "Tensor[]", "B": "Tensor[]", "M": "Tensor[]", "N": "Tensor?[]"}
_WITH_LISTS = re.compile(r"aten::((_amp)?_foreach_|_fused_(ada|sgd)|stack$|(_unsafe)?_?index(_put|$))")


class ProfilerSignature(Signature):
    def __init__(
        self, name: str, label: bool, recorded: tuple[bytes, ...], message: Message | None = None
    ) -> None:
        """`recorded` is the JSON of the types, dims, strides and concrete inputs, each empty if absent."""
        super().__init__(name, role_named(name, label=label))
        self._recorded, self._message = recorded, message
        self._overload: str | None = None
        self.strides_known = bool(recorded[2])
        if self.role is Role.OPERATOR:
            if "." in name:
                self.name, _, self._overload = name.partition(".")
            self.loses_lists = _WITH_LISTS.match(self.name) is not None
            if self._is_composite():
                self.role = Role.COMPOSITE

    @cached_property
    def schema(self) -> Schema | None:
        """The overload that fits the arguments best."""
        return _best_overload(self.name, self._overload, self._recorded[0])

    @cached_property
    def call(self) -> Call:
        types, dims, strides, values = map(decoded_list, self._recorded)
        if not self._recorded[0] or not self._recorded[1]:
            return Call(self.name, self._overload, arguments_known=False)
        kinds = self.schema.arguments if self.schema else ()
        args = tuple(
            _argument(
                str(type_name),
                item_at(dims, at),
                item_at(strides, at),
                item_at(values, at),
                item_at(kinds, at) or "",
            )
            for at, type_name in enumerate(types)
        )
        writes = (
            tuple(position for position in self.schema.writes if position < len(args)) if self.schema else ()
        )
        return Call(self.name, self._overload, args, (), writes)

    @cached_property
    def message(self) -> Message:
        return self._message or Message()

    @cached_property
    def input_shapes(self) -> list[object]:
        """Without working out the whole call, which most steps never need."""
        shapes: list[object] = []
        for type_name, dims in zip(*map(decoded_list, self._recorded[:2]), strict=False):
            listed = dims if type_name == "TensorList" and isinstance(dims, list) else []
            own = [dims] if dtype_named(str(type_name)) else listed
            shapes += [tuple(shape) for shape in own if is_shape(shape)]
        return shapes

    def _is_composite(self) -> bool:
        answers = _composite_answers(self.name)
        if len(answers) == 2 and self._recorded[0]:
            return self.schema is not None and self.schema.composite
        return answers == {True}


@lru_cache(maxsize=4096)
def _composite_answers(name: str) -> set[bool]:
    schemas = overloads(name)
    usual = [schema for schema in schemas if not schema.writes] or schemas
    return {schema.composite for schema in usual}


@lru_cache(maxsize=4096)
def _best_overload(name: str, overload: str | None, recorded_types: bytes) -> Schema | None:
    types = [str(type_name) for type_name in decoded_list(recorded_types)]

    def misfit(schema: Schema) -> tuple[bool, int, int, bool]:
        wrong = sum(not _fits(*pair) for pair in zip(types, schema.arguments, strict=False))
        return schema.overload != overload, wrong, abs(len(schema.arguments) - len(types)), schema.composite

    return min(overloads(name), key=misfit, default=None)


def _fits(type_name: str, kind: str) -> bool:
    if not type_name:
        return kind.endswith("?") or kind[0] not in "TAWLBMsifebd"
    if type_name in _SCALARS:
        return kind[0] in "sifebdymq"
    if type_name.endswith("List"):
        return kind[0] in {"TensorList": TENSOR_LIST_KINDS, "ScalarList": "IF"}.get(type_name, "IFLBMN")
    return kind[0] in (TENSOR_KINDS if dtype_named(type_name) else "vzo")


def _argument(type_name: str, dims: Any, strides: Any, value: Any, kind: str) -> Argument:
    text = value if isinstance(value, str) else ""
    lost = Unknown(_LOST.get(kind[:1], _SCALARS.get(type_name, "")))
    if type_name in _SCALARS:
        return as_kind(_scalar(text), kind) if text else lost
    if type_name == "TensorList":
        if not dims or not isinstance(dims, list) or not all(map(is_shape, dims)):
            return Unknown("Tensor[]")
        return tuple(_tensor(UNTYPED, shape, item_at(strides, at)) for at, shape in enumerate(dims))
    if type_name.endswith("List"):
        if not text.startswith("["):
            return lost
        return tuple(_scalar(item.strip()) for item in text[1:-1].split(",") if item.strip())
    if dtype := dtype_named(type_name):
        return _tensor(dtype, dims, strides) if is_shape(dims) else Unknown("Tensor")
    if text and kind[:1] in ("z", "v"):
        return text.strip("\"'") if kind[0] == "z" else Symbol("device", text.partition(":")[0])
    # None, a string, a device and an object all look like this.
    is_none = not kind or kind[0] in TENSOR_KINDS or (kind.endswith("?") and kind[0] != "z")
    return None if is_none and not type_name else lost


def _tensor(dtype: str, shape: list[int], strides: Any) -> TensorSpec:
    if shape and strides == [] and dtype != UNTYPED:
        return TensorSpec(dtype, tuple(shape), layout="sparse_coo")
    known = is_shape(strides) and len(strides) == len(shape)
    return tensor_spec(dtype, shape, strides if known else None)


def _scalar(text: str) -> Atom:
    if text in ("True", "False"):
        return text == "True"
    try:
        if re.fullmatch(r"-?\d{1,19}", text):
            return int(text) if int(text) >= -(2**63) else Unknown("int")
        if text.endswith("j"):
            return Complex(complex(text).real, complex(text).imag)
        return float(text)
    except ValueError:
        return Unknown()
