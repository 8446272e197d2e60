"""Factorisations, solvers, distances and Fourier transforms.

Counts are the leading terms in Golub and Van Loan's Matrix Computations, and 5 N log2 N for a complex transform.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from torchtwin.ops.calls import Call, TensorSpec, tensor_spec
from torchtwin.ops.decomposed import Decomposed, Streamed, aten
from torchtwin.ops.dtypes import item_bytes
from torchtwin.ops.entries import Family, Operator, geometry, largest_input, total_bytes
from torchtwin.ops.gemms import Gemm, gemm_kernel
from torchtwin.ops.kernels import Access, Cuda, KernelShape, StreamingKernel
from torchtwin.ops.questions import family, is_opaque, traffic, uncounted_flops
from torchtwin.ops.steering import holds

_LARGEST_BATCHED = 32  # cuSOLVER iterates on larger matrices one at a time.
_POINTS_IN_ONE_PASS = 4096  # A longer transform does not fit in an SM's shared memory.
_MOST_SQUARINGS = 16
_COLUMN_US = 50.0


class Solver(NamedTuple):
    """Work whose FLOPs are known, but not how fast a library does them. Its kernels are the least it can take."""

    flops: int
    result_bytes: int
    dtype: str
    serial_us: float
    """The most that its steps, one after another, are assumed to take beside their arithmetic."""
    uncounted_flops: int = 0
    """An iteration goes on for as long as the values need."""

    def kernels(self, call: Call, cuda: Cuda) -> list[KernelShape]:
        side = max(int((self.flops / 2) ** (1 / 3)), 1)
        kernel = gemm_kernel(Gemm(1, side, side, side, self.dtype), cuda.rates)
        return [kernel._replace(moved_bytes=sum(traffic(call)))]


_Count = Callable[[int, int, int], float]
"""FLOPs for one matrix, from its longer side, its shorter side, and the number of right-hand sides."""


def is_modelled(call: Call) -> bool:
    """Whether its kernels say how long it takes, and not only the least that it can."""
    if not call.arguments_known or family(call) is Family.OTHER or is_opaque(call):
        return False
    return (
        not uncounted_flops(call)
        and not isinstance(geometry(call), Solver)
        and all(map(is_modelled, call.inside))
    )


def _solver(
    count: _Count, matrix: str = "self", other: str = "", most: _Count | None = None
) -> Callable[[Call], Solver | None]:
    def rule(call: Call) -> Solver | None:
        main, sides = call.tensor(matrix), call.tensor(other)
        if main is None or len(main.shape) < 2 or main.is_sparse or (other and sides is None):
            return None
        (n, m), batch, columns = sorted(main.shape[-2:]), math.prod(main.shape[:-2]), 0
        if sides is not None:
            # Either operand may be broadcast, and the right-hand sides may be vectors.
            is_vector = len(sides.shape) < 2 or sides.shape == main.shape[:-1]
            own = math.prod(sides.shape[: -1 if is_vector else -2])
            columns = sides.numel // max(own * main.shape[-2], 1)
            batch, columns = (batch, columns * own // max(batch, 1)) if own > batch else (batch, columns)
        least = int(batch * count(m, n, columns))
        steps = n * (batch if most and n > _LARGEST_BATCHED else 1)
        spare = max(int(batch * most(m, n, columns)) - least, 0) if most else 0
        return Solver(least, largest_input(call), _real_or_complex(main), steps * _COLUMN_US, spare)

    return rule


def _real_or_complex(spec: TensorSpec) -> str:
    """Solvers do not use tensor cores."""
    return spec.dtype if item_bytes(spec.dtype) > 4 else "float32"


def _lu(m: int, n: int, _: int) -> float:
    return m * n**2 - n**3 / 3


def _qr(m: int, n: int, _: int) -> float:
    return 2 * _lu(m, n, 0)


def _qr_with_q(call: Call) -> Solver | None:
    """Forming Q from its reflectors costs as much again, or more if it is complete."""
    source, mode = call.tensor("self"), call.argument("mode")
    rows = source.shape[-2] if source and len(source.shape) > 1 else 0

    def count(m: int, n: int, _: int) -> float:
        width = rows if mode == "complete" else n
        return _qr(m, n, 0) + (mode != "r") * (
            4 * rows * width * n - 2 * (rows + width) * n**2 + 4 * n**3 / 3
        )

    return _solver(count)(call)


def _svd(m: int, n: int, sides: int) -> float:
    """With all its vectors, and twice the usual sweeps."""
    return 2 * (4 * m**2 * n + 8 * m * n**2 + 9 * n**3) + 4 * m * n * sides


_LINALG = Operator(Family.LINALG)
_DEFINITE = holds("positive_definite", "self")
_LINALG.define("linalg_cholesky_ex cholesky", geometry=_solver(lambda m, n, _: n**3 / 3), controls=_DEFINITE)
_LINALG.define("cholesky_inverse", geometry=_solver(lambda m, n, _: 2 * n**3 / 3), controls=_DEFINITE)
_LINALG.define("linalg_inv_ex", geometry=_solver(lambda m, n, _: 2 * n**3), controls=_DEFINITE)
_LINALG.define("linalg_lu_factor_ex", geometry=_solver(_lu), controls=_DEFINITE)
_LINALG.define("linalg_lu _linalg_det _linalg_slogdet", geometry=_solver(_lu))
_LINALG.define("linalg_ldl_factor_ex", geometry=_solver(lambda m, n, _: n**3 / 3))
_LINALG.define("geqrf linalg_householder_product", geometry=_solver(_qr))
_LINALG.define("linalg_qr", geometry=_qr_with_q)
_LINALG.define(
    "ormqr", geometry=_solver(lambda m, n, sides: (4 * m * n - 2 * n**2) * sides, "self", "input3")
)
_LINALG.define(
    "_linalg_solve_ex",
    geometry=_solver(lambda m, n, sides: _lu(m, n, 0) + 2 * n**2 * sides, "A", "B"),
    controls=_DEFINITE,
)
_LINALG.define("linalg_solve_triangular", geometry=_solver(lambda m, n, sides: n**2 * sides, "self", "B"))
_LINALG.define("triangular_solve", geometry=_solver(lambda m, n, sides: n**2 * sides, "A", "self"))
for _name, _operands in {
    "linalg_lu_solve": ("LU", "B"),
    "linalg_ldl_solve": ("LD", "B"),
    "cholesky_solve": ("input2", "self"),
    "_cholesky_solve_helper": ("A", "self"),
}.items():
    _LINALG.define(_name, geometry=_solver(lambda m, n, sides: 2 * n**2 * sides, *_operands))

# These first reduce the matrix to a simpler form, which is all that can be counted, and then iterate.
_LINALG.define("_linalg_eigh", geometry=_solver(_qr, most=lambda m, n, _: 18 * n**3))
_LINALG.define(
    "linalg_eig linalg_eigvals _linalg_eigvals",
    geometry=_solver(lambda m, n, _: 10 * n**3 / 3, most=lambda m, n, _: 50 * n**3),
)
_LINALG.define("_linalg_svd linalg_pinv", geometry=_solver(_qr, most=_svd))
_LINALG.define("linalg_polar linalg_matrix_sqrth", "self", geometry=_solver(_qr, most=_svd))
_LINALG.define("linalg_lstsq", geometry=_solver(_qr, "self", "b", most=_svd))
# The degree of its polynomial, and the squarings that follow, depend on the norm.
_LINALG.define(
    "linalg_matrix_exp",
    geometry=_solver(lambda m, n, _: 2 * n**3, most=lambda m, n, _: 2 * n**3 * (5 + _MOST_SQUARINGS)),
)


def _distances(call: Call) -> Solver | None:
    """A difference, a power and a sum for each coordinate of each pair."""
    left, right = call.tensor("x1", "self"), call.tensor("x2")
    if left is None or len(left.shape) < 2 or (right is not None and len(right.shape) < 2):
        return None
    rows, width = left.shape[-2:]
    if right is None:
        pairs = rows * (rows - 1) // 2
    else:
        pairs = max(math.prod(each.shape[:-2]) for each in (left, right)) * rows * right.shape[-2]
    return Solver(3 * pairs * width, pairs * item_bytes(left.dtype), _real_or_complex(left), 0)


def _euclidean(call: Call) -> Decomposed | None:
    """One GEMM, with the squared norms as two more columns."""
    left, right = call.tensor("x1"), call.tensor("x2")
    if left is None or right is None or min(len(left.shape), len(right.shape)) < 2:
        return None
    (*batch, m, k), n = left.shape, right.shape[-2]
    result, *padded = (tensor_spec(left.dtype, (*batch, *each)) for each in ((m, n), (m, k + 2), (k + 2, n)))
    before = [aten(name, each, each) for each in padded for name in ("square", "sum", "clone")]
    after = [aten(name, result, result) for name in ("clamp_min_", "sqrt_")]
    return Decomposed([*before, aten("matmul", result, *padded), *after])


_LINALG.define("_cdist_forward _cdist_backward _pdist_forward _pdist_backward", geometry=_distances)
_LINALG.define("_euclidean_dist", geometry=_euclidean)


def _fourier(call: Call) -> Streamed | None:
    """cuFFT makes a pass over the data for each dimension, and two for a long one."""
    source, axes = call.tensor("self"), call.integers("dim")
    if source is None or axes is None or not all(0 <= axis < len(source.shape) for axis in axes):
        return None
    shape = list(source.shape)
    if call.stem == "_fft_c2r":
        shape[axes[-1]] = max(call.integer("last_dim_size", default=2 * shape[axes[-1]] - 2), 0)
    elements, lengths = math.prod(shape), [max(shape[axis], 1) for axis in set(axes)]
    done = round((5 if call.stem == "_fft_c2c" else 2.5) * elements * math.log2(math.prod(lengths)))
    passes = sum(1 + (length > _POINTS_IN_ONE_PASS) for length in lengths)
    written = total_bytes(call.output_tensors) or source.dense_bytes
    moved = (passes * source.dense_bytes, passes * written)
    kernel = StreamingKernel(Access.CONTIGUOUS, elements, *moved, done / max(elements, 1), launches=passes)
    return Streamed(done, written, kernel)


_LINALG.define("_fft_c2c _fft_r2c _fft_c2r", geometry=_fourier)
