"""Telling a rollout from an evaluation. Both run a model without gradients, but only one feeds the training."""

import sys
import weakref
from collections import Counter
from typing import Any

import torch

from torchtwin.agent.eager import force_eager
from torchtwin.agent.kinds import Call
from torchtwin.agent.torch_hooks import tensors_in
from torchtwin.torch_private.modes import OperatorMode
from torchtwin.torch_private.tensors import has_storage

_FEWEST_ACTIONS = 4


class Rollouts:
    def __init__(self) -> None:
        self.early = Counter[Call]()
        """The calls without gradients before the first update. Only these can be a rollout's."""
        self.found: set[Call] = set()
        self.samples = False
        """Whether, before the first update, the script sampled in training mode but without gradients."""
        self._followed: set[Call] = set()
        self._calls: set[Call] = set()
        self._marked = weakref.WeakSet[torch.UntypedStorage]()

    @property
    def are_likely(self) -> bool:
        """Such a script's rollouts often pass through NumPy, where they cannot be followed."""
        return self.samples or "gym" in sys.modules or "gymnasium" in sys.modules

    @property
    def evaluations(self) -> set[Call]:
        """Those that began after the first update, and whose results were seen not to reach the training."""
        return self._followed - self.found - self.early.keys() - self._calls

    def follow(self, call: Call, *, in_a_row: bool) -> None:
        """Watch where the results that `mark` is given go, until `stop`. It is done once for each call."""
        # A rollout comes back after several iterations, and what follows every update may be a teacher.
        if (call in self.early) != in_a_row and call not in self._followed and not self.are_likely:
            self._followed.add(call)
            self._calls.add(call)
            if len(self._calls) == 1:
                self._restore_compile, self._mode = force_eager(), OperatorMode(self._run)
                self._mode.start()

    def mark(self, results: object) -> None:
        if self._calls:
            self._marked.update(_storages(results))

    def stop(self) -> None:
        if self._calls:
            self._mode.stop()
            self._restore_compile()
            self._calls = set()
            self._marked.clear()

    def end_iteration(self, calls: Counter[Call]) -> None:
        self.stop()
        if self.early and self.are_likely:
            self.found.update(call for call in self.early if calls[call] >= _FEWEST_ACTIONS)

    def _run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        if self._calls and any(storage in self._marked for storage in _storages((args, kwargs))):
            if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(args)):
                self.found |= self._calls
            self.mark(result)
        return result


def _storages(value: object) -> list[torch.UntypedStorage]:
    return [tensor.untyped_storage() for tensor in tensors_in(value) if has_storage(tensor)]
