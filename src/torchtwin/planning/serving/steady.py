"""A busy replica, worked out from its mean rounds alone. It is quick, and tells the search what is worth running."""

import math
from typing import NamedTuple

from torchtwin.planning.serving.loads import ROUNDS
from torchtwin.planning.serving.outcomes import Limits
from torchtwin.planning.serving.replica import Replica
from torchtwin.planning.serving.writer import Batch

_OF_THE_BURST = {"mean": 0.5 / ROUNDS, "median": 0.0, "p99": 0.9}
"""The share of a closed loop's first prompts that a request waits for."""


class Steady(NamedTuple):
    tpot_ms: float
    ttft_ms: float
    """With no queue."""
    burst_ms: float
    """To prefill a prompt for every request in flight."""
    requests_per_s: float
    energy_j: float
    """For a request, on all the replica's GPUs."""

    def strain(self, limits: Limits, *, is_closed: bool) -> float:
        ttft_ms = self.ttft_ms + is_closed * self.burst_ms * _OF_THE_BURST[limits.statistic]
        return max(ttft_ms / limits.ttft_ms, self.tpot_ms / limits.tpot_ms)


def steady(replica: Replica, batch: int, clock: int) -> Steady:
    """With `batch` requests on each data-parallel rank."""
    layout, lengths, rounds, host = replica.layout, replica.lengths, replica.rounds, replica.rounds.host
    parts = min(layout.pp, batch)
    lanes, decoding = layout.dp * parts, Batch(-(-batch // parts), lengths.context)
    cached = min(lengths.prompt * lengths.hit_rate, lengths.prompt - 1)
    new = lengths.prompt - cached
    pieces = math.ceil(new / layout.max_tokens)
    # Chunks come at random, and those that fall into one round share it.
    chunks = layout.dp * batch * pieces / lengths.output
    sharing = chunks / -math.expm1(-chunks)
    together = max(
        min(round(sharing), min(lanes * int(layout.max_tokens * pieces / new), batch * layout.dp)), 1
    )
    busy, beside = min(together, lanes), decoding if layout.engine.mixes else Batch()
    prefilling = beside._replace(
        chunks=-(-together // busy), chunk=new / pieces, earlier=cached + (new - new / pieces) / 2
    )
    plain = rounds.of([decoding] * lanes, clock)
    mixed = rounds.of([prefilling] * busy + [decoding] * (lanes - busy), clock)
    prefills = chunks / (prefilling.chunks * busy)
    decodes = max(1 - prefills * layout.engine.mixes, 0)
    seconds = decodes * plain.seconds + prefills * mixed.seconds
    energy_j = (decodes * plain.energy_j + prefills * mixed.energy_j) * layout.gpus
    own_s = pieces * mixed.seconds
    ttft_s = (
        own_s
        + (1.5 + host.late_batches) * plain.seconds
        + (host.front_us + host.tokenize_us * lengths.prompt) * 1e-6
    )
    ended = layout.dp * batch / lengths.output
    tpot_ms = 1000 * seconds * (lengths.output > 1)
    return Steady(
        tpot_ms,
        1000 * ttft_s,
        1000 * own_s * batch / prefilling.chunks / parts,
        ended / seconds,
        energy_j / ended,
    )
