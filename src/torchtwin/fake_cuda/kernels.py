"""The dispatch mode that is the fake device's back end. Every other mode lies above it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchtwin.errors import Notice
from torchtwin.fake_cuda.computing import compute
from torchtwin.fake_cuda.gpus import Gpus
from torchtwin.fake_cuda.notices import Unsupported
from torchtwin.fake_cuda.operations import Operation, traits_of
from torchtwin.fake_cuda.placement import index_of, is_pinned, own_block
from torchtwin.fake_cuda.shape_only import ShapeOnlyKernels
from torchtwin.fake_cuda.transfers import transfers_in
from torchtwin.torch_private.autograd import hide_from_compiler
from torchtwin.torch_private.compiler.frames import is_compiling
from torchtwin.torch_private.modes import (
    TorchDispatchMode,
    any_nested,
    in_fake_tensor_mode,
    no_torch_function,
    opened,
    pop_mode,
    push_mode,
)
from torchtwin.torch_private.operators import DispatchKey, OpOverload, kernel_of, kernel_to_look_inside

_NEED_ONE_DEVICE = frozenset({"mm", "addmm", "bmm", "convolution", "embedding", "cat", "nll_loss_forward"})
# Its shapes come from lengths on the host, which the meta device cannot read.
_OPENED = {torch.ops.aten._pack_padded_sequence.default: DispatchKey.CompositeExplicitAutograd}


class Kernels(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __init__(self, gpus: Gpus, *, real_values: bool) -> None:
        super().__init__()
        self.active = True
        self._gpus, self._real_values = gpus, real_values
        self._run: Callable[[Operation], Any] = (
            (lambda operation: compute(operation, gpus.memory))
            if real_values
            else ShapeOnlyKernels(gpus.memory, gpus.notices).run
        )

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # DTensor works out its shapes with PyTorch's own fake tensors.
        if not self.active or in_fake_tensor_mode():
            return func(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        if not isinstance(func, OpOverload) and not opened(func, args):
            raise Unsupported(f"{func.name()} needs torch.compile, which the fake device does not run.")
        key = kernel_to_look_inside(func) or _OPENED.get(func)
        if inner := kernel_of(func, key) if key is not None and not any_nested(args) else opened(func, args):
            push_mode(self)
            try:
                return inner(*args, **kwargs)
            finally:
                pop_mode()
        with no_torch_function():
            if not traits_of(func).touches_no_values:
                return self._dispatch(Operation(func, args, kwargs))
            return func(*args, **kwargs)

    def _dispatch(self, operation: Operation) -> Any:
        name, tensors, device = operation.name, operation.tensors, operation.kwargs.get("device")
        if name == "is_pinned":
            return is_pinned(tensors[0])
        if name == "_pin_memory":
            return _pinned(self._run(Operation(torch.ops.aten.clone.default, (tensors[0],), {})))
        indices = list(map(index_of, tensors))
        if device is not None:
            operation.index = self._gpus.index_named(device)
        elif name != "copy_":
            operation.index = next((index for index in indices if index is not None), None)
        is_meta = device.type == "meta" if device is not None else any(tensor.is_meta for tensor in tensors)
        if is_meta or (name == "_to_copy" and tensors and tensors[0].is_meta):
            return operation.run_on(_on_meta, "meta" if is_meta else "cpu")
        is_near = operation.index is not None or any(index is not None for index in indices)
        if is_near and self._gpus.on_transfer:
            for transfer in transfers_in(operation):
                self._gpus.on_transfer(transfer)
        if operation.index is not None and None in indices and not is_compiling():
            self._check_devices(operation)
        result = self._run(operation)
        if name == "_to_copy" and is_near and operation.index is None and operation.argument("non_blocking"):
            return _pinned(result)
        return _pinned(result) if operation.kwargs.get("pin_memory") else result

    def _check_devices(self, operation: Operation) -> None:
        is_strict = operation.name in _NEED_ONE_DEVICE or torch.Tag.pointwise in operation.operator.tags
        if is_strict and any(index_of(t) is None and t.dim() and t.numel() for t in operation.tensors):
            self._gpus.notices.here(
                Notice(
                    "mixed-devices",
                    "host and device tensors meet in one operator, which fails on a real GPU.",
                )
            )


hide_from_compiler(Kernels.__torch_dispatch__)


def _on_meta(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta or index_of(tensor) is None else torch.empty_like(tensor, device="meta")


def _pinned(tensor: Tensor) -> Any:
    own_block(tensor).pinned = True
    return tensor
