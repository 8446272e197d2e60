"""The kernels of serving engines, each in the one form that a served batch's twin gives it."""

from dataclasses import replace
from typing import NamedTuple

from torchtwin.ops.attention import Attention, attention_kernel
from torchtwin.ops.calls import Call
from torchtwin.ops.entries import Family, Operator
from torchtwin.ops.gemms import GEMM, Gemm, Gemms
from torchtwin.ops.kernels import Cuda, GemmKernel, KernelShape
from torchtwin.ops.questions import moved_bytes

PACKED_LINEAR, PAGED_ATTENTION = "torchtwin::packed_linear", "torchtwin::paged_attention"
_FACTORS = "slowdown memory_slowdown activity"


class _Packed(Gemms):
    def kernels(self, call: Call, cuda: Cuda) -> list[KernelShape]:
        """Memory sees the weights as they are stored, whatever they are multiplied in."""
        slowdown, memory_slowdown, activity = (_factor(call, name) for name in _FACTORS.split())
        moved = moved_bytes(call)
        return [
            each._replace(
                moved_bytes=moved,
                aligned=True,
                slowdown=slowdown,
                memory_slowdown=memory_slowdown,
                activity=activity,
                packing=min(moved / each.moved_bytes, 1),
            )
            for each in super().kernels(call, cuda)
            if isinstance(each, GemmKernel)
        ]


class _Paged(NamedTuple):
    shape: Attention
    uncounted_flops: int = 0

    @property
    def flops(self) -> int:
        return self.shape.flops

    @property
    def result_bytes(self) -> int:
        return self.shape.result_bytes

    def kernels(self, call: Call, cuda: Cuda) -> list[KernelShape]:
        """A tile has at least `rows` queries, however few heads share its keys."""
        shape = self.shape
        heads = max(shape.heads, shape.kv_heads * (call.integer("rows") // max(shape.queries, 1)))
        if not self.flops:
            return []
        kernel = attention_kernel(shape._replace(heads=heads), "cudnn", moved_bytes(call), cuda.rates)
        return [kernel._replace(activity=_factor(call, "activity"))]


def _factor(call: Call, name: str) -> float:
    value = call.argument(name)
    return value if isinstance(value, float) and 0 < value < 1000 else 1.0


def _packed(call: Call) -> Gemms | None:
    """Its rows are shared out among `groups` matrices, such as the experts that a batch touches."""
    source, results, groups = call.tensor("self"), call.output_tensors, max(call.integer("groups"), 1)
    if source is None or len(source.shape) != 2 or not results or len(results[0].shape) != 2:
        return None
    rows, depth = source.shape
    return _Packed([Gemm(groups, -(-rows // groups), results[0].shape[1], depth, source.dtype)])


def _paged(call: Call) -> _Paged | None:
    """Each is [sequences, positions, heads, size]. A row of the cache holds a key and its value."""
    shapes = [spec.shape for spec in call.input_tensors + call.output_tensors]
    if list(map(len, shapes)) != [4, 4, 4]:
        return None
    (batch, queries, heads, size), (_, keys, kv_heads, _), (*_, value_size) = shapes
    dtype, window = call.input_tensors[0].dtype, max(call.integer("window"), 0)
    return _Paged(
        Attention(batch, heads, kv_heads, queries, keys, size, value_size, dtype, causal=True, window=window)
    )


replace(GEMM, geometry=_packed).define(PACKED_LINEAR, f"self weight groups {_FACTORS}")
Operator(Family.ATTENTION, geometry=_paged).define(PAGED_ATTENTION, "query cache window rows activity")
