"""Changes to modules and classes that can be taken back."""

import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import ModuleType
from typing import Any

Function = Callable[..., Any]
Undo = Callable[[], None]
_ABSENT = object()


def replace(owner: object, name: str, wrap: Callable[[Any], Callable[..., Any]]) -> Undo:
    """Put `wrap(original)` in the place of a function."""
    original = getattr(owner, name)
    replacement = functools.wraps(original)(wrap(original))
    # A class may hold it in a descriptor, without which a method that is written in C++ is not given `self`.
    stored = vars(owner).get(name, original) if isinstance(owner, type) else original
    setattr(owner, name, replacement)

    def undo() -> None:
        # If someone has wrapped ours since, ours has to stay under theirs.
        if getattr(owner, name) is replacement:
            setattr(owner, name, stored)

    return undo


class Patches(ExitStack):
    def set(self, owner: object, name: str, value: object) -> None:
        self._restore_later(owner, name)
        setattr(owner, name, value)

    def wrap(self, owner: object, name: str, wrap: Callable[[Any], Function]) -> None:
        """Put `wrap(original)` in the place of a function."""
        self._restore_later(owner, name)
        replace(owner, name, wrap)

    def wrap_everywhere(self, module: object, name: str, wrap: Callable[[Any], Function]) -> None:
        """As `wrap`, and also in the modules that have already imported it by its name."""
        original = getattr(module, name)
        self.wrap(module, name, wrap)
        for other in list(sys.modules.values()):
            if isinstance(other, ModuleType) and vars(other).get(name) is original:
                self.set(other, name, getattr(module, name))

    def set_variables(self, variables: dict[str, str]) -> None:
        for name, value in variables.items():
            if name in os.environ:
                self.callback(os.environ.__setitem__, name, os.environ[name])
            else:
                self.callback(os.environ.pop, name, None)
            os.environ[name] = value

    def when_imported(self, name: str, patch: Callable[[Any], None]) -> None:
        """Call `patch` with a module that is slow to import: now if it is loaded, and else once it is."""
        if getattr(spec := getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
            _after_loading(spec, lambda: patch(sys.modules[name]) if name in sys.modules else None)
        elif name in sys.modules:
            patch(sys.modules[name])
        else:
            finder = _Finder(name, patch)
            sys.meta_path.insert(0, finder)
            self.callback(finder.remove)

    def _restore_later(self, owner: object, name: str) -> None:
        before = vars(owner).get(name, _ABSENT)
        if before is _ABSENT:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, before)


def returning(value: object) -> Function:
    return lambda *args, **kwargs: value


def _after_loading(spec: Any, then: Callable[[], object]) -> None:
    """For a module that is half loaded, such as the one whose `import torch` has started us."""
    base: Any = type(spec)

    def set_attribute(spec: Any, name: str, value: object) -> None:
        base.__setattr__(spec, name, value)
        if name == "_initializing" and not value:
            spec.__class__ = base
            then()

    spec.__class__ = type(base.__name__, (base,), {"__setattr__": set_attribute})


class _Finder:
    def __init__(self, name: str, patch: Callable[[Any], None]) -> None:
        self._name, self._patch = name, patch
        self._searching = False

    def remove(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            # Libraries look for a module without importing it, so this stays in place until it really loads.
            def load_and_patch(module: ModuleType) -> None:
                load(module)
                if module.__name__ == name and self in sys.meta_path:  # a loader may serve many modules
                    self.remove()
                    self._patch(module)

            spec.loader.exec_module = load_and_patch
        return spec
