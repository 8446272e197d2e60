"""One call of an operator, with what the fake device needs to know about it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torchtwin.ops.triton import NAMESPACE, OVERLOAD
from torchtwin.torch_private.operators import schema_of

_UNDECLARED_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"})
_BOOKKEEPING = ("profiler", "prim", "_c10d_functional")
_RESIZES = frozenset({"resize_", "resize_as_"})
_OVERWRITES = frozenset(
    "copy_ fill_ zero_ uniform_ normal_ bernoulli_ random_ exponential_ _foreach_copy_ _foreach_zero_".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Traits:
    name: str
    """Without its namespace."""
    touches_no_values: bool
    parameters: tuple[str, ...]
    written: tuple[int, ...]
    unread: tuple[int, ...]
    """Arguments whose values do not matter."""
    may_resize: bool


@cache
def traits_of(operator: Any) -> Traits:
    schema = schema_of(operator)
    namespace, _, name = schema.name.partition("::")
    arguments = list(enumerate(schema.arguments))
    written = tuple(at for at, each in arguments if each.alias_info and each.alias_info.is_write)
    outs = tuple(at for at, each in arguments if each.is_out)
    ignores_first = name in _OVERWRITES or name.endswith("_like") or name.startswith("new_")
    is_view = operator.is_view or (torch.Tag.inplace_view in operator.tags and name not in _RESIZES)
    does_its_own_work = namespace in _BOOKKEEPING or (namespace, schema.overload_name) == (
        NAMESPACE,
        OVERLOAD,
    )
    return Traits(
        name,
        is_view or name in _UNDECLARED_VIEWS or does_its_own_work or name.startswith("sym_"),
        tuple(each.name for _, each in arguments),
        written,
        outs + ((0,) if ignores_first else ()),
        bool(outs) or name in _RESIZES,
    )


class Operation:
    def __init__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs
        self.traits = traits_of(operator)
        self.name = self.traits.name
        self.tensors = tensors_in((*args, *kwargs.values()))
        self.index: int | None = None
        """The GPU that its results go to."""

    def argument(self, name: str, default: Any = None) -> Any:
        parameters = self.traits.parameters
        if name in parameters and parameters.index(name) < len(self.args):
            return self.args[parameters.index(name)]
        return self.kwargs.get(name, default)

    def written(self) -> list[Tensor]:
        return tensors_in([self.argument(self.traits.parameters[at]) for at in self.traits.written])

    def read(self) -> list[Tensor]:
        if not self.traits.unread:
            return self.tensors
        names = (name for at, name in enumerate(self.traits.parameters) if at not in self.traits.unread)
        return tensors_in(list(map(self.argument, names)))

    def run_on(self, change: Callable[[Tensor], Any], device: str, **overrides: Any) -> Any:
        """Call it with other tensors in the place of its own, and with any new tensor made on `device`."""
        args = map_tensors(self.args, change)
        kwargs = {name: map_tensors(value, change) for name, value in self.kwargs.items()}
        for name, value in {"device": device, "pin_memory": None, **overrides}.items():
            if name in self.traits.parameters[len(self.args) :]:
                kwargs[name] = value
        return self.operator(*args, **kwargs)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found = []
    for item in value if isinstance(value, list | tuple) else ():
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, list | tuple):
            found += tensors_in(item)
    return found


def map_tensors(value: Any, change: Callable[[Any], Any], kind: Any = Tensor) -> Any:
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, list):
        return [map_tensors(item, change, kind) for item in value]
    if isinstance(value, tuple) and not isinstance(value, torch.Size):
        return tuple([map_tensors(item, change, kind) for item in value])
    return value
