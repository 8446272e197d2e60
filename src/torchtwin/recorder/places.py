"""Where an op runs: its modules, labels, source line, phase, thread and stream.

Modules are read off the Python stack, which needs no hook and so cannot change the path that a model takes.
"""

import sys
import threading
from collections import Counter
from functools import cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from torchtwin.agent.eager import is_forced_eager
from torchtwin.agent.models import class_name
from torchtwin.agent.sources import owner_of
from torchtwin.recorder.compiled import COMPILED, module_scopes, source_of
from torchtwin.recorder.tape import Place
from torchtwin.torch_private.autograd import (
    autograd_role,
    current_node,
    in_backward,
    may_have_role,
    next_sequence_number,
    sequence_number,
)
from torchtwin.torch_private.compiler.marks import Marks, in_cuda_graph, marks_in
from torchtwin.twin import Interned, Phase, Scope, Source

_MODULE_CALL = Module._wrapped_call_impl.__code__


class _Stack(NamedTuple):
    nesting: tuple[Scope, ...] = ()
    """The modules and compiled regions, outermost first."""
    source: Source | None = None
    depths: dict[str, int] = {}  # noqa: RUF012
    """How much of the nesting lies outside the innermost frame of each `autograd_role`."""
    marks: Marks | None = None
    """Of the compiled graph that is running."""
    is_graphed: bool = False
    is_updating: bool = False

    def outside(self, kind: str) -> tuple[Scope, ...]:
        return self.nesting[: self.depths.get(kind)]


_NO_STACK = _Stack()


class _Role(NamedTuple):
    """What the frames of one function can say about an op's place."""

    owner: str
    is_special: bool = False


_PASSED_OVER = _Role("torch")


class Places:
    prefers_libraries = False
    """An op's line is then the innermost outside PyTorch, though the user's own code has called it."""

    def __init__(self) -> None:
        self.roots: list[Module] = []
        self._module_ran = False
        """Since the optimizer's step began."""
        self._modules: dict[int, tuple[Module, Scope]] = {}
        self._by_scope: dict[Scope, Module] = {}
        self._owners: dict[int, tuple[Scope, ...]] = {}
        self._root_names: Counter[str] = Counter()
        self._labels: list[tuple[int, Scope]] = []
        self._forward: dict[int, _Stack] = {}
        self._callers: dict[Scope, tuple[Scope, ...]] = {}
        """What each module last ran inside, in a forward pass."""
        self._threads = Interned([threading.get_ident()])
        self._streams, self._graphs = Interned([0]), Interned[int]()
        self._known: dict[Place, Place] = {}
        self._roles: dict[int, tuple[CodeType, _Role]] = {}
        self._stacks: dict[tuple[object, ...], _Stack] = {}
        self._called_last: _Stack | None = None

    def enter_label(self, name: str) -> None:
        self._module_ran = self._module_ran and not name.startswith("Optimizer.step")
        self._labels.append((len(self._walk_stack()[0]), Scope("label", name)))

    def exit_label(self) -> None:
        if self._labels:  # or it was opened before the recording began
            self._labels.pop()

    def here(self, stream: Any = None) -> Place:
        stack = self._walk_stack()
        nesting, source = stack.nesting, stack.source
        self._module_ran = self._module_ran or bool(nesting)
        node = current_node()
        if node is None:
            if stack is not self._called_last:
                self._callers.update((scope, nesting[:depth]) for depth, scope in enumerate(nesting))
                self._called_last = stack
            self._note_node(stack)
            scopes = self._with_labels(nesting)
        else:
            made_at = self._origin_of(node)
            origin = self._owner_in_backward(stack, made_at)
            inside = tuple(scope for scope in nesting if scope not in origin) if nesting else ()
            scopes = (*self._with_labels(()), *origin, _node_scope(node.name()), *inside)
            source = source if nesting or "recompute" in stack.depths else made_at.source or source
            if torch.is_grad_enabled():  # What is recomputed may get a backward pass of its own.
                self._note_node(_Stack((*origin, *inside), source))
        if marks := stack.marks:
            traced = marks.origins[marks.at]
            graph = Scope("cuda_graph", f"graph {self._graphs.number(marks.number)}")
            scopes += (*[graph] * stack.is_graphed, COMPILED, *module_scopes(traced, scopes))
            source = source_of(traced) or source
        if stream is None and torch.cuda.is_initialized():
            stream = torch.cuda.current_stream()
        thread = self._threads.number(threading.get_ident())
        place = Place(
            scopes,
            source,
            Phase.OPTIMIZER if stack.is_updating else self._phase(),
            thread,
            self._streams.number(stream.stream_id if stream else 0),
        )
        return self._known.setdefault(place, place)

    def replayed(
        self, place: Place, captured: "Places", main_stream: int, here: Place, graph: Scope
    ) -> Place:
        """Of an op that was `captured` at `place` into a CUDA graph, which is now replayed `here`."""
        scopes = [*here.scopes, graph]
        for scope in place.scopes:
            module = captured._by_scope.get(scope)
            if (own := scope if module is None else self._scope_of(module, scopes)) not in scopes:
                scopes.append(own)
        side_stream = captured._streams.values[place.stream]
        stream = here.stream if place.stream == main_stream else self._streams.number(side_stream)
        return Place(tuple(scopes), place.source, here.phase or place.phase, here.thread, stream)

    def _phase(self) -> Phase:
        if in_backward():
            return Phase.BACKWARD
        for _, label in self._labels:
            if label.name.startswith("enumerate(DataLoader)"):
                return Phase.LOADING
            if label.name.lower().replace("_", " ").split()[-1:] == ["backward"]:
                return Phase.BACKWARD
            # A closure runs the forward pass inside the optimizer's step, with gradients on.
            if label.name.startswith("Optimizer.") and not (torch.is_grad_enabled() and self._module_ran):
                return Phase.OPTIMIZER
            if label.name.lower().replace("_", " ") in ("optimizer", "optimizer step"):
                return Phase.OPTIMIZER
        return Phase.FORWARD

    def _note_node(self, stack: _Stack) -> None:
        """Autograd makes its node just before the operator runs, or before a `Function` calls any module."""
        if "function" in stack.depths and not torch.is_grad_enabled():
            stack = stack._replace(nesting=stack.outside("function"))
        self._forward.setdefault(next_sequence_number() - 1, stack)

    def _origin_of(self, node: Any) -> _Stack:
        parameter = getattr(node, "variable", None)
        if isinstance(parameter, torch.Tensor):
            return _Stack(self._owners.get(id(parameter), ()))
        return self._forward.get(sequence_number(node), _NO_STACK)

    def _owner_in_backward(self, stack: _Stack, made_at: _Stack) -> tuple[Scope, ...]:
        """What is recomputed belongs where it first ran, and not to the module whose node asked for it."""
        if not stack.nesting and "recompute" not in stack.depths:
            return made_at.nesting
        called = stack.nesting[stack.depths.get("backward", 0) :]
        module = next((scope for scope in called if scope.kind == "module"), None)
        if module in made_at.nesting:
            return made_at.nesting[: made_at.nesting.index(module)]
        if module in self._callers:
            return self._callers[module]
        return made_at.outside("checkpoint") if "recompute" in stack.depths else made_at.nesting

    def _with_labels(self, nesting: tuple[Scope, ...]) -> tuple[Scope, ...]:
        if not self._labels:
            return nesting
        scopes = list(nesting)
        for depth, label in reversed(self._labels):
            if not label.name.startswith("ProfilerStep#"):
                scopes.insert(min(depth, len(nesting)), label)
        return tuple(scopes)

    def _walk_stack(self) -> _Stack:
        """The modules and compiled regions, outermost first, and the innermost line of the user's own."""
        entered: list[Module | str | None] = []
        own: FrameType | None = None
        library: FrameType | None = None
        marks, is_graphed, is_updating = None, False, False
        frame: FrameType | None = sys._getframe(2)
        while frame is not None:
            code = frame.f_code
            _, role = self._roles.get(id(code)) or self._roles.setdefault(id(code), (code, _role_of(frame)))
            if role.is_special:
                if code.co_name == "compile_wrapper" and role.owner == "torch":
                    entered += [None] * is_forced_eager()
                elif found := marks_in(frame):
                    marks, role = marks or found, _PASSED_OVER
                elif in_cuda_graph(frame):
                    is_graphed = True
                is_updating = is_updating or (code.co_name == "step" and _is_wrapped_update(frame))
                if name := autograd_role(frame):
                    entered.append(name)
            elif code is _MODULE_CALL:
                entered.append(frame.f_locals["self"])
            if own is None and role.owner != "torch":
                own, library = (frame, library) if role.owner == "user" else (None, library or frame)
            frame = frame.f_back
        line = (library or own) if self.prefers_libraries else (own or library)
        place = (line.f_code.co_filename, line.f_lineno or 0) if line else None
        # Modules and marks are kept alive, here or in `_modules`, so their ids stay theirs.
        key = (place, id(marks), is_graphed, is_updating, *map(id, entered))
        if (stack := self._stacks.get(key)) is None:
            scopes, depths = self._scopes_of(entered)
            source = Source(*place) if place else None
            stack = self._stacks[key] = _Stack(scopes, source, depths, marks, is_graphed, is_updating)
        return stack

    def _scopes_of(self, entered: list[Module | str | None]) -> tuple[tuple[Scope, ...], dict[str, int]]:
        scopes: list[Scope] = []
        depths: dict[str, int] = {}
        for module in reversed(entered):
            if isinstance(module, str):
                depths[module] = len(scopes)
                continue
            scope = COMPILED if module is None else self._scope_of(module, scopes)
            if scope not in scopes:
                scopes.append(scope)
        return tuple(scopes), depths

    def _scope_of(self, module: Module, around: list[Scope]) -> Scope:
        if id(module) not in self._modules:
            parents = [scope.name for scope in around if scope.kind == "module"]
            name = ".".join([*parents[-1:], class_name(module)])
            if not parents and any(True for _ in module.parameters()):
                self._root_names[name] += 1
                name += f"#{self._root_names[name]}" if self._root_names[name] > 1 else ""
            self.roots.append(module)
            self._name_tree(module, name, tuple(around))
        return self._modules[id(module)][1]

    def _name_tree(self, module: Module, name: str, around: tuple[Scope, ...]) -> None:
        scope = Scope("module", name, type=class_name(module))
        self._modules[id(module)], self._by_scope[scope] = (module, scope), module
        chain = around if scope in around else (*around, scope)
        for parameter in module.parameters(recurse=False):
            self._owners.setdefault(id(parameter), chain)
        for attribute, child in module.named_children():
            if id(child) not in self._modules:
                self._name_tree(child, name if attribute == "_orig_mod" else f"{name}.{attribute}", chain)


def _role_of(frame: FrameType) -> _Role:
    code = frame.f_code
    is_compiled = code.co_name == "compile_wrapper" or marks_in(frame) or in_cuda_graph(frame)
    return _Role(
        owner_of(code.co_filename), bool(is_compiled or code.co_name == "step" or may_have_role(code))
    )


@cache
def _node_scope(name: str) -> Scope:
    return Scope("autograd", name)


def _is_wrapped_update(frame: FrameType) -> bool:
    """These libraries' optimizers clip, cast and gather round PyTorch's, under no label."""
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package in ("deepspeed", "megatron") and "Optimizer" in frame.f_code.co_qualname
