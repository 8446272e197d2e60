"""Patching a module that is slow to import only if the script imports it."""

import importlib.util
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

from torchtwin.launch.torch_hooks import Undo


class LatePatch:
    """Calls `patch` with the module: now if it is loaded, and else once it is."""

    def __init__(self, name: str, patch: Callable[[Any], Undo]) -> None:
        self._name, self._patch = name, patch
        self._unpatch: Undo | None = None
        self._searching = False
        if name in sys.modules:
            self._unpatch = patch(sys.modules[name])
        else:
            sys.meta_path.insert(0, self)

    def undo(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)
        if self._unpatch:
            self._unpatch()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None:
            load = spec.loader.exec_module

            def load_and_patch(module: ModuleType) -> None:
                load(module)
                self._unpatch = self._patch(module)

            spec.loader.exec_module = load_and_patch
        return spec
