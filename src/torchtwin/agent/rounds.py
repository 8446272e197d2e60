"""Rounds of a script's optimizers. One ends when all that are in use have stepped."""

import weakref
from collections import Counter
from typing import NamedTuple

import torch
from torch.optim import Optimizer

PATIENCE = 8
"""Steps of one optimizer after which another that has never stepped is taken to be unused."""


class Round(NamedTuple):
    is_new_kind: bool
    """An optimizer that was taken to be unused has stepped, or one that stepped has stopped."""
    timed_out: bool


class Rounds:
    def __init__(self) -> None:
        self.optimizers = weakref.WeakSet[Optimizer]()
        self.so_far = Counter[int]()
        """The steps of each in this round."""
        self._updates, self._patience = 0, 4 * PATIENCE
        self._last_update: dict[int, int] = {}
        self._unused: set[int] = set()

    @property
    def in_use(self) -> int:
        return len(self._last_update.keys() - self._unused)

    @property
    def all_have_stepped(self) -> bool:
        return set(map(id, self.optimizers)) <= self._last_update.keys()

    def trained_tensors(self) -> int:
        return sum(each.requires_grad for optimizer in self.optimizers for each in _parameters(optimizer))

    def created(self, optimizer: Optimizer) -> None:
        own = set(map(id, _parameters(optimizer)))
        # A new optimizer of the same parameters replaces the old one.
        self._unused.update(id(old) for old in self.optimizers if own.issuperset(map(id, _parameters(old))))
        self._unused.discard(id(optimizer))
        self._last_update.pop(id(optimizer), None)
        self.optimizers.add(optimizer)

    def stepped(self, optimizers: list[Optimizer]) -> Round | None:
        """The round that this ends, if any."""
        self.optimizers.update(optimizers)
        keys, self._updates = set(map(id, optimizers)), self._updates + 1
        returned = keys & self._unused
        gaps = (self._updates - self._last_update.get(key, 0) for key in returned)
        self._patience = max([self._patience, *(2 * gap for gap in gaps)])
        self._last_update |= dict.fromkeys(keys, self._updates)
        self._unused -= keys
        self.so_far.update(keys)
        awaited = set() if returned else set(map(id, self.optimizers)) - self._unused - set(self.so_far)
        has_stopped = not awaited.isdisjoint(self._last_update)
        if awaited and max(self.so_far.values()) < (self._patience if has_stopped else PATIENCE):
            return None
        self._unused |= awaited
        self.so_far.clear()
        return Round(bool(returned or has_stopped), bool(awaited))


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
