"""PyTorch's values in the twin's terms."""

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import torch
from msgspec.structs import replace

from torchtwin.fake_cuda.placement import believed_device
from torchtwin.ops import Argument, Call, Complex, Symbol, TensorSpec, Unknown, map_atoms, tensor_spec
from torchtwin.torch_private.operators import OpOverload, is_registered, schema_of
from torchtwin.torch_private.tensors import nested_shapes

_SYMBOL_KINDS: dict[type, Any] = {
    torch.dtype: "dtype",
    torch.layout: "layout",
    torch.memory_format: "memory_format",
    torch.qscheme: "qscheme",
}
_PLAIN = frozenset((type(None), bool, int, float, str))
_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Signature:
    name: str
    overload: str
    parameters: tuple[str, ...]
    defaults: tuple[Any, ...]
    writes: tuple[int, ...]
    results: int

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Every argument, in the schema's order."""
        if not kwargs:
            return [*args, *self.defaults[len(args) :]]
        rest = range(len(args), len(self.parameters))
        return [*args, *(kwargs.get(self.parameters[index], self.defaults[index]) for index in rest)]


@cache
def signature_of(operator: Any) -> Signature:
    if not isinstance(operator, OpOverload):
        return Signature(f"higher_order::{operator.name()}", "", (), (), (), 1)
    schema = schema_of(operator)
    # Asked now and remembered: a script's own operators are gone once it has ended, when its profile is read.
    is_registered(schema.name, schema.overload_name)
    return Signature(
        schema.name,
        schema.overload_name,
        tuple(parameter.name for parameter in schema.arguments),
        tuple(parameter.default_value for parameter in schema.arguments),
        tuple(i for i, each in enumerate(schema.arguments) if each.alias_info and each.alias_info.is_write),
        len(schema.returns),
    )


def describe_call(
    operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Call, list[torch.Tensor]]:
    """Before it runs, so without its results. The tensors are its operands."""
    signature, tensors = signature_of(operator), list[torch.Tensor]()
    arguments = tuple([describe(value, tensors) for value in signature.bind(args, kwargs)])
    return Call(signature.name, signature.overload, arguments, (), signature.writes), tensors


def describe_results(operator: Any, call: Call, result: Any) -> tuple[Call, list[torch.Tensor]]:
    count, made = signature_of(operator).results, list[torch.Tensor]()
    if count == 1 and isinstance(result, torch.Tensor):
        return Call(call.name, call.overload, call.args, (spec_of(result),), call.writes), [result]
    results = result if count > 1 else (result,) * count
    outputs = map_atoms(tuple([describe(value, made) for value in results]), _without_values)
    return Call(call.name, call.overload, call.args, outputs, call.writes), made


def _without_values(result: Any) -> Any:
    """A number that an operator returns, as `item` does, is the user's data."""
    return result if result is None or isinstance(result, TensorSpec) else Unknown(type(result).__name__)


def describe(value: Any, tensors: list[torch.Tensor], depth: int = 2) -> Argument:
    """The tensors that become operands are appended to `tensors`."""
    if type(value) in _PLAIN:
        return value  # type: ignore[no-any-return]
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return spec_of(value)
    if isinstance(value, list | tuple) and depth:
        if _PLAIN.issuperset(map(type, value)):
            return tuple(value)
        return tuple([describe(item, tensors, depth - 1) for item in value])  # type: ignore[misc]
    if type(value) in _SYMBOL_KINDS:
        return Symbol(_SYMBOL_KINDS[type(value)], _short(value))
    if isinstance(value, torch.device):
        return Symbol("device", device_name(value))
    if isinstance(value, complex):
        return Complex(value.real, value.imag)
    return Unknown(type(value).__name__)


def spec_of(tensor: torch.Tensor) -> TensorSpec:
    device = "cpu" if tensor.device == _HOST else device_name(tensor.device)
    if tensor.is_nested:
        return TensorSpec(
            _short(tensor.dtype),
            (tensor.numel(),),
            device=device,
            layout="nested",
            parts=nested_shapes(tensor),
        )
    if tensor.layout is not torch.strided:
        return _unstrided_spec(tensor, TensorSpec(_short(tensor.dtype), tuple(tensor.shape), None, device))
    spec = _dense_spec(tensor.dtype, tensor.shape, tensor.stride(), device)
    pinned = device == "cpu" and torch.cuda.is_initialized() and tensor.is_pinned()
    if pinned or tensor.is_conj() or tensor.is_neg():
        return replace(spec, conjugated=tensor.is_conj(), negated=tensor.is_neg(), pinned=pinned)
    return spec


@lru_cache(maxsize=1 << 16)
def _dense_spec(dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...], device: str) -> TensorSpec:
    return tensor_spec(_short(dtype), shape, strides, device)


def device_name(device: torch.device) -> str:
    device = believed_device(device)
    if device.type == "cuda" and device.index not in (None, torch.cuda.current_device()):
        return str(device)
    return device.type


def _unstrided_spec(tensor: torch.Tensor, spec: TensorSpec) -> TensorSpec:
    spec = replace(spec, layout=_short(tensor.layout))
    if not spec.is_sparse:
        return spec
    spec = replace(spec, nnz=tensor._nnz(), dense_dims=tensor.dense_dim())
    if tensor.layout == torch.sparse_coo:
        return replace(spec, coalesced=tensor.is_coalesced())
    if tensor.layout in (torch.sparse_bsr, torch.sparse_bsc):
        shape = tensor.values().shape
        return replace(spec, block=tuple(shape[: len(shape) - spec.dense_dims][-2:]))
    return spec


@cache
def _short(constant: object) -> str:
    return str(constant).removeprefix("torch.")
