"""A set of files: who binds each name, who calls whom, and what runs in every step."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from torchtwin.diagnosis.source.files import N, SourceFile, file_of
from torchtwin.diagnosis.source.syntax import (
    Comprehension,
    Function,
    Loop,
    Scope,
    ancestors,
    below,
    called,
    class_of,
    dotted,
    headers,
    is_stored,
    last_name,
    loops_around,
    method_on,
    names_in,
    parent,
    position,
    qualified,
    receiver,
    scope_of,
    within,
)

_STEP_METHODS = {"forward", "training_step", "validation_step", "train_step", "compute_loss", "__getitem__"}
_SETS_DEFAULT = re.compile(r"torch\.set_default_(dtype|device|tensor_type)")
_MODEL = re.compile(r"(^|_)(model|net|network)$")
_COMMON_METHODS = frozenset(dir(list) + dir(dict) + dir(str) + ["to", "step", "view", "size", "mean", "sum"])


class _Mentions:
    def __init__(self) -> None:
        self.all: list[Any] = []

    @cached_property
    def reads(self) -> list[ast.expr]:
        return [each for each in self.all if not is_stored(each)]

    @cached_property
    def stores(self) -> list[ast.expr]:
        return sorted(filter(is_stored, self.all), key=position)

    @cached_property
    def method_calls(self) -> dict[str, list[ast.Call]]:
        calls: dict[str, list[ast.Call]] = {}
        for call in filter(None, map(method_on, self.reads)):
            calls.setdefault(called(call), []).append(call)
        return calls


class Project:
    def __init__(self, files: Iterable[SourceFile]) -> None:
        self.files = list(files)
        self._locals: dict[ast.AST, set[str]] = {}
        self.origins: dict[tuple[ast.AST, str], list[ast.AST]] = {}
        """What `flow` has found to go into each variable."""
        self._said: dict[tuple[str, ...], bool] = {}
        self._owners: dict[ast.Name, ast.AST] = {}
        self._callees: dict[ast.Call, list[ast.FunctionDef]] = {}
        self._variables: dict[tuple[ast.AST, str], _Mentions] = defaultdict(_Mentions)
        self._attributes: dict[str, _Mentions] = defaultdict(_Mentions)
        self._functions: dict[str, list[ast.FunctionDef]] = {}
        self._calls: dict[str, list[ast.Call]] = {}
        for name in self.all(ast.Name):
            self._variables[self.owner(name), name.id].all.append(name)
        for attribute in self.all(ast.Attribute):
            self._attributes[attribute.attr].all.append(attribute)
        for function in self.all(ast.FunctionDef):
            self._functions.setdefault(function.name, []).append(function)
        for call in self.all(ast.Call):
            self._calls.setdefault(called(call), []).append(call)
        self.classes = {definition.name: definition for definition in self.all(ast.ClassDef)}

    def all(self, *types: type[N]) -> Iterator[N]:
        for file in self.files:
            yield from file.all(*types)

    @cached_property
    def for_loops(self) -> list[ast.For | Comprehension]:
        return [
            node for file in self.files for node in file.nodes if isinstance(node, ast.For | Comprehension)
        ]

    @cached_property
    def collators(self) -> set[str]:
        """The names that are given as a loader's `collate_fn`."""
        given = (each.value for each in self.all(ast.keyword) if each.arg == "collate_fn")
        return {last_name(part) for value in given for part in below(value, ast.expr)} - {""}

    @cached_property
    def changes_defaults(self) -> bool:
        """PyTorch's default type or device."""
        return any(_SETS_DEFAULT.fullmatch(qualified(each)) for each in self.all(ast.Name, ast.Attribute))

    def says(self, *words: str) -> bool:
        """Whether any of them stands anywhere in its text."""
        if words not in self._said:
            self._said[words] = any(word in file.text for file in self.files for word in words)
        return self._said[words]

    def owner(self, name: ast.Name) -> ast.AST:
        """The comprehension, function or module whose variable it is."""
        if name not in self._owners:
            self._owners[name] = self._find_owner(name)
        return self._owners[name]

    def _find_owner(self, name: ast.Name) -> ast.AST:
        for above in ancestors(name):
            if isinstance(above, Comprehension):
                if name.id in self._bound_in(above) and not within(name, above.generators[0].iter):
                    return above
            elif isinstance(above, Function) and name.id in self._bound_in(above):
                return above
        return file_of(name).tree

    def occurrences(self, node: ast.expr) -> Sequence[ast.expr]:
        """Every mention of a variable; for an attribute, of any attribute of that name."""
        return self._mentions(node).all

    def reads(self, node: ast.expr) -> Sequence[ast.expr]:
        return self._mentions(node).reads

    def stores(self, node: ast.expr) -> Sequence[ast.expr]:
        """In the order of their positions."""
        stored = self._mentions(node).stores
        if isinstance(node, ast.Attribute) and dotted(node.value) == "self":
            own_class = class_of(node)
            return [each for each in stored if class_of(each) is own_class] or stored
        return stored

    def method_calls(self, node: ast.expr) -> Mapping[str, list[ast.Call]]:
        """On a variable, by the method's name."""
        return self._mentions(node).method_calls

    def _mentions(self, node: ast.expr) -> "_Mentions":
        if isinstance(node, ast.Name):
            return self._variables[self.owner(node), node.id]
        return self._attributes[node.attr] if isinstance(node, ast.Attribute) else _Mentions()

    def attributes(self, name: str) -> list[ast.Attribute]:
        return self._attributes[name].all

    def variable(self, scope: ast.AST, name: str) -> list[ast.Name]:
        return self._variables[scope, name].all

    def parameter(self, name: ast.expr) -> ast.arg | None:
        owner = self.owner(name) if isinstance(name, ast.Name) else None
        listed = below(owner.args, ast.arg) if isinstance(owner, Function) else ()
        return next((each for each in listed if each.arg == dotted(name)), None)

    def callees(self, call: ast.Call) -> list[ast.FunctionDef]:
        """The functions of the project that a call may reach, going by its name."""
        if call not in self._callees:
            self._callees[call] = self._find_callees(call) if called(call) in self._functions else []
        return self._callees[call]

    def _find_callees(self, call: ast.Call) -> list[ast.FunctionDef]:
        name, own_class = called(call), class_of(call)
        if qualified(call).partition(".")[0] in ("torch", "numpy", "math", "os", "random"):
            return []
        found = self._functions.get(name, [])
        if (target := receiver(call)) is None:
            found = [each for each in found if not isinstance(parent(each), ast.ClassDef)]
            return [each for each in found if file_of(each) is file_of(call)] or found * bool(qualified(call))
        methods = [each for each in found if isinstance(parent(each), ast.ClassDef)]
        if dotted(target) == "self":
            return [each for each in methods if parent(each) is own_class] or methods
        return [] if name in _COMMON_METHODS or name in ("forward", "__init__") else methods

    def callers(self, function: ast.FunctionDef) -> list[ast.Call]:
        return [call for call in self._calls.get(function.name, []) if function in self.callees(call)]

    def method(self, class_name: str, name: str) -> ast.FunctionDef | None:
        """Inherited ones too, as far as the project holds the bases."""
        lineage = [class_name]
        for each in lineage:
            if definition := self.classes.get(each):
                for statement in definition.body:
                    if isinstance(statement, ast.FunctionDef) and statement.name == name:
                        return statement
                lineage += [base for base in map(last_name, definition.bases) if base not in lineage]
        return None

    def reached_from(self, *nodes: ast.AST) -> list[ast.AST]:
        """The nodes, and every function that they call, however indirectly."""
        found, seen = list(nodes), set(nodes)
        for node in found:
            for call in below(node, ast.Call):
                fresh = [function for function in self.callees(call) if function not in seen]
                seen.update(fresh)
                found += fresh
        return found

    def trains(self, node: ast.AST) -> bool:
        """Whether a backward pass happens somewhere under it."""
        return any(is_backward(call) for each in self.reached_from(node) for call in below(each, ast.Call))

    def in_step(self, node: ast.AST) -> bool:
        """Going by the source alone."""
        loops, functions = self._step_code
        if any(loop in loops for loop in loops_around(node)):
            return True
        scope = scope_of(node)
        return scope in functions or (isinstance(scope, ast.Lambda) and self.in_step(scope))

    @property
    def step_loops(self) -> set[Loop]:
        return self._step_code[0]

    @cached_property
    def _step_code(self) -> tuple[set[Loop], set[ast.AST]]:
        entries: set[ast.AST] = {
            function
            for function in self.all(ast.FunctionDef)
            if "collate" in function.name or (function.name in _STEP_METHODS and _is_torch_method(function))
        }
        marks = [call for call in self.all(ast.Call) if is_backward(call) or _MODEL.search(called(call))]
        marks = [call for call in marks if is_backward(call) or not (self.callees(call) or qualified(call))]
        loops: set[Loop] = set()
        for call in marks:  # It grows: a function that takes a step makes a step of each call of it.
            around, scope = loops_around(call), scope_of(call)
            if around and (is_backward(call) or len(called(call).split("_")) < 2 or self.callees(call)):
                loops.add(around[0])
            elif not around and isinstance(scope, ast.FunctionDef):
                marks += [caller for caller in self.callers(scope) if caller not in marks]
        # A loop of epochs with a step loop in it is no step loop, unless it has a backward pass of its own.
        epochs = {outer for loop in loops for outer in loops_around(loop)}
        own = {loops_around(call)[0] for call in marks if is_backward(call) and loops_around(call)}
        loops -= epochs - own
        return loops, set(self.reached_from(*entries, *loops)) - loops

    def _bound_in(self, scope: Scope | Comprehension) -> set[str]:
        if scope not in self._locals:
            if isinstance(scope, Comprehension):
                bound = names_in(*(target for target, _ in headers(scope)))
            else:
                stored = (name for name in below(scope, ast.Name) if is_stored(name))
                bound = {name.id for name in stored if _binder(name) is scope}
                bound |= {each.arg for each in below(getattr(scope, "args", scope), ast.arg)}
                shared: list[ast.Global | ast.Nonlocal] = [
                    *file_of(scope).all(ast.Global),
                    *file_of(scope).all(ast.Nonlocal),
                ]
                bound -= {name for each in shared if scope_of(each) is scope for name in each.names}
            self._locals[scope] = bound
        return self._locals[scope]


def is_backward(call: ast.Call) -> bool:
    return called(call) in ("backward", "manual_backward") or qualified(call) == "torch.autograd.grad"


def _binder(name: ast.Name) -> ast.AST | None:
    return next((each for each in ancestors(name) if isinstance(each, Scope | ast.comprehension)), None)


def _is_torch_method(function: ast.FunctionDef) -> bool:
    holder = parent(function)
    if not isinstance(holder, ast.ClassDef):
        return False
    return function.name != "__getitem__" or "Data" in holder.name + "".join(map(last_name, holder.bases))
