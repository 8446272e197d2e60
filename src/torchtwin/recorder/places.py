"""Where an op runs: its modules, labels, source line, phase, thread and stream.

Modules are read off the Python stack, which needs no hook and so cannot change the path that a model takes.
"""

import sys
import threading
from collections import Counter
from types import FrameType
from typing import Any

import torch
from torch.nn import Module

from torchtwin.agent.models import class_name
from torchtwin.agent.sources import owner_of
from torchtwin.recorder.tape import Place
from torchtwin.torch_private.autograd import current_node, in_backward, next_sequence_number, sequence_number
from torchtwin.twin import Interned, Phase, Scope, Source

_MODULE_CALL = Module._wrapped_call_impl.__code__
_COMPILED = Scope("compiled", "torch.compile")
_Origin = tuple[tuple[Scope, ...], Source | None]


class Places:
    def __init__(self) -> None:
        self.roots: list[Module] = []
        self._module_ran = False
        """Since the optimizer's step began."""
        self._modules: dict[int, tuple[Module, Scope]] = {}
        self._owners: dict[int, tuple[Scope, ...]] = {}
        self._root_names: Counter[str] = Counter()
        self._labels: list[tuple[int, Scope]] = []
        self._forward: dict[int, _Origin] = {}
        self._threads = Interned([threading.get_ident()])
        self._streams = Interned([0])
        self._known: dict[Place, Place] = {}

    def enter_label(self, name: str) -> None:
        self._module_ran = self._module_ran and not name.startswith("Optimizer.step")
        self._labels.append((len(self._walk_stack()[0]), Scope("label", name)))

    def exit_label(self) -> None:
        if self._labels:  # or it was opened before the recording began
            self._labels.pop()

    def here(self, stream: Any = None) -> Place:
        nesting, source = self._walk_stack()
        self._module_ran = self._module_ran or bool(nesting)
        node = current_node()
        if node is None:
            # Autograd makes its node just before the operator runs, so this is the node's number.
            self._forward.setdefault(next_sequence_number() - 1, (nesting, source))
            scopes = self._with_labels(nesting)
        else:
            origin, forward_source = self._origin_of(node)
            scopes = (*self._with_labels(()), *origin, Scope("autograd", node.name()))
            scopes += tuple(scope for scope in nesting if scope not in origin)
            source = source if nesting or not forward_source else forward_source
        if stream is None and torch.cuda.is_initialized():
            stream = torch.cuda.current_stream()
        thread = self._threads.number(threading.get_ident())
        place = Place(
            scopes, source, self._phase(), thread, self._streams.number(stream.stream_id if stream else 0)
        )
        return self._known.setdefault(place, place)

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

    def _origin_of(self, node: Any) -> _Origin:
        parameter = getattr(node, "variable", None)
        if isinstance(parameter, torch.Tensor):
            return self._owners.get(id(parameter), ()), None
        return self._forward.get(sequence_number(node), ((), None))

    def _with_labels(self, nesting: tuple[Scope, ...]) -> tuple[Scope, ...]:
        scopes = list(nesting)
        for depth, label in reversed(self._labels):
            if not label.name.startswith("ProfilerStep#"):
                scopes.insert(min(depth, len(nesting)), label)
        return tuple(scopes)

    def _walk_stack(self) -> _Origin:
        """The modules and compiled regions, outermost first, and the innermost line of the user's own."""
        entered: list[Module | None] = []
        own: FrameType | None = None
        library: FrameType | None = None
        frame: FrameType | None = sys._getframe(2)
        while frame is not None:
            code = frame.f_code
            if code is _MODULE_CALL:
                entered.append(frame.f_locals["self"])
            elif code.co_name == "compile_wrapper" and owner_of(code.co_filename) == "torch":
                entered.append(None)
            elif own is None and (owner := owner_of(code.co_filename)) != "torch":
                own, library = (frame, library) if owner == "user" else (None, library or frame)
            frame = frame.f_back
        scopes: list[Scope] = []
        for module in reversed(entered):
            scope = _COMPILED if module is None else self._scope_of(module, scopes)
            if scope not in scopes:
                scopes.append(scope)
        line = own or library
        return tuple(scopes), line and Source(line.f_code.co_filename, line.f_lineno or 0)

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
        self._modules[id(module)] = (module, scope)
        chain = around if scope in around else (*around, scope)
        for parameter in module.parameters(recurse=False):
            self._owners.setdefault(id(parameter), chain)
        for attribute, child in module.named_children():
            if id(child) not in self._modules:
                self._name_tree(child, name if attribute == "_orig_mod" else f"{name}.{attribute}", chain)
