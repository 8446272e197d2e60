"""GEMMs and a loss whose weights are split among tensor-parallel ranks.

After Shoeybi et al. (2019) and, for sequence parallelism, Korthikanti et al. (2022). Activations are laid out
as [sequence, batch, features].
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchtwin.strategies.groups import Group, Pending
from torchtwin.strategies.weights import Weight


@dataclass(frozen=True)
class Region:
    """Where features are split. Outside it each rank has the whole activation, or its part of the sequence."""

    group: Group
    splits_sequence: bool

    def spread(self, outside: Tensor, *, overlap: bool = False) -> Pending:
        return self.group.all_gather(outside, overlap=overlap) if self.splits_sequence else Pending(outside)

    def combine(self, partial: Tensor, *, overlap: bool = False) -> Pending:
        collective = self.group.reduce_scatter if self.splits_sequence else self.group.all_reduce
        return collective(partial, overlap=overlap)


class ColumnProduct(torch.autograd.Function):
    """Enters the region: each rank computes some of the output's features."""

    @staticmethod
    def forward(context: Any, outside: Tensor, weight: Weight, bias: Weight | None, region: Region) -> Tensor:
        # Only this rank's part of the sequence is kept, and backward gathers it again.
        context.save_for_backward(outside)
        context.others = weight, bias, region
        return functional.linear(region.spread(outside).wait(), weight.value, bias.value if bias else None)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        weight, bias, region = context.others
        gathering = region.spread(context.saved_tensors[0], overlap=True)
        rows = gradient.flatten(0, 1)
        partial = (rows @ weight.value).unflatten(0, gradient.shape[:2])
        whole = gathering.wait()
        combining = region.combine(partial, overlap=True)
        weight.add_product(rows.t(), whole.flatten(0, 1))
        if bias:
            bias.gradient.add_(rows.sum(0))
        return combining.wait(), None, None, None


class RowProduct(torch.autograd.Function):
    """Leaves the region: each rank computes a part of the sum."""

    @staticmethod
    def forward(context: Any, inside: Tensor, weight: Weight, region: Region) -> Tensor:
        context.save_for_backward(inside)
        context.others = weight, region
        return region.combine(functional.linear(inside, weight.value)).wait()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        weight, region = context.others
        (inside,) = context.saved_tensors
        rows = region.spread(gradient).wait().flatten(0, 1)
        inside_gradient = (rows @ weight.value).view(inside.shape)
        weight.add_product(rows.t(), inside.flatten(0, 1))
        return inside_gradient, None, None


class Lookup(torch.autograd.Function):
    """An embedding of which each rank holds some rows."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, tokens: Tensor, words: Weight, region: Region) -> Tensor:
        rows, elsewhere = _own_rows(tokens, words.shape[0], region.group)
        context.others = rows, elsewhere, words, region
        found = functional.embedding(rows, words.value)
        if elsewhere is not None:
            found.masked_fill_(elsewhere.unsqueeze(-1), 0)
        return region.combine(found).wait()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, None, None]:
        rows, elsewhere, words, region = context.others
        gradient = region.spread(gradient).wait()
        if elsewhere is not None:
            gradient = gradient.masked_fill(elsewhere.unsqueeze(-1), 0)
        words.gradient.index_add_(0, rows.flatten(), gradient.flatten(0, 1).to(words.gradient.dtype))
        return None, None, None, None


class CrossEntropy(torch.autograd.Function):
    """Each token's loss, from logits of which each rank holds some columns. It overwrites float32 logits."""

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor, vocabulary: int, group: Group) -> Tensor:
        context.dtype, width = logits.dtype, logits.shape[-1]
        scores = logits.detach().float()
        if (real := max(vocabulary - group.index * width, 0)) < width:
            scores[..., real:].fill_(float("-inf"))
        scores.sub_(group.all_reduce(scores.amax(-1, keepdim=True), largest=True).wait())
        columns, elsewhere = _own_rows(targets.unsqueeze(-1), width, group)
        chosen = scores.gather(-1, columns)
        if elsewhere is not None:
            chosen.masked_fill_(elsewhere, 0)
        chosen = group.all_reduce(chosen).wait()
        total = group.all_reduce(scores.exp_().sum(-1, keepdim=True)).wait()
        context.save_for_backward(scores.div_(total), columns, elsewhere)
        return (total.log() - chosen).squeeze(-1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        probabilities, columns, elsewhere = context.saved_tensors
        minus_one = probabilities.new_full(columns.shape, -1) if elsewhere is None else elsewhere.float() - 1
        probabilities.scatter_add_(-1, columns, minus_one)
        return probabilities.mul_(gradient.unsqueeze(-1)).to(context.dtype), None, None, None


def _own_rows(tokens: Tensor, rows: int, group: Group) -> tuple[Tensor, Tensor | None]:
    """Each token's row on this rank (0 if it has none), and which tokens have none."""
    if group.size == 1:
        return tokens, None
    local = tokens - group.index * rows
    elsewhere = (local < 0) | (local >= rows)
    return local.masked_fill_(elsewhere, 0), elsewhere
