"""How a batch's tokens fall on the experts, some of which are more popular than others."""

import math
from typing import NamedTuple

from torchtwin.estimator.friction import largest_of
from torchtwin.models import Experts
from torchtwin.planning.serving.engines import Kernels


class Routing(NamedTuple):
    """Means, for one GPU."""

    experts: float
    """Those that get any token. Only their weights are read."""
    rows: float
    most_experts: float
    most_rows: float
    """Of the busiest GPU, which the others wait for."""


def routing_of(layer: Experts, tokens: int, gpus: int, tuning: Kernels) -> Routing:
    """The experts' shares of the tokens are taken to have a gamma distribution."""
    own, chance, skew = layer.count / gpus, layer.top_k / layer.count, tuning.routing_skew
    untouched = 0.0
    if chance < 1:
        untouched = (1 - chance) * (1 - (tokens - 1) * math.log(1 - chance) * skew**2) ** -(skew**-2)
    experts, rows, ahead = own * (1 - untouched), own * chance * tokens, largest_of(gpus) * tuning.imbalance
    most_experts = experts + ahead * math.sqrt(experts * untouched)
    most_rows = rows + ahead * math.sqrt(rows * (1 - chance) + (rows * skew) ** 2 / own)
    return Routing(
        experts,
        rows,
        min(max(most_experts, 1), own, tokens * layer.top_k),
        min(max(most_rows, 1), tokens * min(own, layer.top_k)),
    )
