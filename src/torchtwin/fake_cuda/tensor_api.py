"""Tensors, factories and storages as Python sees them: on "cuda", where C++ has them on "cpu:N"."""

from collections.abc import Callable
from typing import Any

import torch
import torch.jit._builtins
from torch import Tensor, UntypedStorage
from torch.overrides import _get_current_function_mode_stack
from torch.utils import _device

from torchtwin.fake_cuda import guesses
from torchtwin.fake_cuda.generators import GpuGenerator
from torchtwin.fake_cuda.gpus import Gpus
from torchtwin.fake_cuda.operations import map_tensors, tensors_in
from torchtwin.fake_cuda.placement import (
    HOST,
    Device,
    as_bytes,
    believed_device,
    index_of,
    is_pinned,
    knowledge_of,
)
from torchtwin.patches import Function, Patches, returning
from torchtwin.torch_private.compiler.frames import is_compiling
from torchtwin.torch_private.modes import no_dispatch

_C: Any = torch._C
_FACTORIES = """empty empty_strided empty_permuted zeros ones full eye arange linspace logspace rand randn randint
    randperm normal scalar_tensor tril_indices triu_indices hann_window hamming_window empty_like zeros_like
    ones_like full_like rand_like randn_like randint_like sparse_coo_tensor"""
_METHODS = "new_empty new_empty_strided new_zeros new_ones new_full"
_TYPED = "Float Double Half BFloat16 Long Int Short Char Byte Bool"


def answer_for_tensors(patches: Patches, gpus: Gpus) -> None:
    torch.jit._builtins._get_builtin_table()
    _device._device_constructors()  # both remember the functions that they see first, which must be the real ones
    for name in _FACTORIES.split():
        _wrap_builtin(patches, name, lambda factory: _with_actual_device(factory, gpus))
    for name in ("tensor", "as_tensor", "asarray"):
        _wrap_builtin(patches, name, lambda factory: _from_data(factory, gpus))
    for name in _METHODS.split():
        patches.wrap(Tensor, name, lambda method: _with_actual_device(method, gpus))
    wrap = _with_actual_device(Tensor._make_wrapper_subclass, gpus)

    def make_wrapper(*args: Any, **kwargs: Any) -> Any:
        return wrap(*(gpus.actual(each) if type(each) is Device else each for each in args), **kwargs)

    patches.set(Tensor, "_make_wrapper_subclass", staticmethod(make_wrapper))
    _answer_for_placement(patches)
    _answer_for_moves(patches, gpus)
    _answer_for_reads(patches, gpus)
    _answer_for_storages(patches, gpus)
    _answer_for_devices(patches, gpus)
    ours = [Tensor.to, Tensor.cuda, Tensor.get_device]
    lazy = vars(torch.nn.parameter)["UninitializedTensorMixin"]
    patches.set(lazy, "_allowed_methods", [*lazy._allowed_methods, *ours])


def _wrap_builtin(patches: Patches, name: str, wrap: Callable[[Function], Function]) -> None:
    patches.wrap(torch, name, wrap)
    _tell_torchscript(patches, name)


def _tell_torchscript(patches: Patches, name: str) -> None:
    table, key = torch.jit._builtins._get_builtin_table(), id(getattr(torch, name))
    table[key] = f"aten::{name}"
    patches.callback(table.pop, key)


def _with_actual_device(function: Function, gpus: Gpus) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs and Gpus.installed is gpus:
            kwargs["device"] = gpus.actual(kwargs["device"])
        return function(*args, **kwargs)

    return call


def _from_data(factory: Function, gpus: Gpus) -> Function:
    """PyTorch builds these out of sight of any mode. On CUDA too they are made on the host and uploaded."""

    def make(*args: Any, **kwargs: Any) -> Any:
        if not args or Gpus.installed is not gpus:
            return factory(*args, **kwargs)
        data, asked = args[0], kwargs.pop("device", None)
        device = gpus.actual(_default_device() if asked is None else asked)
        if isinstance(data, Tensor):
            return factory(*args, **kwargs, device=device)
        if isinstance(data, list | tuple) and tensors_in(data[:1]):
            data = map_tensors(data, lambda item: item if index_of(item) is None else item.cpu())
        on_gpu = device is not None and gpus.index_named(device) is not None
        pinned, needs_grad = kwargs.pop("pin_memory", False), kwargs.pop("requires_grad", False)
        tensor = factory(data, *args[1:], **kwargs, device=HOST if on_gpu else device)
        tensor = tensor.to(device) if on_gpu else tensor.pin_memory() if pinned else tensor
        return tensor.requires_grad_() if needs_grad else tensor

    return make


def _default_device() -> torch.device | None:
    modes = _get_current_function_mode_stack() if _C._is_torch_function_mode_enabled() else []
    return next((mode.device for mode in reversed(modes) if isinstance(mode, _device.DeviceContext)), None)


def _answer_for_placement(patches: Patches) -> None:
    device_in_cpp = _C.TensorBase.device.__get__

    def device(tensor: Tensor) -> torch.device:
        return believed_device(device_in_cpp(tensor))

    def grouping(group: Function) -> Function:
        return lambda *args: {(believed_device(on), kind): v for (on, kind), v in group(*args).items()}

    patches.set(Tensor, "device", property(device))
    patches.set(Tensor, "is_cuda", property(lambda tensor: device(tensor).type == "cuda"))
    patches.set(Tensor, "is_cpu", property(lambda tensor: device(tensor).type == "cpu"))
    patches.set(Tensor, "is_pinned", lambda tensor, device=None: is_pinned(tensor))
    patches.set(Tensor, "record_stream", returning(None))
    patches.wrap(_C, "_group_tensors_by_device_and_dtype", grouping)


def _answer_for_moves(patches: Patches, gpus: Gpus) -> None:
    def moving(to: Function) -> Function:
        def move(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if "device" in kwargs:
                kwargs["device"] = gpus.actual(kwargs["device"])
            return to(tensor, *map(gpus.actual, args[:1]), *args[1:], **kwargs)

        return move

    def cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
        return tensor.to(gpus.index_or_current(device), non_blocking=non_blocking, **kwargs)

    def typing(recast: Function) -> Function:
        def typed(tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
            if dtype is None:
                name = recast(tensor)
                return (
                    name.replace("torch.", "torch.cuda.") if tensor.is_cuda and "cuda" not in name else name
                )
            if isinstance(dtype, torch.dtype):
                return recast(tensor, dtype, *args, **kwargs)
            name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
            return tensor.to("cuda" if "cuda" in name else "cpu", getattr(torch, name.split(".")[-1]).dtype)

        return typed

    def renewing(new: Function) -> Function:
        def made(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if index_of(tensor) is None:
                return new(tensor, *args, **kwargs)
            return _legacy(tensor.dtype, tensor.device, *args)

        return made

    def new_tensor(tensor: Tensor, data: Any, **kwargs: Any) -> Tensor:
        given = {name: value for name, value in kwargs.items() if value is not None}
        return torch.tensor(data, **{"dtype": tensor.dtype, "device": tensor.device, **given})

    def assigning(assign: Function) -> Function:
        def assigned(tensor: Tensor, index: Any, value: Any) -> Any:
            if type(value) in (int, float, bool) and index_of(tensor) is not None and not is_compiling():
                with no_dispatch():  # as on CUDA, the number stays on the host
                    value = torch.scalar_tensor(value, dtype=tensor.dtype, device="cpu")
            return assign(tensor, index, value)

        return assigned

    patches.wrap(Tensor, "to", moving)
    patches.set(Tensor, "cuda", cuda)
    patches.wrap(Tensor, "type", typing)
    patches.wrap(Tensor, "new", renewing)
    patches.set(Tensor, "new_tensor", new_tensor)
    patches.wrap(Tensor, "__setitem__", assigning)
    for name in _TYPED.split():
        patches.set(torch.cuda, f"{name}Tensor", _legacy_class(f"{name}Tensor"))


def _legacy(dtype: torch.dtype, device: Any, *args: Any) -> Tensor:
    """`torch.cuda.FloatTensor(...)` and `tensor.new(...)` take sizes or data."""
    if args and type(args[0]) not in (int, torch.Size):
        return torch.as_tensor(args[0], dtype=dtype, device=device)
    return torch.empty(*args or (0,), dtype=dtype, device=device)


def _legacy_class(name: str) -> type:
    dtype = getattr(torch, name).dtype

    class Legacy(type):
        def __call__(cls, *args: Any, device: Any = "cuda") -> Tensor:
            return _legacy(dtype, device, *args)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, Tensor) and instance.is_cuda and instance.dtype == dtype

    return Legacy(name, (), {"__module__": "torch.cuda", "dtype": dtype, "is_cuda": True})


def _answer_for_reads(patches: Patches, gpus: Gpus) -> None:
    """These look at a host tensor's memory with no operator."""

    def on_host(tensor: Tensor) -> Tensor:
        tensor = tensor if index_of(tensor) is None else tensor.detach().cpu()
        if not knowledge_of(tensor):
            return tensor
        gpus.notices.read(1.0 if tensor.is_floating_point() else 1)
        with no_dispatch():
            return guesses.readable(tensor).detach().contiguous()

    def is_wrapper(tensor: Tensor) -> bool:
        return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__

    def listing(tolist: Function) -> Function:
        return lambda tensor: tolist(tensor if is_wrapper(tensor) else on_host(tensor))

    def converting(numpy: Function) -> Function:
        def converted(tensor: Tensor, *, force: bool = False) -> Any:
            if index_of(tensor) is not None and not force:
                raise TypeError(
                    f"can't convert {tensor.device} device type tensor to numpy. "
                    "Use Tensor.cpu() to copy the tensor to host memory first."
                )
            return numpy(tensor if is_wrapper(tensor) else on_host(tensor), force=force)

        return converted

    def showing(show: Function) -> Function:
        def shown(tensor: Tensor, **kwargs: Any) -> Any:
            if is_wrapper(tensor) or (index_of(tensor) is None and not knowledge_of(tensor)):
                return show(tensor, **kwargs)
            return f"{show(on_host(tensor).detach(), **kwargs)[:-1]}, device='{tensor.device}')"

        return shown

    patches.wrap(Tensor, "tolist", listing)
    patches.wrap(Tensor, "numpy", converting)
    patches.wrap(Tensor, "__repr__", showing)


def _answer_for_storages(patches: Patches, gpus: Gpus) -> None:
    def resizing(resize: Function) -> Function:
        def resized(storage: UntypedStorage, nbytes: int) -> Any:
            """FSDP frees a storage and takes it up again. Its addresses stay, and only its size is changed."""
            block = vars(storage).get("block")
            if block is None or storage.resizable() or nbytes > _C.StorageBase.nbytes(storage):
                return resize(storage, nbytes)
            block.usage.add(nbytes - block.nbytes)
            block.nbytes = nbytes
            vars(storage).update(size=returning(nbytes), nbytes=returning(nbytes))
            return storage

        return resized

    def cloning(clone: Function) -> Function:
        return lambda old: as_bytes(old).clone().untyped_storage() if "block" in vars(old) else clone(old)

    def restoring(restore: Function) -> Function:
        def restored(storage: UntypedStorage, location: str) -> Any:
            if not location.startswith("cuda"):
                return restore(storage, location)
            return as_bytes(storage).to(location).untyped_storage()

        return restored

    patches.wrap(UntypedStorage, "resize_", resizing)
    patches.wrap(UntypedStorage, "clone", cloning)
    patches.wrap(torch.serialization, "default_restore_location", restoring)


def _answer_for_devices(patches: Patches, gpus: Gpus) -> None:
    """A bare number means a GPU only to a PyTorch that has found one."""

    def named(*args: Any) -> tuple[Any, ...]:
        return (Device("cuda", args[0]), *args[1:]) if args and type(args[0]) is int else args

    def parsing(parse: Function) -> Function:
        def parsed(*args: Any, **kwargs: Any) -> Any:
            kwargs |= {"device": named(kwargs["device"])[0]} if "device" in kwargs else {}
            return parse(*named(*args), **kwargs)

        return parsed

    def generator(device: Any = "cpu") -> Any:
        index = gpus.index_named(device)
        return _C.Generator(device) if index is None else GpuGenerator(Device("cuda", index))

    patches.wrap(_C._nn, "_parse_to", parsing)
    patches.set(torch, "device", _stand_in_class(Device, lambda *args, **kw: Device(*named(*args), **kw)))
    _tell_torchscript(patches, "device")
    patches.set(torch, "Generator", _stand_in_class(_C.Generator, generator))


def _stand_in_class(real: type, make: Function) -> type:
    """Passes for a class that cannot be changed or subclassed, and makes its instances with `make`."""

    class StandIn(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return make(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return subclass is cls or issubclass(subclass, real)

        def __getattr__(cls, name: str) -> Any:
            return getattr(real, name)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is real

        def __hash__(cls) -> int:
            return hash(real)

    return StandIn(real.__name__, (), {"__module__": "torch"})
