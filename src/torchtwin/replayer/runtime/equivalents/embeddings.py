"""FBGEMM's batched embedding tables and the operators around them: natively if it is installed.

A trace holds no values, so the tensors that describe the tables are made here, for tables of equal size.
"""

import importlib
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag, pad

_MEAN, _NO_POOLING = 1, 2
_ON_DEVICE, _ON_HOST = 0, 3
_LEARNING_RATE = 0.01


class Tables(NamedTuple):
    number: int
    rows: int
    width: int
    pooling: int
    optimizer: str
    """"dense" for tables whose gradient goes to an ordinary optimizer."""


_awaiting_backward: dict[int, tuple[Tensor, Tensor]] = {}
"""The output and the weights of each native lookup, by the number that pairs it with its backward pass."""


@cache
def has_fbgemm() -> bool:
    try:
        importlib.import_module("fbgemm_gpu")
    except Exception:  # absent, or built for another PyTorch
        return False
    return True


def lookup(
    weights: Tensor, indices: Tensor, offsets: Tensor, scales: Any, state: Any, *settings: Any
) -> Tensor:
    *described, output_width, pairing = settings
    tables = Tables(*described)
    if native := _native_lookup(tables.optimizer, weights.device.type):
        # Some builds have a lookup but not its backward pass.
        trains = pairing is not None and torch._C._dispatch_has_kernel_for_dispatch_key(
            native.name(), "Autograd"
        )
        with torch.set_grad_enabled(trains):
            trained = weights.detach().requires_grad_()
            output = _run_native(native, tables, trained, indices, offsets, scales, state)
        if trains:
            _awaiting_backward[pairing] = (output, trained)
        return output.detach()[:, :output_width]
    matrix = _as_matrix(weights, tables.width, tables)
    if tables.pooling == _NO_POOLING:
        return embedding(_rows(indices, tables), matrix)
    mode = "mean" if tables.pooling == _MEAN and scales is None else "sum"
    scales = None if scales is None else scales.to(matrix.dtype)
    bags = embedding_bag(
        _rows(indices, tables),
        matrix,
        offsets.long(),
        mode=mode,
        per_sample_weights=scales,
        include_last_offset=True,
    )
    return bags.view(tables.number, -1, tables.width).transpose(0, 1).flatten(1)[:, :output_width].float()


def lookup_backward(
    grad: Tensor, weights: Tensor, indices: Tensor, offsets: Tensor, state: Any, *settings: Any
) -> Any:
    *described, pairing = settings
    tables = Tables(*described)
    if tables.pooling != _NO_POOLING:
        grad = pad(grad, (0, tables.number * tables.width - grad.shape[1]))
    if pairing in _awaiting_backward:
        output, trained = _awaiting_backward.pop(pairing)
        return torch.autograd.grad(output, trained, grad.to(output.dtype), allow_unused=True)[0]
    if tables.pooling != _NO_POOLING:
        bags = grad.view(len(grad), tables.number, tables.width).transpose(0, 1).reshape(-1, tables.width)
        grad = bags.repeat_interleave(offsets.diff(), 0, output_size=len(indices))
    rows, grad = _rows(indices, tables), grad.to(weights.dtype)
    if tables.optimizer == "dense":
        dense = torch.zeros_like(weights)
        _as_matrix(dense, tables.width, tables).index_add_(0, rows, grad)
        return dense
    if state is not None and state.numel() >= tables.number * tables.rows:
        width = tables.width if state.numel() >= weights.numel() else 1
        squares = _as_matrix(state, width, tables)
        squares.index_add_(
            0, rows, (grad**2 if width > 1 else (grad**2).mean(1, keepdim=True)).to(state.dtype)
        )
        grad = grad / (squares[rows].abs().sqrt() + 1e-3).to(grad.dtype)
    _as_matrix(weights, tables.width, tables).index_add_(0, rows, grad, alpha=-_LEARNING_RATE)
    return None


def _as_matrix(flat: Tensor, width: int, tables: Tables) -> Tensor:
    return flat.view(-1)[: tables.number * tables.rows * width].view(-1, width)


def _rows(indices: Tensor, tables: Tables) -> Tensor:
    """Indices come table by table, and each table has its own stretch of the one matrix."""
    table = torch.arange(len(indices), device=indices.device) * tables.number // max(len(indices), 1)
    return indices + table * tables.rows


@cache
def _native_lookup(optimizer: str, device_type: str) -> Any:
    if not has_fbgemm():
        return None
    name = f"split_embedding_codegen_lookup_{optimizer}_function" + "_cpu" * (device_type == "cpu")
    packet = getattr(
        torch.ops.fbgemm, "dense_embedding_codegen_lookup_function" if optimizer == "dense" else name, None
    )
    return (
        packet.default
        if packet is not None and optimizer in ("dense", "sgd", "adagrad", "rowwise_adagrad")
        else None
    )


@cache
def _layout(tables: Tables, device: torch.device) -> dict[str, Any]:
    numbers = torch.arange(tables.number + 1, device=device)
    placements = torch.full_like(
        numbers[1:], _ON_HOST if device.type == "cpu" else _ON_DEVICE, dtype=torch.int32
    )
    state_width = 1 if tables.optimizer == "rowwise_adagrad" else tables.width
    nothing = torch.empty(0, device=device)
    return {
        "weights_placements": placements,
        "weights_offsets": numbers[:-1] * tables.rows * tables.width,
        "D_offsets": (numbers * tables.width).int(),
        "total_D": tables.number * tables.width,
        "max_D": tables.width,
        "hash_size_cumsum": numbers * tables.rows,
        "total_hash_size_bits": (tables.number * tables.rows).bit_length(),
        "pooling_mode": tables.pooling,
        "momentum1_placements": placements,
        "momentum1_offsets": numbers[:-1] * tables.rows * state_width,
        "lxu_cache_weights": nothing.view(0, 0),
        "lxu_cache_locations": nothing.int(),
        "feature_requires_grad": None,
        "max_gradient": 1.0,
        "eps": 1e-3,
        "learning_rate": _LEARNING_RATE,
        "uvm_weights": nothing,
        "momentum1_uvm": nothing,
        "gradient_clipping": False,
        "stochastic_rounding": False,
    }


def _run_native(
    operator: Any, tables: Tables, weights: Tensor, indices: Tensor, offsets: Tensor, scales: Any, state: Any
) -> Tensor:
    """Its schema changes from release to release, so arguments are given by name."""
    values = _layout(tables, weights.device) | {
        "placeholder_autograd_tensor": weights[:0].float(),
        "indices": indices.long(),
        "offsets": offsets.long(),
        "indice_weights": scales,
    }
    values |= dict.fromkeys(("host_weights", "dev_weights"), weights)
    values |= dict.fromkeys(("momentum1_host", "momentum1_dev"), state)
    names = [parameter.name for parameter in operator._schema.arguments]
    output: Tensor = operator(**{name: values[name] for name in names if name in values})
    return output


def complete_cumsum(lengths: Tensor) -> Tensor:
    return pad(lengths.cumsum(-1, dtype=lengths.dtype), (1, 0))


def cumsum(lengths: Tensor) -> Tensor:
    return lengths.cumsum(-1, dtype=lengths.dtype)


def permute_sparse_data(order: Tensor, lengths: Tensor, values: Tensor, weights: Any = None, *_: Any) -> Any:
    return lengths.index_select(0, order), values.clone(), None if weights is None else weights.clone()


def bounds_check(rows: Tensor, indices: Tensor, *_: Any) -> None:
    if indices.numel():
        indices.aminmax()


def permute_pooled(pooled: Tensor, *_: Any) -> Tensor:
    return pooled.clone()
