"""Following a router's made-up choices through the scores that it goes on to compute.

Scripts find an expert's tokens by the indices that `topk` chose, or by a mask of scores: those that are not zero
after a scatter, or that reach the k-th best. The scores stay unknown, but which of them were chosen does not.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtwin.fake_cuda.guesses import MOST_INTEGERS
from torchtwin.fake_cuda.operations import Operation, tensors_in
from torchtwin.fake_cuda.placement import HOST, Knowledge, block_of, knowledge_of, own_block, plain

_MOST_MARKS = 2**28
_ORDERS = {"gt": (1, True), "ge": (0, True), "lt": (0, False), "le": (1, False)}
"""Whether an equal value falls below the boundary, and whether the result is true above it."""
_MIRRORED = {"gt": "lt", "ge": "le", "lt": "gt", "le": "ge"}
_KEEP_ORDER = ("_to_copy", "clone")
_KEEP_ZEROS = (*_KEEP_ORDER, "mul", "div", "_softmax", "relu", "abs", "sign")


class Best(NamedTuple):
    """Kept with the values that `topk` gave."""

    positions: Tensor
    dim: int
    among: torch.Size
    ranks: Tensor
    """For each element of the storage, 0 for the best, 1 for the next, and so on."""


class Marks(NamedTuple):
    """Kept with a tensor in which only the chosen elements are set."""

    chosen: Tensor
    """For each element of the storage."""
    are_ones: bool


def follow(operation: Operation, results: Any) -> None:
    """Call it for every operator whose results were not computed."""
    made = tensors_in(results) or operation.written()
    found = None
    if (
        made
        and 0 < made[0].numel() <= _MOST_MARKS
        and operation.args
        and isinstance(operation.args[0], Tensor)
    ):
        rule = _RULES.get(operation.name.removesuffix("_"))
        found = rule(operation, *made) if rule else None
    for tensor in operation.written():
        own_block(tensor).choice = None
    if found is not None and made[0].untyped_storage().nbytes() == made[0].numel() * made[0].itemsize:
        _keep(made[0], found)


def marks_of(tensor: Any) -> Marks | None:
    """In the tensor's own shape."""
    choice = _choice(tensor)
    if isinstance(choice, Marks):
        return choice._replace(chosen=_viewed(choice.chosen, tensor))
    if isinstance(tensor, Tensor) and knowledge_of(tensor) is Knowledge.INVENTED and tensor.numel() > 1:
        return Marks(plain(tensor) != 0, not tensor.is_floating_point())
    return None


def _choice(tensor: Any) -> Any:
    block = block_of(tensor) if isinstance(tensor, Tensor) else None
    if block is None or block.choice is None or block.knowledge is not Knowledge.NONE:
        return None
    flat = block.choice.ranks if isinstance(block.choice, Best) else block.choice.chosen
    return block.choice if len(flat) * tensor.itemsize == tensor.untyped_storage().nbytes() else None


def _viewed(flat: Tensor, tensor: Tensor) -> Tensor:
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _flat(values: Tensor, tensor: Tensor) -> Tensor:
    flat = values.new_empty(tensor.numel())
    _viewed(flat, tensor).copy_(values)
    return flat


def _keep(result: Tensor, found: Any) -> None:
    block = own_block(result)
    if isinstance(found, Best):
        block.choice = found._replace(ranks=_flat(found.ranks, result))
    elif isinstance(found, Marks) and (
        result.is_floating_point() or not found.are_ones or result.numel() > MOST_INTEGERS
    ):
        block.choice = found._replace(chosen=_flat(found.chosen, result))
    elif result.numel() <= MOST_INTEGERS:
        plain(result).copy_(found.chosen if isinstance(found, Marks) else found)
        block.knowledge = Knowledge.INVENTED


def _chosen(operation: Operation, values: Tensor, positions: Tensor | None = None) -> Best | None:
    source, dim = operation.args[0], operation.argument("dim", -1)
    if positions is None or knowledge_of(positions) is not Knowledge.INVENTED or not source.dim():
        return None
    if operation.name == "sort" and not operation.argument("descending"):
        return None
    dim %= source.dim()
    index = plain(positions).clone()
    index = index if index.dim() == source.dim() else index.unsqueeze(dim)
    ranks = torch.arange(index.shape[dim], device=HOST).view(-1, *[1] * (source.dim() - dim - 1))
    return Best(index, dim, source.shape, ranks.expand(index.shape).reshape(values.shape))


def _extreme(operation: Operation, result: Tensor, *more: Tensor) -> Best | None:
    """The least of the best is a threshold too."""
    source, best = operation.args[0], _choice(operation.args[0])
    if not isinstance(best, Best):
        return _chosen(operation, result, *more) if operation.name == "max" else None
    ranks = _viewed(best.ranks, source)
    return best._replace(ranks=(ranks.max() if "min" in operation.name else ranks.min()).expand(result.shape))


def _scattered(operation: Operation, result: Tensor) -> Marks | None:
    index, source = operation.argument("index"), operation.args[3]
    if knowledge_of(index) is not Knowledge.INVENTED or (not isinstance(source, Tensor) and source <= 0):
        return None
    earlier = marks_of(operation.args[0])
    chosen = earlier.chosen.clone() if earlier else torch.zeros(result.shape, dtype=torch.bool, device=HOST)
    is_one = source == 1 if not isinstance(source, Tensor) else not source.is_floating_point()
    inside = plain(index).clamp(0, result.shape[operation.args[1]] - 1)
    return Marks(chosen.scatter_(operation.args[1], inside, True), is_one and "add" not in operation.name)


def _put(operation: Operation, result: Tensor) -> Marks | None:
    indices, values = operation.args[1:3]
    if len(indices) != result.dim() or any(each is None for each in indices):
        return None
    if max(map(knowledge_of, indices)) is not Knowledge.INVENTED:
        return None
    chosen = torch.zeros(result.shape, dtype=torch.bool, device=HOST)
    chosen[tuple(map(plain, indices))] = True
    return Marks(chosen, not values.is_floating_point())


def _compared(operation: Operation, result: Tensor) -> Marks | None:
    name, (left, right) = operation.name.removesuffix("_"), operation.args[:2]
    if isinstance(_choice(left), Best):
        name, left, right = _MIRRORED.get(name, name), right, left
    if not isinstance(left, Tensor) or left.shape != result.shape:
        return None
    if isinstance(best := _choice(right), Best) and left.shape == best.among:
        rank = int(_viewed(best.ranks, right).max())
        is_strict, wants_chosen = _ORDERS.get(name, (0, name == "eq"))
        first = 0 if name in _ORDERS else rank
        index = best.positions.narrow(best.dim, first, rank + 1 - is_strict - first)
        chosen = torch.zeros(result.shape, dtype=torch.bool, device=HOST).scatter_(best.dim, index, True)
    elif (marks := marks_of(left)) and (not isinstance(right, Tensor) or not right.dim()):
        is_one = marks.are_ones and not isinstance(right, Tensor) and right == 1
        chosen = marks.chosen
        wants_chosen = _ORDERS[name][1] if name in _ORDERS else (name == "eq") == is_one
    else:
        return None
    return Marks(chosen if wants_chosen else ~chosen, True)


def _carried(operation: Operation, result: Tensor) -> Best | Marks | None:
    name, source = operation.name.removesuffix("_"), operation.args[0]
    if name in _KEEP_ORDER and isinstance(best := _choice(source), Best):
        return best._replace(ranks=_viewed(best.ranks, source))
    # A product is zero wherever either factor is.
    for each in operation.tensors[: 2 if name == "mul" else 1]:
        if (marks := marks_of(each)) and (each.shape == result.shape or isinstance(_choice(each), Marks)):
            are_ones = result.dtype == torch.bool or (marks.are_ones and name in _KEEP_ORDER)
            if each.numel() * 64 >= result.numel():  # or it is weighing the tokens themselves
                return Marks(marks.chosen.expand(result.shape), are_ones)
    return None


def _masked(operation: Operation, result: Tensor) -> Marks | None:
    """Scores that were not chosen are replaced by a number."""
    is_where = operation.name == "where"
    marks = marks_of(operation.args[0 if is_where else 1])
    if marks is None or marks.chosen.shape != result.shape:
        return None
    keeps_marked = is_where and operation.args[1].dim() > 0
    return Marks(marks.chosen if keeps_marked else ~marks.chosen, False)


def _negated(operation: Operation, result: Tensor) -> Marks | None:
    marks = marks_of(operation.args[0]) if result.dtype == torch.bool else None
    return marks and Marks(~marks.chosen, True)


def _summed(operation: Operation, result: Tensor) -> Marks | Tensor | None:
    if not isinstance(_choice(operation.args[0]), Marks) or not (marks := marks_of(operation.args[0])):
        return None
    dims = operation.argument("dim")
    dims = tuple(range(marks.chosen.dim())) if dims in (None, []) else dims
    if marks.are_ones and operation.name == "sum" and result.numel() <= MOST_INTEGERS:
        return marks.chosen.sum(dims, dtype=torch.int32).view(result.shape)
    return Marks(marks.chosen.any(dims).view(result.shape), operation.name == "any")


_RULES: dict[str, Any] = {
    **dict.fromkeys(("topk", "sort"), _chosen),
    **dict.fromkeys(("min", "amin", "max", "amax"), _extreme),
    **dict.fromkeys(("scatter", "scatter_add"), _scattered),
    **dict.fromkeys(("index_put", "_index_put_impl"), _put),
    **dict.fromkeys((*_ORDERS, "eq", "ne"), _compared),
    **dict.fromkeys(_KEEP_ZEROS, _carried),
    **dict.fromkeys(("where", "masked_fill"), _masked),
    **dict.fromkeys(("bitwise_not", "logical_not"), _negated),
    **dict.fromkeys(("sum", "any"), _summed),
}
