"""One layout at one clock: how much load it bears, and how it fares under the user's."""

import math
from collections.abc import Callable
from functools import cache, cached_property
from typing import NamedTuple

from torchtwin.planning.serving.bisection import fewest, most_load
from torchtwin.planning.serving.outcomes import Outcome
from torchtwin.planning.serving.question import Objective, Place, Question
from torchtwin.planning.serving.replica import Replica
from torchtwin.planning.serving.steady import Steady, steady

HIGHEST_LOAD = 0.95
"""Of a server's full throughput. Nearer to it, the queue of random arrivals grows without a useful bound."""

_SAMPLE = 5000
"""With so many of a file's requests, one replica can stand for all while their number is sought."""


class Answer(NamedTuple):
    candidate: "Candidate"
    replicas: int
    max_batch: int
    outcome: Outcome | None = None
    """None if it does not fit."""
    clients: int | None = None
    keeps_up: bool = True
    highest_rate_per_s: float | None = None
    """Of all its replicas, within the limits. None if it was not asked for, or if no rate meets them."""
    replicas_needed: int | None = None

    @property
    def gpus(self) -> int:
        return self.replicas * self.candidate.replica.layout.gpus

    @property
    def strain(self) -> float:
        """Above 1 if it misses a limit."""
        return (
            self.candidate.question.limits.strain(self.outcome)
            if self.outcome and self.keeps_up
            else math.inf
        )


class Candidate:
    def __init__(self, question: Question, place: Place, replica: Replica, clock: int = 0) -> None:
        self.question, self.place, self.replica, self.clock = question, place, replica, clock
        self._limits, self._dp = question.limits, replica.layout.dp
        self._replicas = question.gpus // replica.layout.gpus if question.gpus else 1
        self._steady = cache(lambda batch: steady(replica, batch, clock))
        self.full = cache(lambda batch: replica.closed_loop(batch * self._dp, 1, batch, clock))
        """One replica, with so many requests on each of its ranks."""

    def answer(self) -> Answer:
        question, replicas = self.question, self._replicas
        if self.replica.missing_bytes:
            return Answer(self, replicas, self._most_batch, clients=question.concurrency)
        if question.is_open:
            return self._open()
        if clients := question.concurrency:
            batch = question.max_batch or -(-clients // (replicas * self._dp))
            outcome = self.replica.closed_loop(clients, replicas, batch, self.clock, question.requests or 0)
            return Answer(self, replicas, batch, outcome, clients)
        batch = round(
            most_load(
                lambda each: self._limits.strain(self.full(round(each))), self.guess, 1, self._fullest, 1
            )
        )
        outcome = self.full(batch)
        outcome = outcome._replace(
            tokens_per_s=outcome.tokens_per_s * replicas, in_flight=outcome.in_flight * replicas
        )
        return Answer(self, replicas, batch, outcome, batch * self._dp * replicas)

    def promise(self, objective: Objective) -> tuple[float, float, float]:
        """Roughly how it will rank, from the least: by how far it misses a limit, its expense, and its capacity's."""
        question, replicas, gpus = self.question, self._replicas, self.replica.layout.gpus
        batch = (
            min(-(-question.concurrency // (replicas * self._dp)), self._fullest)
            if question.concurrency
            else self.guess
        )
        fullest = own = self._steady(batch)
        strain, served = own.strain(self._limits, is_closed=not question.is_open), own.requests_per_s
        if rate := self._rate:
            replicas = replicas if question.gpus else math.ceil(rate / (served * HIGHEST_LOAD))
            strain, served = max(strain, rate / replicas / served), min(rate / replicas, served)
            own = self._steady(self._batch_at(served))
        each = gpus * ((self.place.price_per_hour or 0) if objective == "cost" else 1)
        spent = own.energy_j if objective == "energy" else each / served
        return max(strain, 1), float(f"{spent:.6g}"), each / fullest.requests_per_s

    @cached_property
    def guess(self) -> int:
        """The largest batch within the limits, by mean rounds."""
        return self._largest(lambda each: each.strain(self._limits, is_closed=not self.question.is_open) <= 1)

    @property
    def _rate(self) -> float | None:
        arrivals = self.question.arrivals
        return arrivals.rate_per_s if arrivals else self.question.rate_per_s

    @property
    def _most_batch(self) -> int:
        layout = self.replica.layout
        usual = layout.engine.usual_limits(self.replica.machine.gpu.spec)[0]
        return self.question.max_batch or min(usual, layout.max_tokens)

    @property
    def _fullest(self) -> int:
        return max(min(self._most_batch, self.replica.room), 1)

    def _largest(self, holds: Callable[[Steady], bool]) -> int:
        low, high = 1, self._fullest
        if holds(self._steady(high)):
            return high
        while high - low > max(low // 32, 1):
            middle = max(math.isqrt(low * high), low + 1)
            low, high = (middle, high) if holds(self._steady(middle)) else (low, middle)
        return low

    def _batch_at(self, rate_per_s: float) -> int:
        return self._largest(lambda each: each.requests_per_s <= rate_per_s)

    @cached_property
    def _open_batch(self) -> int:
        """Where it is left to the search, a burst must not make the batch so large that tokens come too slowly."""
        if self.question.max_batch or self.question.is_one_layout:
            return self._most_batch
        batch = self._largest(lambda each: each.tpot_ms <= self._limits.tpot_ms)
        return batch if batch < self._fullest else self._most_batch

    @cached_property
    def _capacity(self) -> float:
        """The highest rate that one replica keeps up with."""
        full = self.full(min(self._open_batch, self._fullest))
        return HIGHEST_LOAD * full.tokens_per_s / self.replica.lengths.output

    def _at_rate(self, rate_per_s: float, replicas: int) -> Outcome:
        in_flight = self._batch_at(rate_per_s / replicas) * self._dp
        return self.replica.at_rate(rate_per_s, replicas, self._open_batch, self.clock, in_flight)

    def _highest(self, replicas: int, borne: float = 0.0, refused: float = math.inf) -> float | None:
        """Of random arrivals, for that many replicas. It is known to lie between the other two."""
        most = min(self._capacity * replicas, refused * 0.99)
        if not self._limits.are_set:
            return _rounded_down(most)
        strain = cache(lambda rate: self._limits.strain(self._at_rate(_rounded_down(rate), replicas)))
        guess = min(max(self._likely_rate * replicas, borne * 1.05), most)
        found = most_load(strain, guess, borne or min(self._lone_rate * replicas, guess), most, 0)
        return _rounded_down(found) if found == borne or strain(found) <= 1 else None

    @property
    def _likely_rate(self) -> float:
        likely = 0.9 * self._steady(self.guess).requests_per_s if self._limits.are_set else math.inf
        return min(likely, self._capacity)

    @property
    def _lone_rate(self) -> float:
        """At which a request seldom meets another."""
        return self._steady(1).requests_per_s / self._dp / 200

    def _open(self) -> Answer:
        question, rate, limits = self.question, self._rate or 0.0, self._limits
        arrivals, least = question.arrivals, max(math.ceil(rate / self._capacity), 1)
        if (
            arrivals and limits.ttft_ms < math.inf
        ):  # A file ends, so its queue may be as long as the limit allows.
            least = 1

        @cache
        def served(replicas: int, sampled: bool = False) -> Outcome:
            if arrivals:
                return self.replica.replay(arrivals, replicas, self._open_batch, self.clock, sampled)
            return self._at_rate(rate, replicas)

        def suffices(replicas: int) -> bool:
            is_long = arrivals is not None and replicas > 1 and len(arrivals) > _SAMPLE * replicas
            return (
                not limits.are_set
                or limits.strain(served(replicas, True) if is_long else served(replicas)) <= 1
            )

        alone = max(len(arrivals) if arrivals else math.ceil(rate / self._lone_rate), least)
        is_hopeless = self._steady(1).strain(limits, is_closed=False) > 1 and not suffices(alone)
        guess = max(math.ceil(rate / self._likely_rate), least)
        needed = None if is_hopeless else fewest(suffices, guess, least, alone)
        while needed and needed < alone and limits.are_set and limits.strain(served(needed)) > 1:
            needed += -(-needed // 20)  # The replica that stood for all had the easier share.
        replicas = self._replicas if question.gpus else needed or least
        if replicas >= least or arrivals:
            outcome = served(replicas)
        else:  # Its queue grows for as long as the load lasts.
            full = self.full(min(self._open_batch, self._fullest))
            outcome = full._replace(ttft=None, tokens_per_s=full.tokens_per_s * replicas, in_flight=math.nan)
        is_borne = replicas >= least and limits.strain(outcome) <= 1
        known = (0.0, math.inf) if arrivals else (rate, math.inf) if is_borne else (0.0, rate)
        highest = None if is_hopeless else self._highest(replicas, *known)
        return Answer(self, replicas, self._open_batch, outcome, None, replicas >= least, highest, needed)


def _rounded_down(rate: float) -> float:
    """To three digits, so that the rate that is shown can be served."""
    digits = 2 - math.floor(math.log10(rate))
    return round(math.floor(rate * 10.0**digits) / 10.0**digits, digits)
