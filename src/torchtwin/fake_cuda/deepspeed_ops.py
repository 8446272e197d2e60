"""DeepSpeed's compiled operators, which it would build with nvcc. PyTorch's of the same work stand in."""

import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from torchtwin.fake_cuda.notices import Unsupported
from torchtwin.patches import Function, Patches, returning

aten: Any = torch.ops.aten


def stand_in_for_deepspeed(patches: Patches) -> None:
    def answer(module: Any) -> None:
        release = tuple(map(int, (torch.version.cuda or "0.0").split(".")[:2]))
        patches.set(module, "installed_cuda_version", returning(release))
        patches.wrap(module.OpBuilder, "load", _loading)

    for name in ("deepspeed.ops.op_builder.builder", "op_builder.builder"):  # the second, in a source tree
        patches.when_imported(name, answer)


def _loading(load: Function) -> Function:
    def loaded(builder: Any, *args: Any, **kwargs: Any) -> Any:
        if builder.name in _MODULES:
            return _Module(builder.name, **_MODULES[builder.name])
        if isinstance(builder, sys.modules[load.__module__].CUDAOpBuilder):
            return _Module(builder.name)
        return load(builder, *args, **kwargs)

    return loaded


class _Module(SimpleNamespace):
    def __init__(self, name: str, **functions: Function) -> None:
        super().__init__(_name=name, **functions)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)

        def refuse(*args: Any, **kwargs: Any) -> None:
            raise Unsupported(
                f"the fake device has no stand-in for {name} of DeepSpeed's compiled operator {self._name}. "
                "Turn that feature off for the capture."
            )

        # Optimizers on the host are made and destroyed by name, and asked what they support.
        return (
            returning(0)
            if name.startswith(("create_", "destroy_")) or name.endswith("_supported")
            else refuse
        )


def _update(gradients: list[Tensor], weights: list[Tensor], *states: list[Tensor]) -> None:
    """One pass that reads the gradients, and reads and writes the weights and each state."""
    options = {"lr": 0.0, "weight_decay": 0.0, "maximize": False}
    if len(states) == 1:
        aten._fused_sgd_(
            weights,
            gradients,
            *states,
            momentum=0.9,
            dampening=0.0,
            nesterov=False,
            is_first_step=False,
            **options,
        )
    else:
        aten._fused_adamw_(
            weights, gradients, *states, [], [], beta1=0.9, beta2=0.999, eps=1e-8, amsgrad=False, **options
        )


def _on_lists(chunk_size: int, overflow: Tensor, lists: list[list[Tensor]], *settings: object) -> None:
    _update(*lists)


def _on_host(*args: Any) -> None:
    weights, gradients, *states = ([each] for each in args if isinstance(each, Tensor))
    _update(gradients, weights, *states)


def _lamb(
    weights: Tensor, copy: Tensor, mean: Tensor, square: Tensor, gradients: Tensor, *settings: object
) -> Tensor:
    """Its first kernel finds the update and the two norms, and its last applies their ratio."""
    _update([gradients], [weights], [mean], [square])
    weights.addcdiv_(mean, square, value=0)
    return weights.new_empty(1, dtype=torch.float32)


_MODULES: dict[str, dict[str, Function]] = {
    "fused_adam": {"multi_tensor_adam": _on_lists},
    "fused_lion": {"multi_tensor_lion": _on_lists},
    "fused_lamb": {"lamb": _lamb},
    "cpu_adam": {"adam_update": _on_host},
    "cpu_lion": {"lion_update": _on_host},
    "cpu_adagrad": {"adagrad_update": _on_host},
}
