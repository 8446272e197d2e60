"""The public tables of kernel times. They disagree on method, and each reader says what its table's is."""

import csv
import gzip
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from torchtwin.calibration.kernel_fit import KernelSet, Regime
from torchtwin.estimator.kernels.demand import GAP_US
from torchtwin.hardware.gpus.catalog import board_name, boards
from torchtwin.hardware.gpus.spec import Spec
from torchtwin.ops import (
    Argument,
    Attention,
    Call,
    Cuda,
    Gemm,
    TensorSpec,
    Tf32,
    gemm_kernel,
    kernels_of,
    tensor_spec,
)
from torchtwin.ops.attention import attention_kernel
from torchtwin.ops.kernels import Access, KernelShape, StreamingKernel

Row = dict[str, str]

Lowering = Callable[[Row, Spec], list[KernelShape]]

LARGE_US = 100
"""The power of shorter kernels is mostly noise, and they are little of any step's time."""

_POOL = 3000
_SAMPLE = 300
# The table does not name the boards. The A100's rates of arithmetic and of memory are those of the PCIe one.
_VIDUR_BOARDS = {"A100": "a100-pcie-80gb", "A40": "a40", "H100": "h100-sxm"}
_NEUSIGHT_KINDS = {"linear": "linear", "bmm": "bmm", "conv": "conv", "ln": "rows", "softmax": "rows"}
_NEUSIGHT_LAUNCH_US = 25.0


@dataclass(frozen=True, eq=False)
class Timings:
    """The rows of a table that are for one board and one kind of kernel."""

    board: str
    source: str
    rows: list[Row]
    """An even sample of them, in a random order."""
    total: int
    kernels: Lowering
    weight: float
    regime: Regime
    overhead_us: float

    def to_fit(self) -> KernelSet:
        return self._set([self.rows[index] for index in self._fitted_rows()])

    def left_out(self) -> KernelSet:
        """The large kernels that `to_fit` did not take, weighted by how many rows of the table each stands for."""
        taken = set(self._fitted_rows())
        rows = [row for index, row in enumerate(self.rows) if index not in taken and _time_us(row) > LARGE_US]
        return self._set(rows, self.total / max(len(self.rows) - len(taken), 1))

    def _fitted_rows(self) -> list[int]:
        # The tables are mostly of tiny kernels, and a step's time is mostly in large ones.
        odds = np.minimum([_time_us(row) for row in self.rows], 300) ** 0.6
        count = min(_SAMPLE, len(odds) // 2)
        return list(
            np.random.default_rng(0).choice(len(odds), count, replace=False, p=odds / odds.sum()).tolist()
        )

    def _set(self, rows: list[Row], each: float | None = None) -> KernelSet:
        time_us = np.array([_time_us(row) for row in rows])
        power_w = np.array([float(row.get("power_w") or "nan") for row in rows])
        power_w[(time_us < LARGE_US) | (power_w <= 0)] = np.nan
        shapes = [self.kernels(row, boards()[self.board]) for row in rows]
        weights = np.full(len(rows), each or self.weight / len(rows))
        special = (
            self.kernels in (attention_kernels, _simumax_attention) or self.rows[0].get("dtype") == "fp8"
        )
        method = self.regime, self.overhead_us, special
        unset = self.kernels is gemm_kernels
        return KernelSet(
            self.board, self.source, shapes, time_us, power_w, weights, *method, unset_weights=unset
        )


def _time_us(row: Row) -> float:
    return float(row["latency_ms"]) * 1000


def read_rows(path: Path) -> Iterator[Row]:
    with gzip.open(path, "rt", newline="") if path.suffix == ".gz" else path.open(newline="") as stream:
        yield from csv.DictReader(stream)


def read_tables(data: Path) -> list[Timings]:
    folder = data / "gpu" / "kernels"
    return [*_aiconfigurator(folder), *_neusight(folder), *_vidur(folder), *_simumax(data / "training")]


def gemm_kernels(row: Row, spec: Spec) -> list[KernelShape]:
    m, n, k = (int(row[key]) for key in "mnk")
    if row["dtype"] == "bfloat16":
        return [gemm_kernel(Gemm(1, m, n, k, "bfloat16"), spec.flops_per_cycle)]
    # vLLM's fp8 layer first finds the scale of its input and converts it.
    scale, convert = (
        StreamingKernel(Access.REDUCTION, m * k, 2 * m * k, 0),
        StreamingKernel(Access.STRIDED, m * k, 2 * m * k, m * k),
    )
    return [scale, convert, gemm_kernel(Gemm(1, m, n, k, "float8_e4m3fn"), spec.flops_per_cycle)]


def attention_kernels(row: Row, spec: Spec) -> list[KernelShape]:
    keys = ("batch_size", "isl", "step", "num_heads", "num_key_value_heads", "head_dim")
    batch, queries, earlier, heads, kv_heads, size = (int(row[key]) for key in keys)
    shape = Attention(batch, heads, kv_heads, queries, queries + earlier, size, size, "bfloat16", causal=True)
    moved = 4 * batch * size * (heads * queries + kv_heads * shape.keys)
    kernel = attention_kernel(shape, "cudnn", moved, spec.flops_per_cycle)
    # vLLM writes the new keys and values to its cache in the same call.
    cached = 2 * batch * queries * kv_heads * size
    return [StreamingKernel(Access.CONTIGUOUS, cached, 2 * cached, 2 * cached), kernel]


def _aiconfigurator(folder: Path) -> Iterator[Timings]:
    """Replays of CUDA graphs. Where power was measured, each ran for long enough to throttle.

    Its collector leaves a GEMM's weights as `torch.empty` made them, so those draw less power than a model's.
    """
    tables = {"gemm": gemm_kernels, "attention": attention_kernels}
    for name, kernels in tables.items():
        rows = read_rows(folder / f"aiconfigurator_{name}.csv.gz")
        usable = (
            row for row in rows if row["dtype"] in ("bfloat16", "fp8") and int(row.get("head_dim", 0)) <= 256
        )
        for (gpu, _, dtype), group in _grouped(usable, "gpu", "op", "dtype").items():
            regime: Regime = "sustained" if group[0]["power_w"] else "burst"
            weight = 2.0 if (name, dtype) == ("gemm", "bfloat16") else 0.5
            yield _table(board_name(gpu), "aiconfigurator", group, kernels, weight, regime, GAP_US / 2)


def _neusight(folder: Path) -> Iterator[Timings]:
    """Single eager calls in float32, one after another for hours. Short ones show only the launch."""
    rows = (
        row | {"kind": _NEUSIGHT_KINDS.get(row["op"], "pointwise")}
        for row in read_rows(folder / "neusight_kernels.csv.gz")
        if float(row["latency_ms"]) > 0.15
    )
    for (gpu, kind), group in _grouped(rows, "gpu", "kind").items():
        weight = 1.0 if kind in ("linear", "bmm") else 0.4
        yield _table(
            board_name(gpu), "NeuSight", group, _neusight_kernels, weight, "sustained", _NEUSIGHT_LAUNCH_US
        )


def _neusight_kernels(row: Row, spec: Spec) -> list[KernelShape]:
    def tensor(*sizes: str) -> TensorSpec:
        return tensor_spec("float32", (int(float(row[size])) for size in sizes))

    op, name = row["op"], row["op"]
    args: tuple[Argument, ...]
    if op in ("linear", "bmm"):
        batch, m, n, k = (int(float(row[key] or 1)) for key in ("batch", "m", "n", "k"))
        return [gemm_kernel(Gemm(batch, m, n, k, "float32"), spec.flops_per_cycle)]
    if op == "conv":
        source = tensor("batch", "c_in", "input_size", "input_size")
        weight = tensor("c_out", "c_in", "kernel_size", "kernel_size")
        name, args = "conv2d", (source, weight, None, tensor("stride").shape, tensor("padding").shape)
    elif op in ("ln", "softmax"):
        name, args = "layer_norm" if op == "ln" else op, (tensor("rows", "cols"),)
    elif op in ("add", "mul", "div", "pow"):
        args = (tensor("rows", "cols"),) * 2
    else:  # A name that ends in "u" is the form with a number.
        name, args = op if op in ("gelu", "relu") else op.removesuffix("u"), (tensor("rows", "cols"), 1.5)
    return kernels_of(Call(f"aten::{name}", None, args), Cuda(spec.flops_per_cycle, Tf32(False, False)))


def _vidur(folder: Path) -> Iterator[Timings]:
    """Kernel times from the profiler, of the operators of a transformer layer in fp16."""
    parts = ("attn_pre_proj", "attn_post_proj", "mlp_up_proj", "mlp_down_proj", "add", "emb")
    rows = (
        row | {"part": part, "latency_ms": row[f"{part}_ms"]}
        for row in read_rows(folder / "vidur_layer_ops.csv.gz")
        for part in parts
        if float(row[f"{part}_ms"] or 0) >= 0.005
        and (part != "emb" or row["num_tensor_parallel_workers"] == "1")
    )
    for (gpu,), group in _grouped(rows, "gpu").items():
        yield _table(_VIDUR_BOARDS[gpu], "Vidur", group, _vidur_kernels, 2.0, "burst", 0.0)


def _vidur_kernels(row: Row, spec: Spec) -> list[KernelShape]:
    keys = ("num_tokens", "num_tensor_parallel_workers", "n_head", "n_kv_head", "n_embd", "n_expanded_embd")
    tokens, split, heads, kv_heads, width, inner = (int(row[key]) for key in keys)
    count = tokens * width
    if row["part"] == "add":
        return [StreamingKernel(Access.CONTIGUOUS, count, 4 * count, 2 * count)]
    if row["part"] == "emb":
        return [StreamingKernel(Access.GATHER, count, 2 * count, 2 * count)]
    n, k = {
        "attn_pre_proj": ((heads + 2 * kv_heads) * (width // heads) // split, width),
        "attn_post_proj": (width, width // split),
        "mlp_up_proj": (inner * (2 if row["use_gated_mlp"] == "True" else 1) // split, width),
        "mlp_down_proj": (width, inner // split),
    }[row["part"]]
    return [gemm_kernel(Gemm(1, tokens, n, k, "float16"), spec.flops_per_cycle)]


def _simumax(folder: Path) -> Iterator[Timings]:
    """Transformer Engine's kernels, forward and backward. Short ones show only its Python.

    Its grouped GEMMs are a loop over streams, which PyTorch's are not.
    """
    rows = (row | {"latency_ms": row["ms_derived"]} for row in read_rows(folder / "simumax_b200_kernels.csv"))
    long = [row for row in rows if float(row["latency_ms"]) > 0.25]
    for op, kernels, weight in (("matmul", _simumax_gemm, 2.0), ("sdp", _simumax_attention, 0.5)):
        group = [row for row in long if row["op"].startswith(op)]
        yield _table("b200", "SimuMax", group, kernels, weight, "sustained", 0.0)


def _simumax_gemm(row: Row, spec: Spec) -> list[KernelShape]:
    batch, m, n, k = (int(row[key]) for key in "bmnk")
    return [gemm_kernel(Gemm(batch, m, n, k, "bfloat16"), spec.flops_per_cycle)]


def _simumax_attention(row: Row, spec: Spec) -> list[KernelShape]:
    keys = ("b", "attn_seq_len", "attn_heads", "attn_kv_heads", "qk_head_dim", "attn_v_head_dim")
    batch, length, heads, kv_heads, size, value_size = (int(row[key]) for key in keys)
    shape = Attention(batch, heads, kv_heads, length, length, size, value_size, "bfloat16", causal=True)
    shape = shape._replace(backward=row["op"] == "sdp_bwd")
    moved = 2 * batch * length * (heads + kv_heads) * (size + value_size) * (1 + shape.backward)
    return [attention_kernel(shape, "cudnn", moved, spec.flops_per_cycle)]


def _grouped(rows: Iterator[Row], *keys: str) -> dict[tuple[str, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return groups


def _table(
    board: str,
    source: str,
    rows: list[Row],
    kernels: Lowering,
    weight: float,
    regime: Regime,
    overhead_us: float,
) -> Timings:
    pool = random.Random(0).sample(rows, min(len(rows), _POOL))
    return Timings(board, source, pool, len(rows), kernels, weight, regime, overhead_us)
