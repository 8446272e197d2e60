"""Finding where one step of a running script ends and the next begins.

In training that is after the optimizers have stepped. Otherwise it is at each call of a repeated outermost
module. A script may evaluate before it trains, so module calls count only until an optimizer steps.
"""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.nn import Module
from torch.optim import Optimizer

from torchtwin.agent import DEFAULT_SKIP, torch_hooks

ON_OPTIMIZER = "optimizer"

Shapes = tuple[tuple[int, ...], ...]

_MOST_SHAPES = 1024
_PATIENCE = 8
"""Steps of one optimizer after which another that has never stepped is taken to be unused."""
_TRAINING_WORDS = (b"optim.", b"optim import", b"Trainer(", b".fit(")
_IN_A_GRAPH = (
    "the script runs its step as a CUDA graph, which calls no operators and so cannot be recorded. "
    "Turn CUDA graphs off for this run."
)


class StepListener(Protocol):
    def boundary(self, completed: int) -> None:
        """`completed` steps are over and the next begins. First called with `skip` at the latest.

        The same number comes again when a step did not count, because a GradScaler skipped its update.
        """

    def restart(self) -> None:
        """The steps so far were module calls before training began. Forget them: counting starts again."""


class StepFinder:
    def __init__(
        self,
        listener: StepListener,
        skip: int = DEFAULT_SKIP,
        step_on: str | None = None,
        give_up: Callable[[str], None] = lambda reason: None,
    ) -> None:
        """`give_up` is told why, once it is clear that the script's steps cannot be seen."""
        self._give_up = give_up
        self.completed = 0
        self.input_shapes: Shapes = ()
        """What the outermost modules were given in the step that has just ended."""
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._listener, self._skip, self._step_on = listener, skip, step_on
        self._anchor_name: str | None = None
        self._training = False
        self._began = False
        self._calls: Counter[int] = Counter()
        self._names: dict[int, str] = {}
        self._outermost = weakref.WeakValueDictionary[int, Module]()
        self._shapes: list[tuple[int, ...]] = []
        self._submodules: dict[int, Module | None] = {}
        self._cycle: Counter[int] = Counter()
        self._unused: set[int] = set()
        self._ever_stepped: set[int] = set()
        self._module_undos = [torch_hooks.watch_all_modules(self._module_called)]
        self._undos = [
            torch_hooks.watch_new_optimizers(self._optimizer_created),
            torch_hooks.OptimizerSteps(self._optimizers_stepped, self._update_skipped).undo,
        ]

    def close(self) -> None:
        self._unwatch_modules()
        for undo in self._undos:
            undo()

    @property
    def rule(self) -> str | None:
        """What a step is in this script, in words. None until that is known."""
        if self._training:
            return "an optimizer step" if len(self._ever_stepped) == 1 else "a round of all the optimizers"
        return self._anchor_name and f"a call of {self._anchor_name}"

    @property
    def counts_module_calls(self) -> bool:
        return self._anchor_name is not None

    @property
    def may_train_later(self) -> bool:
        """Whether the module calls that count as steps now could be an evaluation before training."""
        if self._training or self._step_on:
            return False
        with suppress(OSError, AttributeError, TypeError):
            source = Path(sys.modules["__main__"].__file__).read_bytes()  # type: ignore[arg-type]
            return bool(self.optimizers) or any(word in source for word in _TRAINING_WORDS)
        return bool(self.optimizers)

    @property
    def saw_anything(self) -> bool:
        return bool(self._names or self._cycle or self.rule)

    def notes_on_rarer_work(self, module_classes: Collection[str]) -> list[str]:
        """Of models that ran before a step was found and are not among its modules, as an encoder is not."""
        models = (class_name(module) for module in self._outermost.values() if _has_parameters(module))
        absent = [name for name in models if name not in module_classes]
        if not absent or not self.counts_module_calls or self._step_on:
            return []
        return [
            f"A step is {self.rule}. {absent[0]} runs less often, so its work is not in the twin. If it runs "
            f"once for each request, --step-on {absent[0]} records a whole one."
        ]

    def explain_shortage(self, needed: int) -> str:
        """Why fewer than `needed` steps were found, and what to do."""
        if self.rule:
            advice = "Let it run longer" + (", or lower --skip." if self._skip else ".")
            found = f"{self.completed} whole step{'' if self.completed == 1 else 's'}"
            return f"the script ended after {found} (each {self.rule}), but {needed} are needed. {advice}"
        seen = ", ".join(f"{self._names[key]} ({count}×)" for key, count in self._calls.most_common(5))
        called = f"The outermost modules called were: {seen}." if seen else "It called no module."
        if self._step_on not in (None, ON_OPTIMIZER):
            return (
                f"no module named {self._step_on!r} was called. {called} "
                "Give --step-on a class name, or a dotted path inside an outermost module."
            )
        return (
            f"no step was found: no optimizer stepped, and no module with parameters was called over "
            f"{self._skip} times. {called} Let the script run longer, lower --skip, name a module with "
            "--step-on, or mark the steps yourself with torchtwin.record()."
        )

    def _module_called(self, module: Module, outermost: Module | None) -> None:
        if torch.utils.data.get_worker_info() is not None or self.rule:
            return
        if outermost is None:
            self._calls[id(module)] += 1
            self._names[id(module)] = class_name(module)
            self._outermost[id(module)] = module
        if self._step_on not in (None, ON_OPTIMIZER):
            if self._is_named(module, module if outermost is None else outermost):
                self._anchor_on(module, 0)
        elif outermost is not None:
            return
        elif self._step_on == ON_OPTIMIZER or (self.optimizers and torch.is_grad_enabled()):
            if self.optimizers and not self._began:
                self._reach(0)
        elif self._calls[id(module)] > self._skip and _has_parameters(module):
            self._anchor_on(module, self._calls[id(module)] - 1)

    def _is_named(self, module: Module, outermost: Module) -> bool:
        name, kind = self._step_on or "", type(module)
        if name in (kind.__name__, f"{kind.__module__}.{kind.__qualname__}"):
            return True
        if id(outermost) not in self._submodules:
            root = class_name(outermost)
            paths = (
                (f".{root}.{path}".replace("._orig_mod", ""), inner)
                for path, inner in outermost.named_modules()
            )
            matches = sorted(
                (pair for pair in paths if pair[0].endswith(f".{name}")), key=lambda p: len(p[0])
            )
            self._submodules[id(outermost)] = matches[0][1] if matches else None
        return self._submodules[id(outermost)] is module

    def _anchor_on(self, module: Module, completed: int) -> None:
        self._unwatch_modules()
        self._anchor_name = class_name(module)
        # The call that is under way reaches the new watcher too.
        self.completed = completed - 1
        self._module_undos = [torch_hooks.watch_module(module, self._anchor_called)]

    def _anchor_called(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch_hooks.in_backward():
            self._reach(self.completed + 1)
            self._note_inputs(args, kwargs)

    def _note_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if len(self._shapes) < _MOST_SHAPES:
            self._shapes.extend(_shapes_in((args, kwargs), depth=3))

    def _optimizer_created(self, optimizer: Optimizer) -> None:
        own = _parameter_ids(optimizer)
        # A new optimizer of the same parameters replaces the old one.
        self._unused.update(id(old) for old in self.optimizers if _parameter_ids(old) <= own)
        self._unused.discard(id(optimizer))
        self.optimizers.add(optimizer)

    def _optimizers_stepped(self, optimizers: list[Optimizer]) -> None:
        self.optimizers.update(optimizers)
        if self._step_on not in (None, ON_OPTIMIZER):
            return
        if not self._training:
            self._training = True
            self._unwatch_modules()
            models = [module for module in self._outermost.values() if _has_parameters(module)]
            self._module_undos = [torch_hooks.watch_module(model, self._note_inputs) for model in models]
            if self._anchor_name:
                self._listener.restart()
                self.completed, self._anchor_name = 0, None
        keys = set(map(id, optimizers))
        self._ever_stepped |= keys
        self._unused -= keys
        self._cycle.update(keys)
        awaited = {id(optimizer) for optimizer in self.optimizers} - self._unused - set(self._cycle)
        patience = _PATIENCE * (4 if awaited & self._ever_stepped else 1)
        if awaited and max(self._cycle.values()) < patience:
            return
        self._unused |= awaited
        self._cycle.clear()
        self._reach(max(self.completed + 1, min(self._skip, patience) if awaited else 0))

    def _update_skipped(self) -> None:
        if self._step_on in (None, ON_OPTIMIZER) and self._began and not self._anchor_name:
            self._cycle.clear()
            self._reach(self.completed)

    def _reach(self, completed: int) -> None:
        if torch_hooks.in_cuda_graph():
            if not self.may_train_later:
                self._give_up(_IN_A_GRAPH)
            return
        self.completed, self._began = completed, True
        self.input_shapes, self._shapes = tuple(self._shapes), []
        if torch.utils.data.get_worker_info() is None:
            self._listener.boundary(completed)

    def _unwatch_modules(self) -> None:
        while self._module_undos:
            self._module_undos.pop()()


def class_name(module: Module) -> str:
    """Of the user's module, even where `torch.compile` or TorchScript has wrapped it."""
    if isinstance(module, torch.jit.ScriptModule):
        return str(getattr(module, "original_name", "ScriptModule"))
    return type(vars(module).get("_modules", {}).get("_orig_mod", module)).__name__


def _has_parameters(module: Module) -> bool:
    # Quantised and scripted models may keep their weights elsewhere; losses and transforms are leaves.
    return any(True for _ in module.parameters()) or bool(module._modules and module.state_dict())


def _shapes_in(value: object, depth: int) -> Iterator[tuple[int, ...]]:
    if isinstance(value, torch.Tensor):
        yield () if value.is_nested else tuple(value.shape)
    elif depth and isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value[:_MOST_SHAPES]:
            yield from _shapes_in(item, depth - 1)


def _parameter_ids(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
