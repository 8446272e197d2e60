"""The fake device as Dynamo and AOTAutograd see it.

PyTorch's own fake tensors get the two faces that ours have: "cuda:N" to Python, and "cpu:N" to C++. So a graph is
traced through the same casts and choices of kernel as an eager step, and no driver is reached.
"""

from typing import Any

import torch
from torch import Tensor
from torch._dynamo import device_interface, trace_rules
from torch._dynamo.variables.builder import SourcelessBuilder, VariableBuilder
from torch._dynamo.variables.optimizer import OptimizerVariable
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode

from torchtwin.fake_cuda.gpus import Gpus, installed_gpus
from torchtwin.fake_cuda.kernels import Kernels
from torchtwin.fake_cuda.placement import Device, believed_device
from torchtwin.patches import Function, Patches, returning

_DEVICE = torch.ops.prim.device.default


def answer_for_tracing(patches: Patches, gpus: Gpus) -> None:
    def tracing_original(wrap: Function) -> Function:
        return lambda builder, value, *args: wrap(builder, Device if value is torch.device else value, *args)

    patches.wrap(VariableBuilder, "_wrap", tracing_original)
    patches.set(SourcelessBuilder, "create", staticmethod(tracing_original(SourcelessBuilder.create)))
    for mode in (FakeTensorMode, FunctionalTensorMode, ProxyTorchDispatchMode):
        patches.wrap(mode, "__torch_dispatch__", _on_believed_devices)
    patches.wrap(OptimizerVariable, "call_method", on_the_device)  # It makes the optimizer's state.
    for name in {"_cuda_CUDAAllocator_AllocatorState", "_set_cached_tensors_enabled"} - vars(torch._C).keys():
        patches.set(torch._C, name, object)  # Inductor's CUDA graphs import them, and a CPU build lacks them.
    _answer_for_fake_tensors(patches, gpus)
    _answer_for_interface(patches, gpus)
    _forget_functions()
    patches.callback(_forget_functions)


def _forget_functions() -> None:
    """Dynamo finds PyTorch's functions by name and remembers them, and its graphs are for one kind of device."""
    trace_rules.clear_lru_cache()
    TorchInGraphFunctionVariable._get_handlers.cache_clear()
    torch._dynamo.reset_code_caches()


def _believed(value: Any) -> Any:
    return believed_device(value) if type(value) is Device else value


def _on_believed_devices(dispatch: Function) -> Function:
    """Or a decomposition would take a cast for a move to another device."""

    def dispatched(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = {name: _believed(value) for name, value in (kwargs or {}).items()}
        return dispatch(mode, func, types, tuple(map(_believed, args)), named)

    return dispatched


def _answer_for_fake_tensors(patches: Patches, gpus: Gpus) -> None:
    new, make_subclass, dispatch = FakeTensor.__new__, Tensor._make_subclass, FakeTensor.__torch_dispatch__

    def make(*args: Any, **kwargs: Any) -> Any:
        return new(*map(_believed, args), **{name: _believed(value) for name, value in kwargs.items()})

    def make_with_keys(*args: Any, **kwargs: Any) -> Any:
        if "device_for_backend_keys" in kwargs:
            kwargs["device_for_backend_keys"] = gpus.actual(kwargs["device_for_backend_keys"])
        return make_subclass(*args, **kwargs)

    def dispatched(_: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = dispatch(func, types, args, kwargs or {})
        return gpus.actual(result) if func is _DEVICE else result

    handlers: Any = fake_tensor._DISPATCH_META_HANDLERS
    device_of = handlers[_DEVICE]
    patches.set(
        fake_tensor,
        "_DISPATCH_META_HANDLERS",
        handlers | {_DEVICE: lambda args: gpus.actual(device_of(args))},
    )
    patches.set(FakeTensor, "__new__", staticmethod(make))
    patches.set(FakeTensor, "__torch_dispatch__", classmethod(dispatched))
    patches.set(Tensor, "_make_subclass", staticmethod(make_with_keys))
    patches.set(FakeTensorMode, "avoid_device_init", True)
    patches.set(fake_tensor, "init_gpu_context", returning(None))


def _answer_for_interface(patches: Patches, gpus: Gpus) -> None:
    """The compiler took its own references to `torch.cuda`'s functions when it was imported."""
    interface: Any = device_interface.CudaInterface
    names = """current_device set_device device_count current_stream set_stream synchronize get_device_properties
        memory_allocated is_bf16_supported Stream Event"""
    for name in names.split():
        patches.set(interface, name, staticmethod(getattr(torch.cuda, name)))
    patches.set(interface.Worker, "get_device_properties", staticmethod(torch.cuda.get_device_properties))
    for name in ("exchange_device", "maybe_exchange_device"):
        patches.set(interface, name, staticmethod(gpus.exchange_device))


def on_the_device(work: Function) -> Function:
    """For what a compiler does with real tensors. It turns every mode off, the device's too."""

    def worked(*args: Any, **kwargs: Any) -> Any:
        with Kernels(installed_gpus(), real_values=False):
            return work(*args, **kwargs)

    return worked
