"""Changes to PyTorch's modules and classes that are all taken back together."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

_ABSENT = object()


class Patches(ExitStack):
    def set(self, owner: object, name: str, value: object) -> None:
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        if before is _ABSENT:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, before)

    def wrap(self, owner: object, name: str, wrap: Callable[[Any], Callable[..., Any]]) -> None:
        original = getattr(owner, name)
        self.set(owner, name, functools.wraps(original)(wrap(original)))


def returning(value: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def stand_in_class(real: type, make: Callable[..., Any]) -> type:
    """Passes for a class that cannot be changed or subclassed, and makes its instances with `make`."""

    class StandIn(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return make(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return subclass is cls or issubclass(subclass, real)

        def __getattr__(cls, name: str) -> Any:
            return getattr(real, name)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is real

        def __hash__(cls) -> int:
            return hash(real)

    return StandIn(real.__name__, (), {"__module__": "torch"})
