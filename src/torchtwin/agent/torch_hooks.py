"""The places where PyTorch lets us see module calls and optimizers. Each can be undone."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

Undo = Callable[[], None]


def replace(owner: object, name: str, wrap: Callable[[Any], Callable[..., Any]]) -> Undo:
    """Put `wrap(original)` in the place of a function."""
    original = getattr(owner, name)
    replacement = functools.wraps(original)(wrap(original))
    setattr(owner, name, replacement)

    def undo() -> None:
        # If someone has wrapped ours since, ours has to stay under theirs.
        if getattr(owner, name) is replacement:
            setattr(owner, name, original)

    return undo


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_cuda_graph() -> bool:
    """Whether work is being captured into a graph, where it does not run and nothing may wait for it."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def watch_all_modules(called: Callable[[Module, Module | None], None]) -> Undo:
    """`called(module, outermost)` before every module call. It slows them all, so it is for warm-up."""
    running = threading.local()

    def wrap(call: Callable[..., Any]) -> Callable[..., Any]:
        def watched(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return call(module, *args, **kwargs)
            outermost = getattr(running, "outermost", None)
            called(module, outermost)
            running.outermost = module if outermost is None else outermost
            try:
                return call(module, *args, **kwargs)
            finally:
                running.outermost = outermost

        return watched

    return replace(Module, "__call__", wrap)


def watch_module(module: Module, called: Callable[[tuple[Any, ...], dict[str, Any]], None]) -> Undo:
    """`called(args, kwargs)` before each call of one module.

    A forward hook would be copied and pickled with the module, and turns off fused fast paths. The slot that
    `Module.compile` uses does neither.
    """
    attributes = vars(module)
    previous = attributes.get("_compiled_call_impl")
    active = True

    def watched(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and active:
            called(args, kwargs)
        return (previous or module._call_impl)(*args, **kwargs)

    def undo() -> None:
        nonlocal active
        active = False
        if attributes.get("_compiled_call_impl") is watched:
            attributes["_compiled_call_impl"] = previous

    attributes["_compiled_call_impl"] = watched
    return undo


def watch_new_optimizers(created: Callable[[Optimizer], None]) -> Undo:
    def wrap(initialise: Callable[..., None]) -> Callable[..., None]:
        def watched(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
            initialise(optimizer, *args, **kwargs)
            created(optimizer)

        return watched

    return replace(Optimizer, "__init__", wrap)


class OptimizerSteps:
    """`stepped` gets the outermost optimizer and those that it wraps. `skipped`: a GradScaler overflowed."""

    def __init__(self, stepped: Callable[[list[Optimizer]], None], skipped: Callable[[], None]) -> None:
        self._stepped, self._skipped = stepped, skipped
        self._depth = self._finished = 0
        self._nested: list[Optimizer] = []
        self._active, self._in_hook = True, False
        self._undos: list[Undo] = [
            register_optimizer_step_pre_hook(self._before).remove,
            register_optimizer_step_post_hook(self._after).remove,
            replace(torch.amp.grad_scaler.GradScaler, "step", self._watch_scaler),
            replace(torch.autograd, "_engine_run_backward", self._watch_backward),
        ]

    def undo(self) -> None:
        self._active = False
        # A hook cannot be removed while PyTorch iterates over them. It stays, idle, until the next undo.
        while self._undos and not self._in_hook:
            self._undos.pop()()

    def _before(self, optimizer: Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling() and self._active:
            self._depth += 1
            self._nested.append(optimizer)

    def _after(self, *_: object) -> None:
        if torch.compiler.is_compiling() or not self._active or not self._depth:
            return
        self._depth -= 1
        self._finished += 1
        if not self._depth and not in_backward():
            self._in_hook = True
            try:
                self._report()
            finally:
                self._in_hook = False

    def _report(self) -> None:
        optimizers, self._nested = self._nested, []
        self._stepped(optimizers)

    def _watch_backward(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """Optimizers that step inside the backward pass are reported after it: it resets thread state."""

        def watched(*args: Any, **kwargs: Any) -> Any:
            result = run(*args, **kwargs)
            if self._active and self._nested and not self._depth and not in_backward():
                self._report()
            return result

        return watched

    def _watch_scaler(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            finished = self._finished
            result = step(*args, **kwargs)
            if not torch.compiler.is_compiling() and self._active and self._finished == finished:
                self._skipped()
            return result

        return watched
