"""What an operator would give on CUDA, worked out on the meta device and remembered."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchtwin.fake_cuda.operations import Operation, map_tensors
from torchtwin.fake_cuda.placement import Layout
from torchtwin.torch_private.failures import lacks_meta_kernel
from torchtwin.torch_private.operators import schema_of
from torchtwin.torch_private.tensors import Generator, suggest_memory_format

_MOST_REMEMBERED = 100_000


@dataclass(frozen=True)
class Made:
    """A tensor among the results: a new one, or the call's own tensor at `position`."""

    layout: Layout
    position: int | None


@dataclass(frozen=True)
class Outline:
    results: Any
    new: tuple[Layout, ...]
    resized: tuple[Made, ...]


_remembered: dict[object, Outline] = {}


def outline_of(operation: Operation) -> Outline:
    if (
        operation.name.startswith(("_foreach_", "_fused_", "_amp_"))
        and not schema_of(operation.operator).returns
    ):
        return Outline(None, (), ())
    key = (operation.operator, _key(operation.args), _key(tuple(operation.kwargs.items())))
    key += (torch.get_default_dtype(),)  # type: ignore[assignment]
    if key not in _remembered:
        if len(_remembered) > _MOST_REMEMBERED:
            _remembered.clear()
        _remembered[key] = _work_out(operation)
    return _remembered[key]


def _key(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.dtype, value.size(), value.stride()
    if isinstance(value, list | tuple):
        return tuple([_key(item) for item in value])
    return None if isinstance(value, Generator | torch.ScriptObject) else (type(value), value)


def _work_out(operation: Operation) -> Outline:
    metas: list[Tensor] = []

    def on_meta(tensor: Tensor) -> Tensor:
        metas.append(torch.empty_strided(tensor.size(), tensor.stride(), dtype=tensor.dtype, device="meta"))
        return metas[-1]

    if rule := _RULES.get(operation.name):
        results = rule(Operation(operation.operator, map_tensors(operation.args, on_meta), operation.kwargs))
    else:
        try:
            results = operation.run_on(on_meta, "meta", generator=None)
        except Exception as error:
            # Inductor calls libraries with `out=`, for which the meta device often has no kernel.
            outs = [
                meta
                for meta, given in zip(metas, operation.tensors, strict=True)
                if given is operation.kwargs.get("out")
            ]
            if not (lacks_meta_kernel(error) and outs and outs[-1].numel()):
                raise
            results = outs[-1]
    positions = (
        {id(meta): position for position, meta in enumerate(metas)} if operation.traits.written else {}
    )
    new: list[Layout] = []

    def described(result: Tensor) -> Made:
        made = Made(Layout.of(result), positions.get(id(result)))
        new.extend([made.layout] if made.position is None else [])
        return made

    results = map_tensors(results, described)
    pairs = enumerate(zip(metas, operation.tensors, strict=False))
    resized = [Made(Layout.of(meta), at) for at, (meta, tensor) in pairs if meta.shape != tensor.size()]
    return Outline(results, tuple(new), tuple(resized))


def _as_cudnn_lays_out(operation: Operation) -> Any:
    """Results are channels-last if the input or the weight is."""
    formats = {suggest_memory_format(operation.argument(name)) for name in ("input", "weight")}
    chosen = next(iter(formats - {torch.contiguous_format}), torch.contiguous_format)
    return map_tensors(
        operation.operator(*operation.args),
        lambda result: torch.empty_like(result, memory_format=chosen) if result.dim() > 1 else result,
    )


def _cudnn_rnn(operation: Operation) -> Any:
    output, hidden, cell = operation.operator(*operation.args)[:3]
    source, weights = operation.args[:2]
    # cuDNN does not publish what it keeps for the backward pass. This is each layer's gates and output.
    gates = len(weights[0]) + operation.argument("hidden_size")
    kept = source.shape[:-1].numel() * len(hidden) * gates * source.itemsize * operation.argument("train")
    return output, hidden, cell, source.new_empty(kept, dtype=torch.uint8), source.new_empty(0)


def _cudnn_rnn_backward(operation: Operation) -> Any:
    gradients = map_tensors(
        [operation.argument(n) for n in ("input", "hx", "cx", "weight")], torch.empty_like
    )
    return tuple(gradients)


def _gru_cell(operation: Operation) -> Any:
    hidden = operation.argument("hx")
    return hidden.new_empty(hidden.shape), hidden.new_empty(len(hidden), hidden.shape[1] * 5)


def _gru_cell_backward(operation: Operation) -> Any:
    gradient, _, has_bias = operation.args
    rows, width = gradient.shape
    gates = [gradient.new_empty(rows, width * 3) for _ in range(2)]
    biases = [gradient.new_empty(width * 3) if has_bias else None for _ in range(2)]
    return (*gates, gradient.new_empty(rows, width), *biases)


def _per_channel(count: int) -> Callable[[Operation], Any]:
    def rule(operation: Operation) -> Any:
        source = operation.args[0]
        dtype = torch.promote_types(source.dtype, torch.float32)
        return tuple(source.new_empty(source.shape[1], dtype=dtype) for _ in range(count))

    return rule


def _grouped_mm(operation: Operation) -> Any:
    """The rule is that of the bfloat16 kernel. CUDA takes other types too."""
    first, second = operation.args[:2]
    halves = (
        torch.empty_strided(t.shape, t.stride(), dtype=torch.bfloat16, device="meta") for t in (first, second)
    )
    result = operation.operator(*halves, operation.argument("offs"))
    return result.to(operation.argument("out_dtype") or first.dtype)


def _int4_mm(operation: Operation) -> Any:
    """Its own rule works only on PyTorch's fake tensors. A packed weight has a tile for each eight outputs."""
    rows, weight = operation.args[:2]
    return rows.new_empty(len(rows), 8 * len(weight))


def _int8_rows(operation: Operation) -> Any:
    """LLM.int8() sets columns with outliers aside. Its paper finds them in about one column of a thousand."""
    source = operation.args[0]
    *rows, columns = source.shape
    values = [torch.empty_like(source, dtype=torch.int8) for _ in range(1 + ("double" in operation.name))]
    scales = [source.new_empty(n, dtype=torch.float32) for n in (math.prod(rows), columns)[: len(values)]]
    outliers = source.new_empty(-(-columns // 1000), dtype=torch.int64)
    return *values, *scales, outliers if operation.argument("threshold") else None


def _int8_with_outliers(operation: Operation) -> Any:
    source, outliers = operation.args[0], operation.argument("outlier_cols")
    aside = (0,) if outliers is None else (len(source), len(outliers))
    return source.new_empty(*source.shape[:-1], len(operation.args[2])), source.new_empty(aside)


def _like_first(operation: Operation) -> Any:
    return torch.empty_like(operation.args[0])


# Where PyTorch has no rule for the meta device, or one that differs from CUDA.
_RULES: dict[str, Callable[[Operation], Any]] = {
    "convolution": _as_cudnn_lays_out,
    "convolution_backward": _as_cudnn_lays_out,
    "batch_norm_stats": _per_channel(2),
    "batch_norm_gather_stats_with_counts": _per_channel(2),
    "batch_norm_backward_reduce": _per_channel(4),
    "batch_norm_elemt": _like_first,
    "batch_norm_backward_elemt": _like_first,
    "_grouped_mm": _grouped_mm,
    "_weight_int4pack_mm": _int4_mm,
    "int8_vectorwise_quant": _int8_rows,
    "int8_double_quant": _int8_rows,
    "int8_mixed_scaled_mm": _int8_with_outliers,
    "_cudnn_rnn": _cudnn_rnn,
    "_cudnn_rnn_backward": _cudnn_rnn_backward,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
}
