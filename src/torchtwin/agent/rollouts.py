"""Telling a rollout from an evaluation. Both run a model without gradients, but only one feeds the training."""

import weakref
from typing import Any

import torch

from torchtwin.agent.dispatch import OperatorMode
from torchtwin.agent.eager import force_eager
from torchtwin.agent.torch_hooks import tensors_in


class DataFlow:
    """Follows the results that `mark` is given through every operator, until `stop`."""

    def __init__(self) -> None:
        self.reached_training = False
        self._marked = weakref.WeakSet[torch.UntypedStorage]()
        self._restore_compile = force_eager()
        self._mode = OperatorMode(self._run)
        self._mode.start()

    def mark(self, results: object) -> None:
        self._marked.update(_storages(results))

    def stop(self) -> None:
        self._mode.stop()
        self._restore_compile()

    def _run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        if any(storage in self._marked for storage in _storages((args, kwargs))):
            self.reached_training |= torch.is_grad_enabled() and any(
                t.requires_grad for t in tensors_in(args)
            )
            self.mark(result)
        return result


def _storages(value: object) -> list[torch.UntypedStorage]:
    return [tensor.untyped_storage() for tensor in tensors_in(value) if torch._C._has_storage(tensor)]
