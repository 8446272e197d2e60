"""Operators that multiply matrices."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, compress
from typing import NamedTuple

from torchtwin.ops.calls import Call, TensorSpec, tensor_spec
from torchtwin.ops.decomposed import Decomposed, aten
from torchtwin.ops.dtypes import item_bytes, values_in
from torchtwin.ops.entries import Equivalent, Family, Geometry, Operator
from torchtwin.ops.kernels import Cuda, GemmKernel, KernelShape, unit_for
from torchtwin.ops.sparse import sampled_product, sparse_gradients, sparse_product
from torchtwin.ops.steering import Control, operand, spec_of


class Gemm(NamedTuple):
    """`batch` GEMMs of an m × k matrix and a k × n matrix."""

    batch: int
    m: int
    n: int
    k: int
    dtype: str
    steps: int = 1
    """How many times it runs, each after the last, as over the positions of a recurrent layer."""

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k * self.steps * values_in(self.dtype)


class Gemms(list[Gemm]):
    """Those of one call."""

    uncounted_flops = 0

    @property
    def flops(self) -> int:
        return sum([each.flops for each in self])

    @property
    def result_bytes(self) -> int:
        return sum(
            each.batch * each.m * each.n * each.steps * max(item_bytes(each.dtype), 2) for each in self
        )

    def kernels(self, call: Call, cuda: Cuda) -> list[KernelShape]:
        aligned = all(map(_is_aligned, call.input_tensors))
        return [
            gemm_kernel(
                each, cuda.rates, cuda.tf32.gemms, aligned and each.n * item_bytes(each.dtype) % 16 == 0
            )
            for each in self
            if each.flops
        ]


class _Accumulated(Gemms):
    def kernels(self, call: Call, cuda: Cuda) -> list[KernelShape]:
        """Only a vector of biases is added inside the GEMM's kernel."""
        kernels, added = super().kernels(call, cuda), call.input_tensors[0]
        if len(added.shape) < 2 or call.argument("beta") == 0:
            return kernels
        # A sum that is wider than the product is also written wider.
        wider = added.nbytes - self.result_bytes if added.dtype != self[0].dtype else 0
        extra = added.nbytes * (1 if call.is_in_place else 3) + max(wider, 0)
        return [
            each._replace(moved_bytes=each.moved_bytes + extra / each.launches)
            for each in kernels
            if isinstance(each, GemmKernel)
        ]


class _Grouped(Gemms):
    def kernels(self, call: Call, cuda: Cuda) -> list[KernelShape]:
        """One launch takes all the groups. An expert with no tokens is not read."""
        return Gemms([self[-1]._replace(batch=sum(each.batch for each in self if each.flops))]).kernels(
            call, cuda
        )


def gemm_kernel(
    gemm: Gemm, rates: Mapping[str, float], tf32: bool = False, aligned: bool = True
) -> GemmKernel:
    batch, m, n, k, dtype, steps = gemm
    item = item_bytes(dtype)
    moved = batch * ((m + n) * k * item + m * n * max(item, 2))
    rate, tensor_cores = unit_for(dtype, rates, tf32)
    rate /= values_in(dtype)
    return GemmKernel(batch, m, n, k, item, rate, tensor_cores, moved, aligned, launches=steps)


def _is_aligned(matrix: TensorSpec) -> bool:
    if len(matrix.shape) < 2 or 1 in matrix.shape[-2:]:
        return True
    pitch = matrix.shape[-1] if matrix.strides is None else max(matrix.strides[-2:])
    return pitch * item_bytes(matrix.dtype) % 16 == 0


def _multiply(left: tuple[int, ...], right: tuple[int, ...], dtype: str) -> Gemm:
    *left_batch, m, k = left if len(left) > 1 else (1, *left)
    *right_batch, _, n = right if len(right) > 1 else (*right, 1)
    if not right_batch:
        return Gemm(1, m * math.prod(left_batch), n, k, dtype)
    width = max(len(left_batch), len(right_batch))
    padded = ([1] * (width - len(batch)) + batch for batch in (left_batch, right_batch))
    return Gemm(math.prod(map(max, *padded)), m, n, k, dtype)


def _product(left: TensorSpec | None, right: TensorSpec | None, kind: type[Gemms] = Gemms) -> Geometry | None:
    if left is None or right is None or not left.shape or not right.shape:
        return None
    if left.is_sparse or right.is_sparse:
        return sparse_product(left, right)
    if "nested" not in (left.layout, right.layout):
        return kind([_multiply(left.shape, right.shape, left.dtype)])
    # Beside a nested tensor, a dense one has a slice for each of its parts.
    count = len(left.parts or right.parts)
    lefts, rights = (
        each.parts if each.layout == "nested" else (each.shape[1:],) * count for each in (left, right)
    )
    if not count or len(lefts) != len(rights) or not all(lefts + rights):
        return None
    return Gemms(_multiply(*shapes, left.dtype) for shapes in zip(lefts, rights, strict=True))


def _pair(left: str, right: str, kind: type[Gemms] = Gemms) -> Callable[[Call], Geometry | None]:
    return lambda call: _product(call.tensor(left), call.tensor(right), kind)


def _pairs(call: Call) -> Decomposed | None:
    pairs = zip(call.tensors("self"), call.tensors("mat2"), strict=False)
    return Decomposed(calls) if (calls := [Call("aten::mm", "", pair) for pair in pairs]) else None


def _one_by_one(call: Call) -> Gemms | None:
    """Transformer Engine's grouped GEMM is a loop over the groups, which may add into its result."""
    found = _product(call.tensor("batch1"), call.tensor("batch2"))
    kind = _Accumulated if call.is_in_place else Gemms
    return (
        kind(each._replace(batch=1, steps=each.batch) for each in found) if isinstance(found, Gemms) else None
    )


def _both_gradients(call: Call) -> Gemms | None:
    """Of a product of nested tensors."""
    forward = _product(call.tensor("self"), call.tensor("other"))
    if not isinstance(forward, Gemms):
        return None
    both = ([g._replace(n=g.k, k=g.n) for g in forward], [g._replace(m=g.k, k=g.m) for g in forward])
    return Gemms(chain(*compress(both, call.integers("mask") or (1, 1))))


def rows_of(spec: TensorSpec | None) -> tuple[int, int] | None:
    """How many it has, and their width."""
    shapes = () if spec is None else spec.parts if spec.layout == "nested" else (spec.shape,)
    if not shapes or not all(shapes):
        return None
    return sum(math.prod(shape[:-1]) for shape in shapes), shapes[0][-1]


def _linear(call: Call, weight_has_rows: bool = True) -> Gemms | None:
    """A weight may be packed or hidden in an object, so the width of the result comes first."""
    source, weight = call.input_tensors[:1], call.tensor("weight", "mat2")
    rows, result = (rows_of(next(iter(each), None)) for each in (source, call.output_tensors))
    n = result[1] if result else weight.shape[0] if weight_has_rows and weight and weight.shape else None
    if rows is None or n is None:
        return None
    dtype = "int8" if source[0].dtype.startswith("q") else source[0].dtype
    return Gemms([Gemm(1, rows[0], n, rows[1], dtype)])


def _linear_backward(call: Call, wanted: tuple[int, int] = (1, 1)) -> Gemms | None:
    gradient, weight = call.tensor("grad_output"), call.tensor("weight")
    if gradient is None or not (rows := rows_of(gradient)) or weight is None or len(weight.shape) != 2:
        return None
    m, (n, k) = rows[0], weight.shape
    both = (Gemm(1, m, k, n, gradient.dtype), Gemm(1, n, k, m, gradient.dtype))
    return Gemms(compress(both, call.integers("output_mask") or wanted))


def _two_of_four(call: Call) -> Gemms | None:
    """A product with a 2:4 sparse matrix, counted as makers do: as if it were dense."""
    dense, results = call.tensor("dense_B", "mat2"), call.output_tensors
    if dense is None or len(dense.shape) != 2 or not results or not dense.numel:
        return None
    k, n = dense.shape
    return Gemms([Gemm(1, results[0].numel // n, n, k, dense.dtype)])


def _combinations(call: Call) -> Gemms | None:
    source, coefficients = call.tensor("input"), call.tensor("coefficients")
    if source is None or coefficients is None or len(coefficients.shape) != 2:
        return None
    m, k = coefficients.shape
    return Gemms([Gemm(1, m, source.numel // max(k, 1), k, source.dtype)])


GEMM = Operator(Family.GEMM, geometry=_pair("self", "mat2"))
_UNSCALED = Equivalent(
    "quantized.scaled_product",
    "the same product in bfloat16",
    arguments=lambda _: ("self mat2 offs out_dtype", {}),
)
GEMM.define("mm bmm _int_mm")
GEMM.define("_scaled_mm _scaled_mm_v2", equivalent=_UNSCALED)
GEMM.define("mv", geometry=_pair("self", "vec"))
GEMM.define("dot", geometry=_pair("self", "tensor"))
GEMM.define("vdot matmul _sparse_sparse_matmul _sparse_mm_reduce_impl", geometry=_pair("self", "other"))
GEMM.define("matmul_backward", geometry=_both_gradients)
GEMM.define("_sparse_mm", geometry=_pair("sparse", "dense"))
GEMM.define("addmm", geometry=_pair("mat1", "mat2", _Accumulated))
GEMM.define("_scaled_addmm", "self mat1 mat2", geometry=_pair("mat1", "mat2", _Accumulated))
GEMM.define("baddbmm", geometry=_pair("batch1", "batch2", _Accumulated))
GEMM.define("torchtwin::gemm_loop", "batch1 batch2", geometry=_one_by_one)
GEMM.define("torchtwin::gemm_loop_", "self batch1 batch2", geometry=_one_by_one)
GEMM.define("addbmm", geometry=_pair("batch1", "batch2"))
GEMM.define("addmv", geometry=_pair("mat", "vec"))
GEMM.define("_addmm_activation _sparse_addmm sspaddmm hspmm", geometry=_pair("mat1", "mat2"))
GEMM.define("sparse_sampled_addmm", geometry=sampled_product)
GEMM.define("_sparse_mm_reduce_impl_backward", geometry=sparse_gradients)
GEMM.define("_cslt_sparse_mm _sparse_semi_structured_mm _sparse_semi_structured_addmm", geometry=_two_of_four)
GEMM.define("_compute_linear_combination", geometry=_combinations)
GEMM.define("_foreach_mm", "self mat2", geometry=_pairs)
GEMM.define(
    "linear mkldnn_linear _weight_int4pack_mm_for_cpu _sparse_semi_structured_linear",
    geometry=_linear,
)
GEMM.define(
    "_linear_pointwise aiter::gemm_a16w16 vllm::rocm_unquantized_gemm", "self weight", geometry=_linear
)
_PACKED = replace(GEMM, geometry=partial(_linear, weight_has_rows=False))
_PACKED.define("""_dyn_quant_matmul_4bit _mixed_dtypes_linear mkl::_mkl_linear
    onednn::qlinear_pointwise quantized::int4mm_packed_weight_cpu""")
_PACKED.define_matching(r"_?quantized::linear(_relu|_leaky_relu|_tanh)?(_dynamic(_fp16)?)?$")
GEMM.define("linear_backward mkldnn_linear_backward", geometry=_linear_backward)
GEMM.define("mkldnn_linear_backward_input", geometry=partial(_linear_backward, wanted=(1, 0)))
GEMM.define("mkldnn_linear_backward_weights", geometry=partial(_linear_backward, wanted=(0, 1)))


def _grouped(call: Call) -> Gemms | None:
    """Experts' GEMMs, with the ragged dimension shared out as evenly as it can be."""
    left, right = call.tensor("self"), call.tensor("mat2")
    if left is None or right is None or min(len(left.shape), len(right.shape)) < 2:
        return None
    (*left_groups, m, k), (*right_groups, _, n) = left.shape, right.shape
    offsets = [spec.numel for spec in call.input_tensors[2:] if spec.dtype == "int32"]
    groups = max((left_groups or right_groups or offsets or [1])[0], 1)
    if left_groups and right_groups:
        return Gemms([Gemm(groups, m, n, k, left.dtype)])
    ragged, sizes = "n" if left_groups else "m" if right_groups else "k", {"m": m, "n": n, "k": k}
    used = (call.lengths_in("offs") or (sizes[ragged],))[-1]  # What lies past the last offset is padding.
    each, spare = divmod(min(max(used, 0), sizes[ragged]), groups)
    shares = (sizes | {ragged: each, "batch": groups - spare}, sizes | {ragged: each + 1, "batch": spare})
    return _Grouped(Gemm(s["batch"], s["m"], s["n"], s["k"], left.dtype) for s in shares if s["batch"])


def _group_ends(call: Call) -> Iterator[Control]:
    left, right = spec_of(call, "self"), spec_of(call, "mat2")
    by_rows = left.shape[0 if len(right.shape) == 3 else 1]
    total = right.shape[-1] if len(left.shape) == 3 else by_rows
    # Kernels need each group of a reduced or innermost dimension to begin on 16 bytes.
    aligned = left.device != "cpu" and len(right.shape) == 2
    yield Control(
        operand(call, "offs"), "ends", total, sizes=(16 // item_bytes(left.dtype) if aligned else 1,)
    )


_GROUPED = replace(GEMM, geometry=_grouped, lengths=("offs",), only_total=True, controls=_group_ends)
_GROUPED.define("_grouped_mm")
_GROUPED.define("_scaled_grouped_mm _scaled_grouped_mm_v2", equivalent=_UNSCALED)
_GROUPED.define(
    "transformers::grouped_mm_fallback",
    "self mat2 offs",
    equivalent=_UNSCALED._replace(runs_as="aten::_grouped_mm"),
)


def _trilinear(call: Call) -> Decomposed | None:
    """As ATen runs it, for nn.Bilinear and its gradients: two products for each slice of one dimension."""
    shapes, summed = [], set(call.integers("sumdim") or ())
    for number in "123":
        spec, added = call.tensor(f"i{number}"), call.argument(f"expand{number}")
        if spec is None or not isinstance(added, tuple) or not isinstance(call.argument("sumdim"), tuple):
            return None
        shape = list(spec.shape)
        for axis in sorted(call.integers(f"expand{number}") or ()):
            shape.insert(axis, 1)
        shapes.append(shape)
    unrolled, dtype = call.integer("unroll_dim", default=1), call.input_tensors[0].dtype
    if len(set(map(len, shapes))) > 1 or not 0 <= unrolled < len(shapes[0]):
        return None
    times = max(shape[unrolled] for shape in shapes)
    for shape in shapes:
        shape[unrolled] = 1
    early = (summed - {unrolled}) & set(call.integers("expand3") or ())
    first, between = _sum_of_products(shapes[0], shapes[1], early, dtype)
    second, last = _sum_of_products(between, shapes[2], summed - {unrolled} - early, dtype)
    result = tensor_spec(dtype, last)
    return Decomposed([first, second, aten("add_", result, result, result)], times)


def _sum_of_products(left: list[int], right: list[int], axes: set[int], dtype: str) -> tuple[Call, list[int]]:
    """The call that multiplies two tensors and sums over some axes, and the shape of its result."""
    shape = [1 if axis in axes else max(sizes) for axis, sizes in enumerate(zip(left, right, strict=True))]
    if not axes:
        return aten("mul", *(tensor_spec(dtype, each) for each in (shape, left, right))), shape
    batch = m = n = k = 1
    for axis, (a, b) in enumerate(zip(left, right, strict=True)):
        if axis in axes:
            k *= min(a, b)
        elif a == b:
            batch *= a
        else:
            m, n = m * a, n * b
    return aten("bmm", *(tensor_spec(dtype, (batch, *each)) for each in ((m, n), (m, k), (k, n)))), shape


GEMM.define("_trilinear", geometry=_trilinear)
