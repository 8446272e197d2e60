"""Made-up values that cause the same work as the recorded ones.

Each function returns a recipe: given a shape and a random generator, it gives the values on the CPU. It may
give fewer than the shape holds, and they are then repeated.
"""

import math
from collections.abc import Callable, Sequence

import torch

Recipe = Callable[[Sequence[int], torch.Generator], torch.Tensor]

_TILE = 65_521  # a prime, so that the rows of a matrix all differ
_DENORMAL = 2.0**-130  # in float32 and in bfloat16


def floats(
    mean: float = 0.0,
    spread: float = 0.0,
    *,
    non_negative: bool = False,
    at_most_one: bool = False,
    zero_share: float = 0.0,
    masked_share: float = 0.0,
    denormal_share: float = 0.0,
) -> Recipe:
    def make(shape: Sequence[int], random: torch.Generator) -> torch.Tensor:
        values = torch.randn(min(math.prod(shape), _TILE), generator=random, dtype=torch.float32)
        if non_negative and mean > 0:
            variance = math.log1p(min(spread / mean, 2.0) ** 2)
            values = (values * math.sqrt(variance) - variance / 2).exp() * mean
        else:
            values = values * spread + mean
            values = values.abs() if non_negative else values
        if at_most_one:
            values = torch.where(values.abs() > 1, 1 / values, values)
        if zero_share or masked_share or denormal_share:
            draws = torch.rand(len(values), generator=random)
            values[draws < zero_share + denormal_share] = _DENORMAL
            values[draws < zero_share] = 0
            values[draws > 1 - masked_share] = -math.inf
        return values

    return make


def integers(
    low: int = 0,
    high: int = 0,
    *,
    distinct: int | None = None,
    top_share: float = 0.0,
    negative_share: float = 0.0,
    negative: int = -1,
    ascending: bool = False,
) -> Recipe:
    def make(shape: Sequence[int], random: torch.Generator) -> torch.Tensor:
        total = math.prod(shape)
        count = total - round(total * negative_share)
        if distinct is None or not count:
            values = torch.randint(low, high + 1, (count,), generator=random)
        else:
            pool = _spread_out(low, high, max(min(distinct, count, high - low + 1), 1), random)
            values = torch.cat((pool, pool[_skewed(len(pool), count, top_share, random)]))
        values = torch.cat((values, torch.full((total - count,), negative)))
        return values.sort().values if ascending else _shuffled(values, random)

    return make


def coordinates(sizes: Sequence[int], first: Recipe) -> Recipe:
    """The indices of a sparse tensor, a row for each dimension."""

    def make(shape: Sequence[int], random: torch.Generator) -> torch.Tensor:
        rows = [first(shape[1:], random)]
        return torch.cat(rows + [torch.randint(size, shape[1:], generator=random) for size in sizes[1:]])

    return make


def mask(true_share: float, *, causal: bool = False) -> Recipe:
    def make(shape: Sequence[int], random: torch.Generator) -> torch.Tensor:
        total = math.prod(shape)
        if causal:
            return torch.ones(tuple(shape[-2:]), dtype=torch.bool).tril().flatten()
        return _shuffled(torch.arange(total) < round(total * true_share), random)

    return make


def segments(
    form: str, total: int, *, empty_share: float = 0.0, variation: float = 0.0, multiple: int = 1
) -> Recipe:
    """Cuts of `total` items, as their "lengths", "starts", "ends", or "bounds": the starts and the last end."""

    def make(shape: Sequence[int], random: torch.Generator) -> torch.Tensor:
        count = math.prod(shape) - (form == "bounds")
        if not count:
            return torch.zeros(1)
        noise = torch.randn(count, generator=random, dtype=torch.float64)
        weights = (noise * math.sqrt(math.log1p(variation**2))).exp()
        weights[torch.randperm(count, generator=random)[: min(round(count * empty_share), count - 1)]] = 0
        ends = (weights.cumsum(0) / weights.sum() * total / multiple).round().long() * multiple
        ends[-1] = total
        bounds = torch.cat((torch.zeros(1, dtype=torch.long), ends.clamp(max=total)))
        return {"lengths": bounds.diff(), "starts": bounds[:-1], "ends": bounds[1:], "bounds": bounds}[form]

    return make


def runs(count: int, dim: int | None = None) -> Recipe:
    """Exactly `count` runs, each of its own value: of elements, or of whole slices along `dim`."""

    def make(shape: Sequence[int], random: torch.Generator) -> torch.Tensor:
        length = math.prod(shape) if dim is None or not shape else shape[dim]
        labels = torch.arange(length) * count // length
        if dim is None or not shape:
            return labels
        return labels.view(-1, *[1] * (len(shape) - 1 - dim % len(shape))).expand(tuple(shape)).flatten()

    return make


def bins(count: int) -> Recipe:
    """Whole numbers whose largest is exactly `count` - 1."""

    def make(shape: Sequence[int], random: torch.Generator) -> torch.Tensor:
        values = torch.randint(count, (math.prod(shape),), generator=random)
        values[0] = count - 1
        return values

    return make


def positive_definite() -> Recipe:
    def make(shape: Sequence[int], random: torch.Generator) -> torch.Tensor:
        size = max(shape[-2:])
        noise = torch.rand(size, size, generator=random) / size
        return (noise + noise.T + 3 * torch.eye(size))[: shape[-2], : shape[-1]].flatten()

    return make


def _spread_out(low: int, high: int, count: int, random: torch.Generator) -> torch.Tensor:
    """Different values from a range that may be too large to shuffle: one from each of `count` slices."""
    width, spare = divmod(high - low + 1, count)
    slices = torch.arange(count + 1)
    edges = low + slices * width + slices * spare // count
    inside = (torch.rand(count, generator=random, dtype=torch.float64) * edges.diff()).long()
    return _shuffled(edges[:-1] + inside, random)


def _skewed(distinct: int, count: int, top_share: float, random: torch.Generator) -> torch.Tensor:
    """The repeats among `count` draws, under the power law that gives the top hundredth its share."""
    top, repeats = math.ceil(distinct / 100), count - distinct
    wanted = min((top_share * count - top) / max(repeats, 1), 0.999)
    power = math.log(top / distinct) / math.log(wanted) if wanted > top / distinct else 1.0
    return (torch.rand(repeats, generator=random, dtype=torch.float64) ** power * distinct).long()


def _shuffled(values: torch.Tensor, random: torch.Generator) -> torch.Tensor:
    return values[torch.randperm(len(values), generator=random)]
