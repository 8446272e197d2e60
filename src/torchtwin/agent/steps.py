"""Finding where one step of a running script ends and the next begins.

In training that is after the optimizers have stepped. Otherwise it is at each call of a repeated outermost
module. A script may evaluate before it trains, so module calls count only until an optimizer steps.
"""

import os
import re
import sys
import traceback
import weakref
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch.nn import Module
from torch.optim import Optimizer

from torchtwin.agent import DEFAULT_SKIP, ON_OPTIMIZER, torch_hooks
from torchtwin.agent.census import Census
from torchtwin.agent.kinds import BACKWARD, Call, Cycle, Kind, Kinds, Shapes
from torchtwin.agent.patches import replace
from torchtwin.agent.rollouts import DataFlow
from torchtwin.agent.sources import owner_of

Change = Literal["training", "cycle", "phase"]
"""Training has begun; a step now has other bounds; or another kind of step has become the usual one."""

_MOST_SHAPES = 1024
_PATIENCE = 8
"""Steps of one optimizer after which another that has never stepped is taken to be unused."""
_CALLS_BEFORE_TRAINING = {"optimizer": 20_000, "source": 2_000, None: 0}
"""How long training is awaited, by what suggests that it will come."""
_UPDATES_BETWEEN_ROLLOUTS = 1024
_TRAINING_WORDS = re.compile(rb"optim\.|optim import|Trainer\(|\.fit\(|\.backward\(|\btrain\w*\(")
_IN_A_GRAPH = (
    "the script runs its step as a CUDA graph, which calls no operators and so cannot be recorded. "
    "Turn CUDA graphs off for this run."
)


class Boundary(NamedTuple):
    completed: int
    """Steps. The same number comes again after one whose update a GradScaler skipped."""
    typical: bool = True
    """Whether the step that has ended was of the usual kind."""
    shapes: Shapes = ()
    """What its outermost modules were given."""
    usual_shapes: Shapes | None = None


class StepListener(Protocol):
    def boundary(self, step: Boundary) -> None:
        """First called with `skip` steps completed, at the latest."""

    def restart(self, change: Change) -> None:
        """Steps will differ from those so far. When training begins, they are also counted afresh."""

    def give_up(self, reason: str) -> None:
        """The script's steps cannot be seen."""


class StepFinder:
    def __init__(self, listener: StepListener, skip: int | None = None, step_on: str | None = None) -> None:
        self.skip = DEFAULT_SKIP if skip is None else skip
        self.last = Boundary(0)
        self.training = False
        self.process: int | None = None
        """The one that takes the steps. Those forked from it do not."""
        self.optimizers = weakref.WeakSet[Optimizer]()
        self.kinds, self.cycle = Kinds(), Cycle()
        self._listener, self._step_on = listener, step_on
        self._named = None if step_on == ON_OPTIMIZER else step_on
        self._anchor: Module | None = None
        self._at_path: dict[int, Module | None] = {}
        self._awaited_because: str | None = None
        self._models: dict[int, tuple[weakref.ref[Module], Call | None]] = {}
        self._module_calls = Counter[tuple[int, str]]()
        self._all_calls, self._iteration, self._step = Counter[Call](), Counter[Call](), set[Call]()
        self._shapes: list[tuple[int, ...]] = []
        self._backward_passes = self._whole_steps = 0
        self._has_gradients = self._samples = False
        self._early, self._followed = Counter[Call](), set[Call]()
        """The calls without gradients before the first update, and those of them whose results were followed."""
        self._flow: tuple[Call, DataFlow] | None = None
        self._round = Counter[int]()
        self._updates, self._patience = 0, 4 * _PATIENCE
        self._last_update: dict[int, int] = {}
        self._unused: set[int] = set()
        self._modules = torch_hooks.ModuleCalls()
        self._undos = [
            self._modules.watch(self._module_called, self._is_anchor if self._named else None),
            torch_hooks.watch_new_optimizers(self._optimizer_created),
            torch_hooks.OptimizerSteps(self._backward, self._optimizers_stepped, self._update_skipped).undo,
            replace(torch.distributions.Distribution, "__init__", self._watch_sampling),
        ]

    def close(self) -> None:
        self._stop_following()
        self.process = -1
        for undo in self._undos:
            undo()

    @property
    def counts_module_calls(self) -> bool:
        return self._anchor is not None

    @property
    def expects_training(self) -> bool:
        """Whether the module calls that count as steps now could be an evaluation before training."""
        if self.training or self._step_on or (self._has_gradients and not self.optimizers):
            return False
        return (
            self.cycle.iterations
            < _CALLS_BEFORE_TRAINING["optimizer" if self.optimizers else self._awaited_because]
        )

    @property
    def expects_rollout(self) -> bool:
        is_early = self.training and self.cycle.iterations < _UPDATES_BETWEEN_ROLLOUTS
        return is_early and not self.cycle.lead and self._acts and self.has_other_calls

    @property
    def has_other_calls(self) -> bool:
        """Whether the script began with calls that its usual step lacks."""
        usual = self.kinds.usual
        return not usual or not usual.calls.issuperset(self._early if self.training else self._all_calls)

    @property
    def has_idle_parts(self) -> bool:
        """An optimizer that has not stepped, or a good part of a model that is frozen."""
        models = [
            model for reference, call in self._models.values() if call and (model := reference()) is not None
        ]
        sizes = [(_size(each), each.requires_grad) for model in models for each in model.parameters()]
        is_frozen = 10 * sum(size for size, trained in sizes if not trained) > sum(size for size, _ in sizes)
        return self.training and (is_frozen or not set(map(id, self.optimizers)) <= self._last_update.keys())

    def census(self) -> Census:
        return Census(
            self.skip,
            self._step_on,
            None if self._anchor is None else class_name(self._anchor),
            len(self._last_update.keys() - self._unused) if self.training else 0,
            self.last.completed,
            self.cycle.period,
            self.cycle.lead in self.cycle.rollouts,
            self.kinds.usual,
            self.kinds.counts.most_common(),
            self._all_calls.most_common(),
            [(name, count) for (_, name), count in self._module_calls.most_common(5)],
        )

    @property
    def _acts(self) -> bool:
        """Its rollouts often pass through NumPy, where they cannot be followed."""
        return self._samples or not {"gym", "gymnasium"}.isdisjoint(sys.modules)

    def _module_called(self, module: Module, inputs: Any) -> Any:
        if torch.utils.data.get_worker_info() is not None or torch_hooks.in_backward():
            return None
        is_outermost, with_gradients = self._modules.outermost is None, torch.is_grad_enabled()
        model = self._model(module) if is_outermost else None
        if self._anchor is None and not self.training:
            self._look_for_steps(module, is_model=model is not None)
        elif module is self._anchor:
            self._end_iteration()
        shapes = [() if each.is_nested else tuple(each.shape) for each in torch_hooks.tensors_in(inputs)]
        self._shapes += (
            shapes if len(self._shapes) < _MOST_SHAPES and (model or module is self._anchor) else []
        )
        if model is None:
            return None
        caller = sys._getframe(2)
        call = model._replace(trains=True)
        if not (with_gradients and module.training):
            call = model._replace(detail=(hash(caller.f_code.co_filename), caller.f_lineno))
        if not self.training and not call.trains:
            self._early[call] += 1
        if not self.training:
            call = call._replace(detail=tuple(int(size == 1) for shape in shapes[:1] for size in shape[1:]))
        elif (
            call in self._early.keys() - self._followed
            and self.cycle.last_seen.get(call, 1e9) < self.cycle.iterations
        ):
            self._followed.add(call)
            self._flow = self._flow or (None if self._acts else (call, DataFlow()))
        self._iteration[call] += 1
        self._all_calls[call] += 1
        return self._flow[1].mark if self._flow and not with_gradients else None

    def _model(self, module: Module) -> Call | None:
        """None for a loss or a transform."""
        if id(module) not in self._models or self._models[id(module)][0]() is not module:
            sizes = list(map(_size, module.parameters()))
            # Quantised and scripted models may keep their weights elsewhere.
            has_weights = sizes or (module._modules and module.state_dict())
            call = Call(class_name(module), sum(sizes), False) if has_weights else None
            self._models[id(module)] = weakref.ref(module), call
        return self._models[id(module)][1]

    def _look_for_steps(self, module: Module, *, is_model: bool) -> None:
        key = id(module), class_name(module)
        self._module_calls[key] += self._modules.outermost is None
        if self._named:
            if self._is_anchor(module):
                self._anchor = module
                self._reach(0)
        elif self._step_on or (self.optimizers and torch.is_grad_enabled()):
            if self.optimizers and self.process is None:
                self._reach(0)
        elif is_model and self._module_calls[key] > self.skip:
            self._anchor, self._awaited_because = module, "source" if _mentions_training() else None
            self._reach(self._module_calls[key] - 1)

    def _is_anchor(self, module: Module) -> bool:
        if self._anchor is not None:
            return module is self._anchor
        kind, outermost = type(module), module if self._modules.outermost is None else self._modules.outermost
        if id(outermost) not in self._at_path:
            self._at_path[id(outermost)] = _at_path(outermost, self._named or "")
        names = kind.__name__, f"{kind.__module__}.{kind.__qualname__}"
        return self._named in names or module is self._at_path[id(outermost)]

    def _watch_sampling(self, initialise: Any) -> Any:
        def watched(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and not self.training and self._modules.outermost is None:
                self._samples |= not torch.is_grad_enabled()
            return initialise(*args, **kwargs)

        return watched

    def _backward(self) -> None:
        self._stop_following()
        self._backward_passes, self._has_gradients = self._backward_passes + 1, True
        self._iteration[Call(BACKWARD, self._backward_passes, True)] += 1

    def _stop_following(self) -> None:
        if self._flow:
            (call, flow), self._flow = self._flow, None
            flow.stop()
            self.cycle.rollouts.update([call] if flow.reached_training else [])

    def _optimizer_created(self, optimizer: Optimizer) -> None:
        own = set(map(id, _parameters(optimizer)))
        # A new optimizer of the same parameters replaces the old one.
        self._unused.update(id(old) for old in self.optimizers if own.issuperset(map(id, _parameters(old))))
        self._unused.discard(id(optimizer))
        self._last_update.pop(id(optimizer), None)
        self.optimizers.add(optimizer)

    def _optimizers_stepped(self, optimizers: list[Optimizer]) -> None:
        self.optimizers.update(optimizers)
        if self._named:
            return
        if not self.training:
            self._begin_training()
        keys, self._updates = set(map(id, optimizers)), self._updates + 1
        returned = keys & self._unused
        gaps = (self._updates - self._last_update.get(key, 0) for key in returned)
        self._patience = max([self._patience, *(2 * gap for gap in gaps)])
        self._last_update |= dict.fromkeys(keys, self._updates)
        self._unused -= keys
        self._round.update(keys)
        awaited = set() if returned else set(map(id, self.optimizers)) - self._unused - set(self._round)
        has_stopped = not awaited.isdisjoint(self._last_update)
        if awaited and max(self._round.values()) < (self._patience if has_stopped else _PATIENCE):
            return
        self._unused |= awaited
        self._round.clear()
        if returned or has_stopped:
            self._restart("cycle")
        self._end_iteration(at_least=min(self.skip, _PATIENCE) if awaited else 0)

    def _begin_training(self) -> None:
        self.training, self.cycle = True, Cycle()
        self._iteration, self._all_calls = Counter(self._early.keys()), self._early.copy()
        if self._anchor is not None:
            self._anchor, self.last = None, Boundary(0)
            self._restart("training")

    def _update_skipped(self) -> None:
        if not self._named and self.process and self._anchor is None:
            self._round.clear()
            self._reach(self.last.completed, typical=False)

    def _end_iteration(self, at_least: int = 0) -> None:
        self._stop_following()
        if self.training and self._acts:
            self.cycle.rollouts.update(call for call in self._early if self._iteration[call] >= 4)
        calls, self._iteration, self._backward_passes = self._iteration, Counter(), 0
        self._step.update(calls)
        if self.cycle.add(() if self._named else calls, trains=self._has_gradients):
            self._restart("cycle")
        if self.cycle.lead and self.cycle.lead not in calls:
            return
        trained = sum(each.requires_grad for optimizer in self.optimizers for each in _parameters(optimizer))
        kind, self._whole_steps = Kind(frozenset(self._step), trained), self._whole_steps + 1
        # The first step holds the script's start, or part of a cycle.
        if self._whole_steps > self.training and self.kinds.add(kind, tuple(self._shapes)):
            self._listener.restart("phase")
        self._reach(max(self.last.completed + 1, at_least), typical=self.kinds.usual in (kind, None))

    def _restart(self, change: Change) -> None:
        self.kinds, self._whole_steps = Kinds(), 0 if self.training else -1
        if self.process in (None, os.getpid()):
            self._listener.restart(change)

    def _reach(self, completed: int, *, typical: bool = True) -> None:
        self.process = self.process or os.getpid()
        if torch_hooks.in_cuda_graph():
            return None if self.expects_training else self._listener.give_up(_IN_A_GRAPH)
        self.last = Boundary(completed, typical, tuple(self._shapes), self.kinds.usual_shapes)
        self._iteration, self._step, self._shapes, self._backward_passes = Counter(), set(), [], 0
        return self._listener.boundary(self.last) if self.process == os.getpid() else None


def class_name(module: Module) -> str:
    """Of the user's module, even where `torch.compile` or TorchScript has wrapped it."""
    if isinstance(module, torch.jit.ScriptModule):
        return str(getattr(module, "original_name", "ScriptModule"))
    return type(vars(module).get("_modules", {}).get("_orig_mod", module)).__name__


def _at_path(outermost: Module, path: str) -> Module | None:
    """The least deep of the modules whose path ends so."""
    root = class_name(outermost)
    paths = ((f".{root}.{at}".replace("._orig_mod", ""), inner) for at, inner in outermost.named_modules())
    return min(
        (pair for pair in paths if pair[0].endswith(f".{path}")), key=lambda p: len(p[0]), default=(0, None)
    )[1]


def _size(parameter: torch.Tensor) -> int:
    return 0 if torch.nn.parameter.is_lazy(parameter) else parameter.numel()


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _mentions_training() -> bool:
    """Whether any of the user's files that are running now does."""
    for name in {frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())}:
        with suppress(OSError):
            if owner_of(name) == "user" and _TRAINING_WORDS.search(Path(name).read_bytes()):
                return True
    return False
