"""Running statements as they are added to a script, so that each can be checked before it is kept."""

import re
from functools import reduce
from typing import Any

import torch

from torchtwin.replayer.runtime import equivalents, layouts, loops, operators, values, workspace
from torchtwin.replayer.runtime.workspace import Workspace
from torchtwin.replayer.script import WORKSPACE, Expression, Name, Script, Variable

RUNTIME: dict[str, Any] = {
    "torch": torch,
    "values": values,
    "alias": layouts.alias,
    "operator": operators.operator,
    "generated": loops.generated,
    "equivalent": equivalents.equivalent,
    "placeholder": workspace.placeholder,
}
"""The names that generated code may use."""


class Stage:
    def __init__(self, device: str, *, has_host: bool = False) -> None:
        """`has_host`: the step ran on an accelerator, so its CPU tensors stay on the host."""
        self.has_host = has_host
        self.script, self.device = Script(), torch.device(device)
        self.values: dict[Variable, Any] = {}
        self._names = {**RUNTIME, WORKSPACE: Workspace(device)}
        self._function_names: dict[tuple[str | None, ...], str] = {}
        self._variables = 0

    def variable(self, letter: str, storage: int, *, is_input: bool = False) -> Variable:
        self._variables += 1
        return Variable(f"{letter}{self._variables}", storage, is_input)

    def function(self, finder: str, name: str, overload: str, *more: str | None) -> str:
        """The name under which the script calls an operator."""
        key = (finder, name, overload, *more)
        if key not in self._function_names:
            words = f"{name.removeprefix('aten::')}_{overload or 'op'}"
            short = re.sub(r"\W+|__+", "_", words, flags=re.ASCII).strip("_")[:80]
            short += f"_{len(self._function_names)}" if short in self._names else ""
            short = short if short[:1].isalpha() else f"op_{short}"
            self.script.functions[short] = Expression(finder, key[1:] if overload or more else (name,))
            self._names[short] = self.evaluate(self.script.functions[short])
            self._function_names[key] = short
        return self._function_names[key]

    def kernel(self, nests: tuple[Any, ...]) -> str:
        """The name under which the script calls a generated kernel."""
        name = f"kernel_{len(self.script.functions)}"
        self.script.functions[name] = Expression("generated", (nests,))
        self._names[name] = loops.generated(nests)
        return name

    def evaluate(self, value: Any) -> Any:
        if isinstance(value, Variable):
            return self.values[value]
        if isinstance(value, Expression):
            kwargs = {key: self.evaluate(item) for key, item in value.kwargs.items()}
            return self._look_up(value.function)(*map(self.evaluate, value.args), **kwargs)
        if isinstance(value, Name):
            return self._look_up(value.text)
        return list(map(self.evaluate, value)) if isinstance(value, list) else value

    def _look_up(self, dotted: str) -> Any:
        first, *rest = dotted.split(".")
        return reduce(getattr, rest, self._names[first])
