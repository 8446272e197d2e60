"""What a step computed: its losses and a sample of the parameters; or, with no training, its output."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtwin.agent import torch_hooks
from torchtwin.diagnosis.protocol import CHECKED_STEPS, Outcome
from torchtwin.patches import replace
from torchtwin.torch_private.autograd import in_backward

_SAMPLED = 1021
_PIECE = 2**24


class Outcomes:
    def __init__(self) -> None:
        self._losses: list[Tensor] = []
        self._output: object = None
        self._optimizers: list[torch.optim.Optimizer] = []
        self._noted: list[tuple[int, list[Tensor], list[Tensor], list[Tensor]]] = []
        self._watches_outputs = False
        torch_hooks.watch_new_optimizers(self._optimizers.append)
        replace(torch.autograd, "backward", self._keeping_losses)

    def watch_outputs(self) -> None:
        if not self._watches_outputs:
            self._watches_outputs = True
            torch.nn.modules.module.register_module_forward_hook(self._keep_output)

    def note(self, step: int) -> None:
        """Of the step that has just ended. Nothing is read yet, since that would wait for the GPU."""
        losses = [loss.double().sum() for loss in self._losses]
        outputs = list(map(_sums, torch_hooks.tensors_in(self._output)))
        groups = [group for each in self._optimizers if step <= CHECKED_STEPS for group in each.param_groups]
        samples = [part for group in groups for parameter in group["params"] for part in _sample(parameter)]
        self._noted.append((step, losses, outputs, samples))
        self._losses, self._output = [], None

    def collect(self) -> list[Outcome]:
        noted, self._noted = self._noted, []
        return [
            Outcome(step, _read(losses), _read(outputs), np.array(_read(samples)).tobytes() or None)
            for step, losses, outputs, samples in noted
        ]

    def _keep_output(self, module: object, inputs: object, output: object) -> None:
        self._output = output  # The outermost module ends last.

    def _keeping_losses(self, backward: Callable[..., None]) -> Callable[..., None]:
        def keeping(tensors: Any, *args: Any, **kwargs: Any) -> None:
            if not in_backward():
                self._losses += [tensor.detach() for tensor in torch_hooks.tensors_in(tensors)]
            backward(tensors, *args, **kwargs)

        return keeping


def _flat(tensor: Any) -> Tensor:
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    dense: Tensor = local.to_dense() if local.is_sparse else local
    return (torch.view_as_real(dense) if dense.is_complex() else dense).detach().reshape(-1)


def _read(tensors: list[Tensor]) -> list[float]:
    return [value for tensor in tensors for value in _flat(tensor).tolist()]


def _sample(parameter: Tensor) -> list[Tensor]:
    """The sums of stretches that cover it, so that a change to any one row shows."""
    flat = _flat(parameter)
    length = len(flat) // _SAMPLED + 1
    whole = len(flat) // length * length
    # A piece at a time, since the sum converts its input to float64 first.
    sums = [
        rows.sum(1, dtype=torch.float64) for rows in flat[:whole].view(-1, length).split(_PIECE // length + 1)
    ]
    return [*sums, flat[whole:].sum(dtype=torch.float64)]


def _sums(tensor: Tensor) -> Tensor:
    """The second changes if the elements change places."""
    sizes = _flat(tensor).double().nan_to_num(0, 0, 0).abs()
    return torch.stack(
        [sizes.sum(), sizes @ torch.linspace(0, 1, len(sizes), dtype=sizes.dtype, device=sizes.device)]
    )
