"""Matching a recorded call with an operator of this PyTorch, and its arguments with that operator's schema."""

import keyword
import re
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

import torch

from torchtwin.ops import Argument, Call, Complex, Handle, Symbol, TensorSpec, Unknown
from torchtwin.ops.triton import is_launch
from torchtwin.replayer.permitted import refusal
from torchtwin.replayer.runtime.operators import find
from torchtwin.replayer.script import CAN_PIN, DEVICE
from torchtwin.torch_private.operators import overloads_of, schema_of

_SYMBOL_TYPES = {
    "dtype": torch.dtype,
    "layout": torch.layout,
    "memory_format": torch.memory_format,
    "qscheme": torch.qscheme,
}


class CannotReplay(Exception):
    """The message completes "left out because…"."""


class Slot(NamedTuple):
    """Where the op's input operand of this number goes."""

    operand: int


class Binding(NamedTuple):
    operator: Any
    args: list[Any]
    kwargs: dict[str, Any]


def bindings(call: Call, *, has_host: bool = True) -> list[Binding]:
    """The overloads that the call could mean, likeliest first. A trace often does not say which.

    A step that ran on a CPU has no host apart from its device: what it made there goes to the replay's device.
    """
    if not call.arguments_known:
        raise CannotReplay("the trace has no shapes; record it with record_shapes=True")
    if is_launch(call):
        raise CannotReplay("it is a Triton kernel whose work could not be derived")
    scored: list[tuple[int, int, int, Any]] = []
    for operator in _overloads(call):
        parameters = schema_of(operator).arguments
        if len(call.args) <= len(parameters) and all(
            p.has_default_value() for p in parameters[len(call.args) :]
        ):
            fits = [_fit(argument, str(p.type)) for argument, p in zip(call.args, parameters, strict=False)]
            if all(fits) or schema_of(operator).overload_name == call.overload:
                scored.append((len(parameters) - len(call.args), -sum(fits), len(scored), operator))
    if not scored:
        raise CannotReplay("its arguments fit no form that the operator has in this PyTorch")
    return [_bind(call, operator, has_host) for *_, operator in sorted(scored)]


def plain_arguments(call: Call) -> list[Any]:
    """For a function of ours, which has no schema."""
    slots = count()
    return [_value(argument, "None", slots) for argument in call.args]


def torch_constant(kind: str, name: str) -> Any:
    constant = vars(torch).get(name)
    if not isinstance(constant, _SYMBOL_TYPES[kind]):
        raise CannotReplay(f"this PyTorch has no {kind} {name}")
    return constant


def _overloads(call: Call) -> list[Any]:
    if reason := refusal(call.name):
        raise CannotReplay(reason)
    if not (names := overloads_of(call.name)):
        hint = "" if call.name.startswith("aten::") else "; load the module that defines it with --import"
        raise CannotReplay(f"this PyTorch has no such operator{hint}")
    found = [find(call.name, name) for name in ([call.overload] if call.overload in names else names)]
    texts = (
        p.name for each in found for p in schema_of(each).arguments if re.search(r"\bstr\b", str(p.type))
    )
    if reason := refusal(call.name, texts):
        raise CannotReplay(reason)
    return found


def _fit(argument: Argument, kind: str) -> int:
    """0 if it cannot be of this type, 1 if it could, 2 if it plainly is."""
    optional = kind.startswith("Optional[")
    kind = kind[len("Optional[") : -1] if optional else kind
    if isinstance(argument, Unknown):
        return 1 if "Tensor" in kind else 2
    if argument is None:
        return 2 if optional else int(kind == "Tensor")
    if isinstance(argument, tuple):
        inner = kind[len("List[") : -1]
        return min((_fit(item, inner) for item in argument), default=2) if kind.startswith("List[") else 0
    if isinstance(argument, TensorSpec):
        return 2 * (kind == "Tensor")
    if isinstance(argument, Symbol):
        return 2 * (kind == ("Device" if argument.kind == "device" else "int"))
    if isinstance(argument, str):
        return 2 * (kind == "str")
    exact = {bool: "bool", int: "int", float: "float"}.get(type(argument))
    could_be = ("Tensor", "float", "complex", *(("int", "bool", "List[int]") if exact != "float" else ()))
    return 2 if kind in (exact, "number") else int(kind in could_be)


def _bind(call: Call, operator: Any, has_host: bool) -> Binding:
    slots, args, kwargs = count(), [], {}
    given = list(zip(call.args, schema_of(operator).arguments, strict=False))
    for argument, parameter in given:
        lost = isinstance(argument, Unknown) and parameter.has_default_value()
        value = parameter.default_value if lost else _value(argument, str(parameter.type), slots)
        if parameter.name == "pin_memory":
            value = CAN_PIN if value and has_host else None
        elif not has_host and "Device" in str(parameter.type):
            is_on_cpu = value == "cpu" or (value is None and not call.input_tensors)
            value = DEVICE if is_on_cpu else value
        if not parameter.kwarg_only:
            args.append(value)
        elif not _is_default(value, parameter) and not keyword.iskeyword(parameter.name):
            kwargs[parameter.name] = value
    while args and _is_default(args[-1], given[len(args) - 1][1]):
        args.pop()
    return Binding(operator, args, kwargs)


def _is_default(value: Any, parameter: Any) -> bool:
    default = parameter.default_value
    return bool(parameter.has_default_value() and type(value) is type(default) and value == default)


def _value(argument: Argument, kind: str, slots: Iterator[int]) -> Any:
    if isinstance(argument, TensorSpec | Handle):
        return Slot(next(slots))
    if isinstance(argument, tuple):
        inner = kind.removeprefix("Optional[").removeprefix("List[")
        return [_value(item, inner, slots) for item in argument]
    if isinstance(argument, Symbol) and argument.kind == "device":
        return argument.name if argument.name in ("cpu", "meta") else DEVICE
    if isinstance(argument, Symbol):
        return torch_constant(argument.kind, argument.name)
    if isinstance(argument, Complex):
        return complex(argument.real, argument.imag)
    if isinstance(argument, Unknown):
        return _guess(kind)
    return argument


def _guess(kind: str) -> Any:
    """For an argument that the twin does not hold. A scalar's value seldom changes an operator's work."""
    if kind.startswith(("Optional", "None")):
        return None
    guesses = {"Tensor": 1, "number": 1, "int": 1, "float": 0.5, "bool": False, "Device": DEVICE}
    if kind.rstrip("]") not in guesses:
        raise CannotReplay(f"it takes a {kind}, which the twin does not hold")
    return guesses[kind.rstrip("]")]
