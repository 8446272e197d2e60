"""Where a pipeline cuts the layers."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise

from torchtwin.models import Attention, Mlp, Model
from torchtwin.planning.layout import Layout


def usual_cuts(model: Model, layout: Layout) -> tuple[int, ...]:
    """The layers of each chunk, as its trainer has them unless told otherwise."""
    layers, chunks, rule = len(model.layers), layout.pp * layout.interleave, layout.trainer.stage_rule
    if chunks == 1 or (rule == "even" and layers % chunks == 0):
        return (layers // chunks,) * chunks
    if rule == "cost":
        return _by_matrices(model, chunks)
    # The embedding and each head count as a layer.
    heads = min(1 + layout.mtp, (layers + 2) // chunks)
    share, spare = divmod(layers + 1 + heads, chunks)
    first = 0 if rule == "ends" else 1  # Megatron's first stage holds the most activations.
    counts = [share + (first <= at < first + spare) for at in range(chunks)]
    return (counts[0] - 1, *counts[1:-1], counts[-1] - heads)


def _by_matrices(model: Model, chunks: int) -> tuple[int, ...]:
    """nanotron moves on to the next stage once the sizes of the matrices so far pass its share."""
    costs = [
        (4 * layer.mixer.heads * layer.mixer.head_size if isinstance(layer.mixer, Attention) else 0)
        + (3 * layer.mlp.width if isinstance(layer.mlp, Mlp) else 1)
        for layer in model.layers
    ]
    counts, stage, total = [0] * chunks, 0, sum(costs) + model.vocabulary
    for done in accumulate(costs):
        counts[stage] += 1
        stage += done * chunks >= total * (stage + 1)
    return tuple(counts)


def balanced_cuts(times: Sequence[float], chunks: int) -> tuple[int, ...]:
    """`times` are those of the embedding, each layer and the head. No chunk takes longer than it must."""
    done = [0.0, *accumulate(times)]

    def ends_within(limit: float) -> list[int]:
        """From the head back, since early stages hold the most activations and should be left the least."""
        ends = [len(times)]
        for left in reversed(range(chunks)):
            ends.append(min(max(bisect_left(done, done[ends[-1]] - limit), left), ends[-1] - 1))
        return ends[::-1]

    low, high = max(times), done[-1] * 1.001
    for _ in range(20):
        middle = (low + high) / 2
        low, high = (middle, high) if ends_within(middle)[0] else (low, middle)
    counts = [stop - start for start, stop in pairwise(ends_within(high))]
    counts[0] -= 1
    counts[-1] -= 1
    return tuple(counts)
