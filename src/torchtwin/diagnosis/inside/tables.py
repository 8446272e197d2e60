"""Embedding tables with dense gradients: the line that made each, and how much of it a step uses."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchtwin.diagnosis.inside.start import calling_line
from torchtwin.diagnosis.protocol import Line, Table
from torchtwin.patches import replace


class Tables:
    def __init__(self) -> None:
        self.is_looking = False
        self._origins = weakref.WeakKeyDictionary[Any, Line]()
        self._seen: dict[int, Table] = {}
        for kind in (nn.Embedding, nn.EmbeddingBag):
            replace(kind, "__init__", self._watched)
        register_optimizer_step_pre_hook(self._look)

    @property
    def seen(self) -> list[Table]:
        return list(self._seen.values())

    def _watched(self, initialise: Callable[..., None]) -> Callable[..., None]:
        def watched(table: nn.Module, /, *args: Any, **kwargs: Any) -> None:
            initialise(table, *args, **kwargs)
            if line := calling_line(sys._getframe(1)):
                self._origins[table] = line

        return watched

    def _look(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not self.is_looking or not self._origins:
            return
        groups = {id(each): group for group in optimizer.param_groups for each in group["params"]}
        trained = [
            each for group in optimizer.param_groups for each in group["params"] if each.grad is not None
        ]
        weights = {id(table.weight): line for table, line in self._origins.items()}
        dense = [each for each in trained if id(each) in weights and not each.grad.is_sparse]
        for weight in (each for each in dense if type(each.grad) is torch.Tensor):
            group, before = groups[id(weight)], self._seen.get(id(weight))
            is_plain = not (group.get("weight_decay") or group.get("momentum") or group.get("fused"))
            self._seen[id(weight)] = Table(
                weights[id(weight)],
                len(weight),
                max(int(weight.grad.any(1).sum()), before.rows_used if before else 0),
                weight.numel() / sum(each.numel() for each in dense),
                weight.numel() / sum(each.numel() for each in trained),
                type(optimizer).__name__,
                is_plain and type(optimizer) in (torch.optim.SGD, torch.optim.Adagrad),
            )
