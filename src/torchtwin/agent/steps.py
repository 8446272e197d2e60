"""Finding where one step of a running script ends and the next begins.

In training that is after the optimizers have stepped. Otherwise it is at each call of a repeated outermost
module. A script may evaluate before it trains, so module calls count only until an optimizer steps.
"""

import math
import os
import re
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from inspect import ismodule
from pathlib import Path
from time import perf_counter
from types import FrameType, SimpleNamespace
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch.nn import Module
from torch.optim import Optimizer

from torchtwin.agent import DEFAULT_SKIP, ON_OPTIMIZER, torch_hooks
from torchtwin.agent.census import Census
from torchtwin.agent.kinds import BACKWARD, Call, Cycle, Kind, Kinds, Shapes
from torchtwin.agent.models import Models, class_name
from torchtwin.agent.rollouts import Rollouts
from torchtwin.agent.rounds import PATIENCE, Rounds
from torchtwin.agent.sources import owner_of
from torchtwin.patches import Patches, replace
from torchtwin.torch_private.autograd import hide_from_compiler, in_backward, is_tracing
from torchtwin.torch_private.compiler.frames import is_compiling, stay_out_of_graphs
from torchtwin.torch_private.modes import no_modes

Change = Literal["training", "cycle", "evaluation", "phase"]
"""Training has begun; a step now has other bounds; it will `resume`, perhaps on one rank alone; or another kind of
step has become the usual one."""

_MOST_SHAPES = 1024
_CALLS_OF_A_NEW_ANCHOR = 32
"""With none of the anchor between them."""
_CALLS_WITH_AN_OPTIMIZER, _CALLS_WITHOUT_ONE = 20_000, 2_000
"""How long training is awaited."""
_UPDATES_BETWEEN_ROLLOUTS = 1024
_TRAINING_WORDS = re.compile(
    rb"optim\.|optim import|Trainer\(|\.fit\(|\.backward\(|\b(train|fine_?tune)\w*\("
)
_STEPS_WATCHING_ALL = 4
"""The warm-up and the recording. After them, only the models that were outermost there are watched."""
_MOST_GRAPHS = 256
"""A script that captures more never stops, and its steps are taken as they come."""
_WITHOUT_GRADIENTS = torch.no_grad, torch.inference_mode, torch.set_grad_enabled
_IN_A_GRAPH = (
    "the script runs its step as a CUDA graph, which calls no operators and so cannot be recorded. "
    "Turn CUDA graphs off for this run, or capture it with --fake."
)


class Boundary(NamedTuple):
    completed: int
    """Steps. The same number comes again after one whose update a GradScaler skipped."""
    typical: bool = True
    """Whether the step that has ended was of the usual kind."""
    shapes: Shapes = ()
    """What its outermost modules were given."""
    usual_shapes: Shapes | None = None
    late_s: float = 0.0
    """How long ago it ended. The finder's own work is no part of it."""


class StepListener(Protocol):
    def boundary(self, step: Boundary) -> None:
        """First called with `skip` steps completed, at the latest."""

    def restart(self, change: Change) -> None:
        """Steps will differ from those so far. When training begins, they are also counted afresh."""

    def resume(self) -> None:
        """What the present step has done so far was an evaluation, and is no part of it."""

    def give_up(self, reason: str) -> None:
        """The script's steps cannot be seen."""


class StepFinder:
    def __init__(self, listener: StepListener, skip: int | None = None, step_on: str | None = None) -> None:
        self.skip = DEFAULT_SKIP if skip is None else skip
        self.last = Boundary(0)
        self.training = False
        self.process: int | None = None
        """The one that takes the steps. Those forked from it do not."""
        self.on_call: Callable[[Call | None, int], Callable[[object], None] | None] | None = None
        """Told of each call of a model, with its inputs' elements, and with None of each new place where gradients
        are turned off. It may give a function to be called with the result of a call before training."""
        self.kinds, self.cycle = Kinds(), Cycle()
        self._models, self._rounds, self._rollouts = Models(), Rounds(), Rollouts()
        self.optimizers = self._rounds.optimizers
        self._listener, self._step_on = listener, step_on
        self._named = None if step_on == ON_OPTIMIZER else step_on
        self._anchor: tuple[int, str] | None = None
        """The identity and class of the module whose calls are the iterations."""
        self._module_calls = Counter[tuple[int, str]]()
        """Since the anchor's last."""
        self._all_calls, self._iteration, self._step = Counter[Call](), Counter[Call](), set[Call]()
        self._evaluations: set[Call] = set()
        self._shapes: list[tuple[int, ...]] = []
        self._backward_passes = self._since_backward = 0
        self._has_gradients = self._mentions_training = self._is_whole = self._model_trains = False
        self._modules = torch_hooks.ModuleCalls(self._module_called, self._is_named if self._named else None)
        self._entered_s = 0.0
        self._sites: set[object] = set()
        self._watch_all_until = _STEPS_WATCHING_ALL
        self._in_graph: Callable[[Callable[[], object]], None] | None = None
        self._graphs = 0
        compiler = Patches()
        stay_out_of_graphs(compiler, self._modules.calling)
        self._undos = [
            self._modules.close,
            compiler.close,
            torch_hooks.watch_new_optimizers(self._rounds.created),
            torch_hooks.OptimizerSteps(self._backward, self._optimizers_stepped, self._update_skipped).undo,
            replace(torch.distributions.Distribution, "__init__", self._watch_sampling),
            *(replace(mode, "__exit__", self._watch_gradients) for mode in _WITHOUT_GRADIENTS),
            *(replace(mode, "__enter__", self._watch_new_sites) for mode in _WITHOUT_GRADIENTS),
        ]

    def close(self) -> None:
        self._rollouts.stop()
        self.process = -1
        for undo in self._undos:
            undo()

    @property
    def counts_module_calls(self) -> bool:
        return self._anchor is not None

    @property
    def expects_training(self) -> bool:
        """Whether the module calls that count as steps now could be an evaluation before training."""
        if self.training or self._step_on:
            return False
        if self.optimizers:
            return self.last.completed < _CALLS_WITH_AN_OPTIMIZER
        return (
            self._mentions_training and not self._has_gradients and self.last.completed < _CALLS_WITHOUT_ONE
        )

    @property
    def could_train(self) -> bool:
        """Whether a script that has not trained has imported code of the user's that does."""
        files = (
            vars(module).get("__file__") or "" for module in list(sys.modules.values()) if ismodule(module)
        )
        return not self._has_gradients and _mention(
            _TRAINING_WORDS, (file for file in files if "-packages" not in file)
        )

    @property
    def expects_rollout(self) -> bool:
        is_early = self.training and self.cycle.iterations < _UPDATES_BETWEEN_ROLLOUTS
        return is_early and not self.cycle.lead and self._rollouts.are_likely and self.has_other_calls

    @property
    def has_other_calls(self) -> bool:
        """Whether the script began with calls that its usual step lacks."""
        began_with = self._rollouts.early if self.training else self._all_calls
        return not began_with.keys() <= (self.kinds.usual.calls if self.kinds.usual else set())

    @property
    def has_idle_parts(self) -> bool:
        """An optimizer that has not stepped, or a good part of a model that is frozen."""
        return self.training and (self._models.frozen_share() > 0.1 or not self._rounds.all_have_stepped)

    def census(self) -> Census:
        return Census(
            self.skip,
            self._step_on,
            self._anchor[1] if self._anchor else None,
            self._rounds.in_use if self.training else 0,
            self.last.completed,
            self.cycle.period,
            self.cycle.lead in self._rollouts.found,
            self.kinds.usual,
            self.kinds.counts.most_common(),
            self._all_calls.most_common(),
            [(name, count) for (_, name), count in self._module_calls.most_common(5)],
        )

    def begin_graph(self, keep: Callable[[Callable[[], object]], None]) -> None:
        """Until `end_graph`, nothing counts as it happens. `keep` gets a function to call for it at each replay."""
        self._in_graph = keep

    def end_graph(self) -> None:
        """The steps so far were a warm-up for those that replay it."""
        self._in_graph, self._graphs = None, self._graphs + 1
        if self._graphs <= _MOST_GRAPHS and self.process == os.getpid() and not in_backward():
            self.cycle = Cycle(self.cycle.iterations)
            self._restart("cycle")

    def _replayed_call(self, module: Module, inputs: Any, caller: FrameType) -> Callable[[], None]:
        """It holds neither the inputs nor the frame, whose memory the graph gives back."""
        with no_modes():
            dense = (each for each in torch_hooks.tensors_in(inputs) if not each.is_nested)
            shaped = [torch.empty(each.shape, device="meta") for each in dense]
        site: Any = SimpleNamespace(f_code=caller.f_code, f_lineno=caller.f_lineno)
        had_gradients = torch.is_grad_enabled()

        def replayed() -> None:
            if self._modules.outermost is None or (self._named and self._modules.outermost is not module):
                has_gradients = torch.is_grad_enabled()
                torch.set_grad_enabled(had_gradients)
                self._module_called(module, shaped, site)
                torch.set_grad_enabled(has_gradients)

        return replayed

    def _module_called(self, module: Module, inputs: Any, caller: FrameType) -> Any:
        if torch.utils.data.get_worker_info() is not None or in_backward() or is_tracing():
            return None
        if self._in_graph:
            return self._in_graph(self._replayed_call(module, inputs, caller))
        self._entered_s = perf_counter()
        call = self._models.call_of(module) if self._modules.outermost is None else None
        is_anchor = not self.training and self._count_module_call(module, is_model=call is not None)
        shapes = [() if each.is_nested else tuple(each.shape) for each in torch_hooks.tensors_in(inputs)]
        if call or is_anchor:
            self._modules.chosen[id(module)] = module
            self._shapes += shapes[: _MOST_SHAPES - len(self._shapes)]
        if call is None:
            return None
        self._model_trains = module.training
        if not (torch.is_grad_enabled() and module.training):
            call = Call(call.model, call.size, False, (hash(caller.f_code.co_filename), caller.f_lineno))
            if not self.training:
                self._rollouts.early[call] += 1
            elif (seen := self.cycle.last_seen.get(call)) and not torch.is_grad_enabled():
                self._rollouts.follow(call, in_a_row=seen == self.cycle.iterations)
        if not self.training:
            call = call._replace(detail=tuple(int(size == 1) for shape in shapes[:1] for size in shape[1:]))
        self._iteration[call] += 1
        self._all_calls[call] += 1
        afterwards = self.on_call(call, sum(map(math.prod, shapes))) if self.on_call else None
        return afterwards or (None if torch.is_grad_enabled() else self._rollouts.mark)

    def _count_module_call(self, module: Module, *, is_model: bool) -> bool:
        """Whether it is the anchor, or has just become it."""
        key = id(module), class_name(module)
        self._module_calls[key] += self._modules.outermost is None
        if key == self._anchor:
            self._module_calls.clear()
            self._end_iteration()
        elif self._named:
            if not self._anchor and self._is_named(module):
                self._anchor, self._modules.chosen[id(module)] = key, module
                self._reach(0)
        elif self._step_on or (self.optimizers and torch.is_grad_enabled()):
            if self.optimizers and self.process is None:
                self._reach(0)
        elif is_model and self._module_calls[key] > (_CALLS_OF_A_NEW_ANCHOR if self._anchor else self.skip):
            if self._anchor:
                self.cycle = Cycle()
                self._restart("cycle")
            self._modules.chosen[id(module)] = module
            self._anchor, self._is_whole, self._mentions_training = (
                key,
                True,
                running_code_mentions(_TRAINING_WORDS),
            )
            self._reach(self.last.completed + 1 if self.process else self.skip)
        return key == self._anchor

    def _is_named(self, module: Module) -> bool:
        if self._anchor:
            return id(module) == self._anchor[0]
        outermost = module if self._modules.outermost is None else self._modules.outermost
        return self._models.is_named(module, outermost, self._named or "")

    def _watch_sampling(self, initialise: Any) -> Any:
        def watched(*args: Any, **kwargs: Any) -> Any:
            if not is_compiling() and not self.training and self._modules.outermost is None:
                self._rollouts.samples |= self._model_trains and not torch.is_grad_enabled()
            return initialise(*args, **kwargs)

        return watched

    def _watch_new_sites(self, enter: Any) -> Any:
        """Where gradients are turned off for the first time, a model that is new to us may be called."""

        def watched(*args: Any) -> Any:
            if not is_compiling() and self._modules.outermost is None and self.process != -1:
                frame = sys._getframe(1)
                frame = frame.f_back if frame.f_code.co_name == "decorate_context" and frame.f_back else frame
                if (site := (id(frame.f_code), frame.f_lasti)) not in self._sites:
                    self._sites.add(site)
                    self._watch_all(steps=1)
                    if self.on_call and owner_of(frame.f_code.co_filename) != "torch" and not in_backward():
                        self.on_call(None, 0)
            return enter(*args)

        return watched

    def _watch_all(self, steps: int) -> None:
        self._watch_all_until = max(self._watch_all_until, self.last.completed + steps)
        if not self._modules.watches_all:
            self._modules.watch_all()

    def _watch_gradients(self, leave: Any) -> Any:
        """A step that always opens with an evaluation begins again when that is over."""

        def watched(*args: Any) -> None:
            leave(*args)
            if is_compiling() or not self._evaluations or self._step or self._rounds.so_far:
                return
            if torch.is_grad_enabled() and self._iteration and self._iteration.keys() <= self._evaluations:
                self._iteration, self._shapes = Counter(), []
                if self.process == os.getpid():
                    self._listener.resume()

        return watched

    def _backward(self) -> None:
        if self._in_graph:
            self._in_graph(lambda: None if in_backward() else self._backward())
            return
        self._rollouts.stop()
        self._backward_passes, self._has_gradients = self._backward_passes + 1, True
        self._iteration[Call(BACKWARD, self._backward_passes, True)] += 1

    def _optimizers_stepped(self, optimizers: list[Optimizer]) -> None:
        if self._in_graph:
            self._in_graph(partial(self._optimizers_stepped, optimizers))
            return
        self._entered_s = perf_counter()
        ended = self._rounds.stepped(optimizers)
        if self._named:
            return
        if not self.training:
            self._begin_training()
        if ended and ended.is_new_kind:
            self.cycle = Cycle(self.cycle.iterations)
            self._restart("cycle")
        if ended:
            self._end_iteration(at_least=min(self.skip, PATIENCE) if ended.timed_out else 0)

    def _begin_training(self) -> None:
        self.training, self.cycle, self._is_whole = True, Cycle(), False
        self._iteration, self._all_calls = Counter(self._rollouts.early.keys()), self._rollouts.early.copy()
        if self._anchor:
            self._anchor, self.last = None, Boundary(0)
            self._restart("training")

    def _update_skipped(self) -> None:
        if not self._named and self.process and not self._anchor:
            self._entered_s = perf_counter()
            self._rounds.so_far.clear()
            self._reach(self.last.completed, typical=False)

    def _end_iteration(self, at_least: int = 0) -> None:
        calls, self._iteration, self._backward_passes = self._iteration, Counter(), 0
        self._step.update(calls)
        if self.training:
            self._rollouts.end_iteration(calls)
            if self._evaluations != (evaluations := self._rollouts.evaluations):
                self._evaluations = evaluations
                self._restart("evaluation")
        if self.cycle.add(() if self._named else calls, self._rollouts.found, trains=self._has_gradients):
            self._restart("cycle")
        if self.cycle.lead and self.cycle.lead not in calls:
            return None
        kind = Kind(frozenset(self._step), self._rounds.trained_tensors())
        self._since_backward = 0 if Call(BACKWARD, 1, True) in calls else self._since_backward + 1
        evaluates = self._anchor and self._has_gradients and 0 < self._since_backward < _CALLS_WITHOUT_ONE
        if evaluates and not self._named:  # in a script that updates its weights by hand
            return self._reach(self.last.completed + 1, typical=False)
        # The first step holds the script's start, or part of a cycle.
        if self._is_whole and self.kinds.add(kind, tuple(self._shapes)) and self.process == os.getpid():
            self._listener.restart("phase")
        self._is_whole = True
        return self._reach(max(self.last.completed + 1, at_least), typical=self.kinds.usual in (kind, None))

    def _restart(self, change: Change) -> None:
        self.kinds, self._is_whole = Kinds(), False
        self._watch_all_until = 0
        self._watch_all(_STEPS_WATCHING_ALL if change == "training" else 3)
        if self.process in (None, os.getpid()):
            self._listener.restart(change)

    def _reach(self, completed: int, *, typical: bool = True) -> None:
        self.process = self.process or os.getpid()
        if torch_hooks.in_cuda_graph():
            return None if self.expects_training else self._listener.give_up(_IN_A_GRAPH)
        self.last = Boundary(
            completed, typical, tuple(self._shapes), self.kinds.usual_shapes, perf_counter() - self._entered_s
        )
        self._iteration, self._step, self._shapes, self._backward_passes = Counter(), set(), [], 0
        if self._modules.watches_all and completed >= self._watch_all_until:
            self._modules.watch_chosen()
        return self._listener.boundary(self.last) if self.process == os.getpid() else None


hide_from_compiler(StepFinder._module_called)


def running_code_mentions(words: re.Pattern[bytes]) -> bool:
    return _mention(words, {frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())})


def _mention(words: re.Pattern[bytes], files: Iterable[str]) -> bool:
    for name in files:
        with suppress(OSError):
            if owner_of(name) == "user" and words.search(Path(name).read_bytes()):
                return True
    return False
