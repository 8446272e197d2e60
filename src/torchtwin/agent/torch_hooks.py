"""The places where PyTorch lets us see module calls and optimizers. Each can be undone."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torchtwin.patches import Patches, Undo, replace
from torchtwin.torch_private.autograd import hide_from_compiler, in_backward
from torchtwin.torch_private.compiler.frames import is_compiling


def in_cuda_graph() -> bool:
    """Whether work is being captured into a graph, where it does not run and nothing may wait for it."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def gpu_in_use() -> int | None:
    """The one that holds most of the script's memory.

    It need not be the current one, and PyTorch may start CUDA for a job that never leaves the CPU.
    """
    if not torch.cuda.is_initialized():
        return None
    fullest = max(range(torch.cuda.device_count()), key=torch.cuda.memory_reserved)
    return fullest if torch.cuda.memory_reserved(fullest) else None


def tensors_in(value: object, depth: int = 3) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, tuple | list | Mapping):
        for item in islice(value.values() if isinstance(value, Mapping) else value, 1024):
            yield from tensors_in(item, depth - 1)


class ModuleCalls:
    """`called(module, inputs, caller)` before each call of an outermost module, and of any that `wanted` picks.

    It may give a function to be called with the result. Forward hooks would be copied and pickled with a module,
    and turn fused fast paths off.
    """

    def __init__(self, called: Callable[..., Any], wanted: Callable[[Module], bool] | None) -> None:
        self._called, self._wanted, self._running = called, wanted, threading.local()
        self.chosen = weakref.WeakValueDictionary[int, Module]()
        """By identity: those that `watch_chosen` watches."""
        self._undos: list[Undo] = []
        self._traced = weakref.WeakValueDictionary[int, Module]()
        """Those inside compiled graphs. Touching one would have its graph compiled again."""
        self.watches_all = self._is_open = False
        self.watch_all()

    @property
    def outermost(self) -> Module | None:
        return getattr(self._running, "outermost", None)

    def watch_all(self) -> None:
        """That slows every call, so it is not for the steps that are timed."""

        def wrap(call: Callable[..., Any]) -> Callable[..., Any]:
            def watched(module: Module, /, *args: Any, **kwargs: Any) -> Any:
                if is_compiling() or not self.watches_all:
                    return call(module, *args, **kwargs)
                return self._run(module, partial(call, module), args, kwargs)

            return watched

        self.close()
        self._undos, self.watches_all = [replace(Module, "__call__", wrap)], True

    def watch_chosen(self) -> None:
        self.close()
        self._undos = [
            self._watch_one(each) for each in list(self.chosen.values()) if id(each) not in self._traced
        ]
        self._is_open = True

    def close(self) -> None:
        self.watches_all = self._is_open = False
        while self._undos:
            self._undos.pop()()

    def calling(self, module: Module, graph: Callable[..., Any]) -> Callable[..., Any]:
        """A compiled graph that was traced through a module stands for a call of it."""
        reference, self._traced[id(module)] = weakref.ref(module), module

        def watched(*args: Any) -> Any:
            is_watched = self.watches_all or (self._is_open and id(reference()) in self.chosen)
            if not is_watched or self.outermost is not None or (traced := reference()) is None:
                return graph(*args)
            inputs = [each for each in args if not isinstance(each, torch.nn.Parameter)]
            return self._run(traced, lambda *_: graph(*args), inputs, {})

        return watched

    def _watch_one(self, module: Module) -> Undo:
        """Through the slot of `Module.compile`, which is neither copied nor pickled. It keeps nothing alive."""
        reference: Any = weakref.ref(module)
        compiled = vars(module).get("_compiled_call_impl")

        def watched(*args: Any, **kwargs: Any) -> Any:
            call = compiled or reference()._call_impl
            return call(*args, **kwargs) if is_compiling() else self._run(reference(), call, args, kwargs)

        def undo() -> None:
            if reference() is not None and vars(reference()).get("_compiled_call_impl") is watched:
                vars(reference())["_compiled_call_impl"] = compiled

        vars(module)["_compiled_call_impl"] = watched
        return undo

    def _run(self, module: Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        outer = self.outermost
        # The watch may change while a call is under way, which then comes here twice.
        if module is getattr(self._running, "latest", None) or not (
            outer is None or (self._wanted and self._wanted(module))
        ):
            return call(*args, **kwargs)
        caller = sys._getframe(2)
        while caller.f_back and caller.f_code.co_name in ("_wrapped_call_impl", "__call__", "watched"):
            caller = caller.f_back
        returned = self._called(module, (args, kwargs), caller)
        self._running.outermost, self._running.latest = module if outer is None else outer, module
        try:
            result = call(*args, **kwargs)
        finally:
            self._running.outermost, self._running.latest = outer, None
        if returned:
            returned(result)
        return result


def watch_new_optimizers(created: Callable[[Optimizer], None]) -> Undo:
    def wrap(initialise: Callable[..., None]) -> Callable[..., None]:
        def watched(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
            initialise(optimizer, *args, **kwargs)
            created(optimizer)

        return watched

    return replace(Optimizer, "__init__", wrap)


class OptimizerSteps:
    """`stepped` gets the outermost optimizer and those that it wraps. `skipped`: a GradScaler overflowed."""

    def __init__(
        self,
        backward: Callable[[], None],
        stepped: Callable[[list[Optimizer]], None],
        skipped: Callable[[], None],
    ) -> None:
        self._backward, self._stepped, self._skipped = backward, stepped, skipped
        self._depth = self._finished = 0
        self._nested: list[Optimizer] = []
        self._active, self._in_hook, patches = True, False, Patches()
        self._undos: list[Undo] = [
            register_optimizer_step_pre_hook(self._before).remove,
            register_optimizer_step_post_hook(self._after).remove,
            replace(torch.amp.grad_scaler.GradScaler, "step", self._watch_scaler),
            replace(torch.autograd, "_engine_run_backward", self._watch_backward),
            patches.close,
        ]
        patches.when_imported("deepspeed.runtime.engine", partial(self._watch_deepspeed, patches))

    def undo(self) -> None:
        self._active = False
        # A hook cannot be removed while PyTorch iterates over them. It stays, idle, until the next undo.
        while self._undos and not self._in_hook:
            self._undos.pop()()

    def _before(self, optimizer: Optimizer, *_: object) -> None:
        if not is_compiling() and self._active:
            self._depth += 1
            self._nested.append(optimizer)

    def _after(self, *_: object) -> None:
        if is_compiling() or not self._active or not self._depth:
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
            if self._active and not in_backward() and not is_compiling():
                self._backward()
            result = run(*args, **kwargs)
            if self._active and self._nested and not self._depth and not in_backward():
                self._report()
            return result

        return watched

    def _watch_deepspeed(self, patches: Patches, engine: Any) -> None:
        """ZeRO steps the optimizer once for each group or slice of the weights, or not at all on an overflow."""

        def wrap(update: Callable[..., Any]) -> Callable[..., Any]:
            def watched(*args: Any, **kwargs: Any) -> Any:
                self._depth += 1
                try:
                    result = update(*args, **kwargs)
                finally:
                    self._depth -= 1
                if self._active and not self._depth:
                    (self._report if self._nested else self._skipped)()
                return result

            return watched

        if hasattr(engine.DeepSpeedEngine, "_take_model_step"):
            patches.callback(replace(engine.DeepSpeedEngine, "_take_model_step", wrap))

    def _watch_scaler(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            finished = self._finished
            result = step(*args, **kwargs)
            if not is_compiling() and self._active and self._finished == finished:
                self._skipped()
            return result

        return watched


for _hook in (OptimizerSteps._before, OptimizerSteps._after):
    hide_from_compiler(_hook)
