"""Seeing, inside a rank, the losses that go to `backward` and the gradients that go to the optimizers."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchtwin.patches import replace
from torchtwin.scoring.protocol import CheckedStep, Gradient
from torchtwin.torch_private.autograd import in_backward

_CHUNK = 2**22
_CLIPPERS = ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_")


class GateProbe:
    def __init__(self) -> None:
        self._losses: dict[str, list[float]] = {"backward": [], "grad": []}
        self._gradients: dict[int, Gradient] = {}
        self._unclipped: dict[int, Gradient] = {}
        self._active = True
        # The optimizer hook stays, idle: PyTorch may be iterating over its hooks when we finish.
        register_optimizer_step_pre_hook(self._before_step)
        self._undos = [replace(torch.autograd, name, self._watch_losses) for name in self._losses]
        self._undos += [replace(torch.nn.utils, name, self._watch_clipping) for name in _CLIPPERS]

    def take(self) -> CheckedStep:
        """What has been seen since the last call."""
        # Zero-bubble pipelines differentiate their loss with `grad`. Other scripts use that for other things.
        losses = self._losses["backward"] or self._losses["grad"]
        step = CheckedStep(losses, list(self._gradients.values()), list(self._unclipped.values()))
        self._losses, self._gradients, self._unclipped = {name: [] for name in self._losses}, {}, {}
        return step

    def close(self) -> None:
        self._active = False
        while self._undos:
            self._undos.pop()()

    @property
    def _is_watching(self) -> bool:
        return not torch.compiler.is_compiling() and self._active

    def _watch_losses(self, differentiate: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self._is_watching and not in_backward():
                roots = args[0] if args else kwargs.get("tensors", kwargs.get("outputs"))
                scalars = [
                    root
                    for root in (roots if isinstance(roots, tuple | list) else [roots])
                    if isinstance(root, Tensor) and root.numel() == 1 and not root.is_meta
                ]
                if scalars:
                    self._losses[differentiate.__name__].append(
                        sum(_local(root)[0].item() for root in scalars)
                    )
            return differentiate(*args, **kwargs)

        return watched

    def _watch_clipping(self, clip: Callable[..., Any]) -> Callable[..., Any]:
        def watched(parameters: Any, *args: Any, **kwargs: Any) -> Any:
            if self._is_watching:
                parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
                _describe_all(parameters, self._unclipped)
            return clip(parameters, *args, **kwargs)

        return watched

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        if self._is_watching:
            # A GradScaler leaves the unscaling to a fused optimizer.
            scale = getattr(optimizer, "grad_scale", None)
            parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
            _describe_all(parameters, self._gradients, 1.0 if scale is None else float(scale))


def _describe_all(parameters: Iterable[Tensor], found: dict[int, Gradient], scale: float = 1.0) -> None:
    for parameter in parameters:
        if parameter.grad is not None and id(parameter) not in found:
            gradient, shard = _local(parameter.grad)
            square, projection = _square_and_projection(gradient)
            own_square = _square_and_projection(_local(parameter)[0])[0]
            found[id(parameter)] = Gradient(
                gradient.numel(), shard, square / scale**2, projection / scale, own_square
            )


def _local(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """This rank's values, with any pending sum done, and which shard they are."""
    tensor = tensor.detach()
    distributed: Any = sys.modules.get("torch.distributed.tensor")
    if distributed is None or not isinstance(tensor, distributed.DTensor):
        return (tensor.coalesce().values() if tensor.is_sparse else tensor), ()
    placements = [distributed.Replicate() if each.is_partial() else each for each in tensor.placements]
    position = tensor.device_mesh.get_coordinate() or []
    shard = tuple(at for at, each in zip(position, placements, strict=False) if not each.is_replicate())
    if tuple(placements) != tuple(tensor.placements):
        tensor = tensor.redistribute(placements=placements)
    return tensor.to_local(), shard


def _square_and_projection(tensor: Tensor) -> tuple[float, float]:
    square = projection = 0.0
    for chunk in (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1).split(_CHUNK):
        values = chunk.double()
        # A fixed direction that draws nothing from the script's random numbers.
        direction = torch.arange(len(values), dtype=values.dtype, device=values.device).square_().sin_()
        square += values.dot(values).item()
        projection += values.dot(direction).item()
    return square, projection
