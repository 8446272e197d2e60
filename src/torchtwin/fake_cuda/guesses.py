"""The values that stand in for those which were never computed."""

import torch
from torch import Tensor

from torchtwin.fake_cuda.operations import Operation
from torchtwin.fake_cuda.placement import Knowledge, is_dense, knowledge_of, own_block, plain

MOST_INTEGERS = 2**22
"""Elements of the largest integer or boolean tensor whose values are kept."""

_CHOICES = {"topk": -1, "argmax": None, "argmin": None, "max": None, "min": None, "multinomial": -1}
_DISTINCT = ("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive")


def invent(operation: Operation, result: Tensor) -> None:
    """Give values to a result that scripts are likely to act on: a scalar, or a choice among positions."""
    if not is_dense(result) or result.numel() > MOST_INTEGERS:
        return
    if operation.name == "batch_norm_stats":
        # SyncBatchNorm gathers these in one tensor with its counts, and then selects ranks by the counts.
        plain(result).fill_(1)
        own_block(result).knowledge = Knowledge.EXACT
        return
    if result.dtype == torch.int64 and (positions := _positions(operation, result)) is not None:
        plain(result).copy_(positions)
    elif result.numel() == 1 and result.untyped_storage().nbytes() == result.itemsize:
        plain(result).fill_(_scalar(operation, result))
    else:
        return
    own_block(result).knowledge = Knowledge.INVENTED


def readable(tensor: Tensor) -> Tensor:
    """A host tensor with its values, or with stand-ins for them."""
    if knowledge_of(tensor) is not Knowledge.NONE:
        return plain(tensor)
    return torch.full((), tensor.dtype != torch.bool, dtype=tensor.dtype, device="cpu").expand(tensor.shape)


def steering(operation: Operation, tensor: Tensor) -> Tensor:
    """Values for a tensor that decides the shape of a result."""
    if knowledge_of(tensor) is not Knowledge.NONE:
        return plain(tensor)
    if operation.name == "repeat_interleave":
        return readable(tensor)
    if operation.name in (*_DISTINCT, "bincount"):
        counting = torch.arange(tensor.numel(), device="cpu").view(tensor.shape)
        return (counting % (operation.argument("minlength") or tensor.numel() or 1)).to(tensor.dtype)
    mask = torch.zeros(tensor.numel(), dtype=torch.bool, device="cpu")
    mask[::2] = True
    return mask.view(tensor.shape)


def _scalar(operation: Operation, result: Tensor) -> int:
    if result.dtype == torch.bool:
        return operation.name in ("all", "_is_all_true")
    if operation.name in ("sum", "count_nonzero") and operation.args[0].dtype == torch.bool:
        return int(operation.args[0].numel() + 1) // 2
    return 1


def _positions(operation: Operation, result: Tensor) -> Tensor | None:
    """Choices go round all the candidates, which loads experts evenly."""
    name = operation.name
    if name not in (*_CHOICES, "sort") or not operation.args[0].is_floating_point():
        return None
    source, dim = operation.args[0], operation.argument("dim", _CHOICES.get(name, -1))
    size = source.numel() if dim is None or not source.dim() else source.shape[dim]
    # From the middle, because the first few tokens of a vocabulary end a generation.
    counting = torch.arange(result.numel(), device="cpu")
    # Each row of a sort has all the candidates, so each must begin one further on.
    turns: Tensor = (counting + size // 2 + counting // max(size, 1) * (name == "sort")) % max(size, 1)
    if name in ("topk", "sort") and result.dim():
        return turns.view(result.movedim(dim, -1).shape).movedim(-1, dim)
    return turns.view(result.shape)
