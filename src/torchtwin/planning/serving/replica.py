"""One copy of a model behind its engine, on its own GPUs, and some such copies under each kind of load."""

import math
from collections import Counter
from functools import cached_property

import numpy as np

from torchtwin.estimator import Machine
from torchtwin.models import Model
from torchtwin.planning.serving.engines import Host
from torchtwin.planning.serving.layout import Layout
from torchtwin.planning.serving.loads import ROUNDS, Lengths, Requests
from torchtwin.planning.serving.memory import footprint_of
from torchtwin.planning.serving.outcomes import Outcome, Share
from torchtwin.planning.serving.passes import Passes
from torchtwin.planning.serving.prices import BatchPrices
from torchtwin.planning.serving.rounds import Rounds
from torchtwin.planning.serving.running import Run, Server

_ENOUGH_REQUESTS, _FEWEST_ROUNDS = 2000, 4


class Replica:
    """`max_batch` is that of a data-parallel rank, and `clock` is as for `Rounds.of`."""

    def __init__(self, model: Model, layout: Layout, host: Host, machine: Machine, lengths: Lengths) -> None:
        self.layout, self.machine, self.lengths, self._host = layout, machine, lengths, host
        self._passes = Passes(model, layout, machine.gpu.spec)
        self.memory = footprint_of(self._passes, machine.gpu)

    @cached_property
    def rounds(self) -> Rounds:
        return Rounds(BatchPrices(self._passes, self.machine), self._host)

    @property
    def missing_bytes(self) -> int:
        """On each GPU, for the longest request alone."""
        return max(self.memory.of(self.lengths.longest) - self.memory.cache, 0)

    @property
    def room(self) -> int:
        """How many of the load's requests a rank's KV cache holds at a time."""
        lengths, memory = self.lengths, self.memory
        whole = lengths.prompt + lengths.output
        held = lengths.context + self.layout.engine.reserves * lengths.output / 2
        return max(int(memory.cache / max(memory.fixed(round(whole)) + memory.token * held, 1)), 0)

    def closed_loop(
        self, clients: int, replicas: int, max_batch: int, clock: int = 0, count: int = 0
    ) -> Outcome:
        """`count` is that of all the requests, if it is not the usual one."""
        sizes = Counter(
            {clients // replicas + 1: clients % replicas, clients // replicas: replicas - clients % replicas}
        )
        shares = [
            self._looped(own, alike, max_batch, clock, -(-count * own // clients))
            for own, alike in filter(all, sizes.items())
        ]
        return Outcome.of(shares, replicas, self.rounds.idle_w[clock])

    def _looped(self, clients: int, replicas: int, max_batch: int, clock: int, count: int) -> Share:
        if count:
            return Share(
                self._run(self.lengths.closed_loop(clients, count), max_batch, clock),
                replicas,
                np.ones(count),
            )
        # Clients far beyond those that can run only lengthen the queue.
        fewer = min(clients, max(2 * min(max_batch, self.room) * self.layout.dp, 256))
        # Of a large loop only the first rounds and the last are run. Those between stand for the rest.
        rounds = min(max(_ENOUGH_REQUESTS // fewer, _FEWEST_ROUNDS), ROUNDS)
        run, weights = (
            self._run(self.lengths.closed_loop(fewer, fewer * rounds), max_batch, clock),
            np.ones(fewer * rounds),
        )
        weights[2 * fewer : -fewer] = (ROUNDS - 3) / (rounds - 3)
        waiting = run.ttft_s[fewer:].mean() * run.totals.tokens / run.totals.seconds / self.lengths.output
        run = run._replace(ttft_s=run.ttft_s * (1 + (clients - fewer) / waiting))
        return Share(run, replicas, weights * clients / fewer)

    def at_rate(
        self, rate_per_s: float, replicas: int, max_batch: int, clock: int, in_flight: float
    ) -> Outcome:
        """`in_flight` is roughly how many requests a replica will have, which says how long it takes to settle."""
        count = max(math.ceil(in_flight * 4), _ENOUGH_REQUESTS // 2)
        requests, weights = self.lengths.at_rate(rate_per_s, replicas, count), np.zeros(count)
        weights[requests.settled_after : count - math.ceil(in_flight)] = 1
        found = Outcome.of([Share(self._run(requests, max_batch, clock), replicas, weights)], replicas, 0.0)
        return found._replace(tokens_per_s=rate_per_s * self.lengths.output)

    def replay(
        self, requests: Requests, replicas: int, max_batch: int, clock: int = 0, sampled: bool = False
    ) -> Outcome:
        """If `sampled`, the first replica stands for all."""
        assert requests.arrivals_s is not None
        used, shares, ended_s = min(replicas, len(requests)), [], 0.0
        for replica in range(1 if sampled else used):
            run = self._run(requests.dealt(replica, replicas), max_batch, clock)
            shares.append(Share(run, used if sampled else 1, np.ones(len(run.ttft_s))))
            ended_s = max(ended_s, requests.arrivals_s[replica] + run.totals.seconds)
        return Outcome.of(shares, replicas, self.rounds.idle_w[clock], ended_s - requests.arrivals_s[0])

    def _run(self, requests: Requests, max_batch: int, clock: int) -> Run:
        return Server(self.rounds, self.memory, max_batch, requests, clock).run()
