"""The tensors and storages of a step, as its ops are given their operands."""

from msgspec import Struct

from torchtwin.formats.traces.loose_json import LARGEST
from torchtwin.ops import Call, TensorSpec, Unknown, item_bytes
from torchtwin.twin import Summary

_TAKE_NUMBERS = frozenset(
    f"aten::{name}{suffix}"
    for name in ("add", "sub", "mul", "div", "rsub", "floor_divide", "remainder")
    for suffix in ("", "_")
)
_NUMBER_TYPES = {"float64": "float", "int64": "int", "bool": "bool", "complex128": "complex"}


class Tensor(Struct, gc=False):
    number: int
    storage: int
    offset: int
    values: Summary | None = None


class Flow:
    def __init__(self) -> None:
        self.storage_bytes: list[int] = []
        self._tensors = 0

    def new_storage(self, nbytes: int) -> int:
        self.storage_bytes.append(min(nbytes, LARGEST - 1))
        return len(self.storage_bytes) - 1

    def new_tensor(self, storage: int, offset: int = 0) -> Tensor:
        self._tensors += 1
        return Tensor(self._tensors - 1, storage, offset)

    def grow(self, storage: int, nbytes: int) -> None:
        self.storage_bytes[storage] = min(max(self.storage_bytes[storage], nbytes), LARGEST - 1)


def reach_bytes(spec: TensorSpec, offset: int) -> int:
    """The smallest storage that holds the tensor at that offset."""
    return offset * item_bytes(spec.dtype) + spec.span_bytes


def with_lost_number(call: Call) -> Call | None:
    """The call, if its second operand is a Python number that PyTorch wrapped: `x.add(1e-8)`. Else None."""
    if call.name not in _TAKE_NUMBERS:
        return None
    first, second = call.argument("self"), call.argument("other")
    if not (isinstance(first, TensorSpec) and isinstance(second, TensorSpec)):
        return None
    if second.shape or second.device != "cpu" or second.dtype not in _NUMBER_TYPES:
        return None
    return call.with_arguments(other=Unknown(_NUMBER_TYPES[second.dtype]))
