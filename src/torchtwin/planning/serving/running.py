"""One replica under a load, round by round."""

import math
from typing import NamedTuple

import numpy as np

from torchtwin import progress
from torchtwin.planning.serving.loads import Requests
from torchtwin.planning.serving.memory import Footprint
from torchtwin.planning.serving.rounds import Rounds
from torchtwin.planning.serving.scheduler import Request, Scheduler
from torchtwin.twin import Floats

_LONGEST_STRETCH = 2048
"""So many like rounds are priced as one, at their mean context."""
_REPORTED = 1 << 15


class Totals(NamedTuple):
    seconds: float
    energy_j: float
    """Of the mean GPU."""
    tokens: float
    request_s: float
    """The time that requests have spent in the engine, waiting or running."""
    busy_s: float
    prefill_s: float
    """The time of the rounds that have a prefill chunk."""
    megacycles: float
    rounds: float
    decodes: float
    """Over the ranks and micro-batches."""


class Run(NamedTuple):
    ttft_s: Floats
    tpot_s: Floats
    """The mean time from one of a request's tokens to the next. NaN if it has only one."""
    totals: Totals
    """Of a load that stands for an endless one, from when it has settled until it has nothing more to send."""
    preemptions: int


class Server:
    """`max_batch` is that of a data-parallel rank. A pipeline's micro-batches have equal shares of it, and of the
    cache. `clock` is as for `Rounds.of`."""

    def __init__(
        self, rounds: Rounds, memory: Footprint, max_batch: int, requests: Requests, clock: int
    ) -> None:
        layout, count = rounds.layout, len(requests)
        self._rounds, self._memory, self._requests, self._clock = rounds, memory, requests, clock
        parts = max(min(layout.pp, max_batch, memory.cache // max(memory.of(requests.longest), 1)), 1)
        share = memory._replace(cache=memory.cache // parts)
        self._lanes = [
            Scheduler(layout.engine, share, (max_batch + lane % parts) // parts, layout.max_tokens)
            for lane in range(layout.dp * parts)
        ]
        self._prompts, self._outputs = requests.prompts.tolist(), requests.outputs.tolist()
        arrivals = (
            np.zeros(min(requests.clients, count)) if requests.arrivals_s is None else requests.arrivals_s
        )
        self._sent: list[float] = arrivals.tolist()
        self._first, self._last, self._late = ([0.0] * count for _ in range(3))
        # The HTTP server's time is half on the way in, and half on the way out.
        self._front_s = rounds.host.front_us * 0.5e-6
        self._balance_rounds, self._held_back = layout.engine.balance_rounds * (layout.dp > 1), 0
        self._added = self._begun = self._done = 0
        self._now = self._planned = self._tokenized = self._sent[0]
        self._seconds = 0.01
        """Of the last round."""
        self._ready = math.inf
        """When the next request reaches the engine, if it has been sent."""
        self._sums, self._late_s = [0.0] * (len(Totals._fields) - 1), 0.0

    def run(self) -> Run:
        requests, count, window = self._requests, len(self._requests), list[Totals]()
        while self._done < count:
            self._receive()
            done = self._done
            self._step()
            if not window and self._begun >= requests.settled_after > 0:
                window.append(self._totals())
            if len(window) == 1 and self._added == count and self._done > done:
                window.append(self._totals())
            if self._done // _REPORTED > done // _REPORTED:
                progress.report("serving the requests", self._done, count)
        totals = self._totals()
        if window[1:] and window[1].tokens > window[0].tokens:
            totals = Totals(*(later - earlier for earlier, later in zip(*window, strict=True)))
        first, gaps = np.array(self._first), np.where(requests.outputs > 1, requests.outputs - 1, np.nan)
        preemptions = sum(lane.preemptions for lane in self._lanes)
        return Run(first - self._sent + self._late, (self._last - first) / gaps, totals, preemptions)

    def _totals(self) -> Totals:
        return Totals(self._now - self._sent[0], *self._sums)

    def _receive(self) -> None:
        """A batch is put together while the one before it runs, so a request that comes meanwhile misses it."""
        if self._ready == math.inf:
            self._tokenize()
        if self._added == self._done:
            self._sums[0] += self._rounds.idle_w[self._clock] * max(self._ready - self._now, 0)
            self._planned = self._now = max(self._now, self._ready)
        while self._ready <= self._planned:
            number, lanes = self._added, self._lanes
            prompt, output = self._prompts[number], self._outputs[number]
            cached = min(int(prompt * self._requests.hit_rate), prompt - 1)
            lane = min(lanes, key=lambda each: each.held) if len(lanes) > 1 else lanes[0]
            lane.add(Request(number, prompt, cached, output, self._memory.fixed(prompt + output)))
            self._added += 1
            self._tokenize()

    def _tokenize(self) -> None:
        self._ready = math.inf
        if (number := self._added) < len(self._sent):
            host = self._rounds.host
            own_us = host.accept_us + host.tokenize_us * self._prompts[number]
            self._tokenized = (
                max(self._tokenized, self._sent[number]) + own_us * 1e-6 / self._rounds.layout.dp
            )
            self._ready = self._tokenized + self._front_s

    def _patience(self) -> int:
        """For how many more rounds new prompts are held back. One rank's prefill would stall all the others."""
        waiting = [bool(lane.waiting) for lane in self._lanes]
        return self._balance_rounds - self._held_back if any(waiting) and not all(waiting) else 0

    def _rounds_until_ready(self, seconds: float) -> int:
        """Until the next request can join a batch."""
        return math.ceil(min(max(self._ready - self._now, 0) / seconds, _LONGEST_STRETCH)) + 1

    def _step(self) -> None:
        """One round, repeated until a request comes, ends or has no more room."""
        busy, steps = [lane for lane in self._lanes if lane.held], _LONGEST_STRETCH
        patience = self._patience() if self._balance_rounds else 0
        batches, steps = [lane.schedule(not patience) for lane in busy], patience or steps
        for lane in busy:
            steps = lane.repeats(steps)
        if steps > 1:
            steps = min(steps, self._rounds_until_ready(self._seconds / 2))
        if steps > 8 or (steps > 1 and any(each.chunks for each in batches)):
            batches = [each.later((steps - 1) / 2) for each in batches]
        seconds, energy_j, clock_mhz = self._rounds.of(batches, self._clock)
        steps, self._seconds = min(steps, self._rounds_until_ready(seconds)), seconds
        started: list[int] = []
        ended: list[int] = []
        tokens = decodes = chunks = 0
        for lane, batch in zip(busy, batches, strict=True):
            tokens += lane.advance(steps, started, ended)
            decodes, chunks = decodes + batch.decodes, chunks + batch.chunks
        self._held_back = self._held_back + steps if patience else 0
        span_s, held = steps * seconds, self._added - self._done
        more = (
            steps * energy_j,
            tokens,
            held * span_s,
            span_s,
            span_s * bool(chunks),
            span_s * clock_mhz,
            steps,
            steps * decodes,
        )
        self._sums = [total + each for total, each in zip(self._sums, more, strict=True)]
        self._now += span_s
        self._planned, seen = self._now - seconds, self._now + self._front_s
        if not chunks:
            self._late_s = self._rounds.host.late_batches * seconds
        for number in started:
            if not self._first[number]:
                self._begun, self._first[number], self._late[number] = self._begun + 1, seen, self._late_s
        for number in ended:
            self._last[number], self._done = seen, self._done + 1
            if len(self._sent) < len(self._prompts):
                self._sent.append(seen)
