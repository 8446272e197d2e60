"""Timing one operation on one process group. Every member makes the same calls, and gets the same figures."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from torchtwin.hardware.algorithms import bus_factor
from torchtwin.hardware.clusters import Operation

OPERATIONS: dict[Operation, float] = {
    "all_reduce": 3,
    "all_gather": 2,
    "reduce_scatter": 2,
    "send": 2,
    "all_to_all": 1,
    "broadcast": 1,
    "barrier": 0.1,
}
"""With the share of the time that each is given."""

_SMALLEST = 256
_LARGEST = {"cpu": 2**26, "cuda": 2**30}
_FEWEST_RUNS, _MOST_RUNS = 3, 25
_PAUSE_S = 0.002
_RATE_PROBE_S, _REFILL_S = 0.04, 0.04
_QUEUED_ON_GPU = 20


class Timing(NamedTuple):
    operation: Operation
    nbytes: int
    seconds: float
    cpu_s: float
    receiver_cpu_s: float


class CollectiveTimer:
    def __init__(self, group: Any, device: torch.device, ranks: int) -> None:
        self._group, self._device, self._ranks = group, device, ranks
        self._position = dist.get_rank(group)
        self._pause_s = _PAUSE_S

    def find_rate_limit(self) -> tuple[float, float]:
        """The bandwidth and the burst of a rate limiter on the way. The burst is 0 if there is none."""
        if self._device.type != "cpu":
            return 0.0, 0.0
        nbytes, alone = 2**16, 0.0
        while alone < _RATE_PROBE_S and nbytes < _LARGEST["cpu"] // 2:
            nbytes *= 2
            alone = min(self._run_once(self._call("all_reduce", nbytes), 0.0)[0] for _ in range(2))
        call = self._call("all_reduce", nbytes)
        # After a pause, the first of two runs has the burst to spend and the second has not.
        pairs = [[self._run_once(call, _REFILL_S, runs)[0] for runs in (1, 2)] for _ in range(4)]
        first, both = (min(times) for times in zip(*pairs, strict=True))
        steady = both - first
        cpu_s = self._run_once(call, 0.0)[1]
        if cpu_s > 0.7 * steady:
            return 0.0, 0.0  # the CPU sets the pace
        bandwidth = nbytes * bus_factor("all_reduce", self._ranks) / steady
        saved = max(steady - first, 0.0)
        self._pause_s = max(_PAUSE_S, min(1.2 * saved, _REFILL_S))
        return bandwidth, saved * bandwidth if saved > 0.002 * steady else 0.0

    def sweep(self, operation: Operation, seconds: float) -> list[Timing]:
        """Growing sizes, until the next would not fit in the time."""
        timings: list[Timing] = []
        nbytes = 0 if operation == "barrier" else _SMALLEST * self._ranks
        left = seconds
        while nbytes <= _LARGEST[self._device.type]:
            call = self._call(operation, nbytes)
            first = self._measure(call)[0] + self._pause_s
            runs = max(_FEWEST_RUNS, min(_MOST_RUNS, int(seconds / 12 / first)))
            columns = zip(*(self._measure(call) for _ in range(runs)), strict=True)
            timings.append(Timing(operation, nbytes, *map(_typical, columns)))
            left -= (runs + 1) * (timings[-1].seconds + self._pause_s)
            if not nbytes or (nbytes >= 2**20 and 2 * (_FEWEST_RUNS + 1) * timings[-1].seconds > left):
                break
            nbytes *= 4 if nbytes < 2**17 else 2
        return timings

    def _measure(self, call: Callable[[], object]) -> list[float]:
        if self._device.type == "cpu":
            # In a step, a collective follows compute, and finds the transport's threads asleep.
            return self._run_once(call, self._pause_s)
        begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        call()  # lines the ranks' streams up
        begin.record()
        for _ in range(_QUEUED_ON_GPU):
            call()
        end.record()
        end.synchronize()
        return [max(row[0] for row in self._shared(begin.elapsed_time(end) / 1e3 / _QUEUED_ON_GPU)), 0.0, 0.0]

    def _run_once(self, call: Callable[[], object], pause_s: float, runs: int = 1) -> list[float]:
        """Seconds from the last rank's start, and the CPU time of the first and of the last rank."""
        dist.barrier(self._group)
        time.sleep(pause_s)
        cpu, began = time.process_time(), time.perf_counter()
        for _ in range(runs):
            call()
        rows = self._shared(time.perf_counter() - began, time.process_time() - cpu)
        # Whoever came last waited least. A sender, though, may return before its data has arrived.
        one_way = isinstance(call, _OneWay)
        seconds = rows[-1][0] if one_way else statistics.mean(row[0] for row in rows)
        return [seconds, rows[0][1] if one_way else statistics.mean(row[1] for row in rows), rows[-1][1]]

    def _shared(self, *figures: float) -> list[list[float]]:
        rows = torch.zeros(self._ranks, len(figures), dtype=torch.float64, device=self._device)
        rows[self._position] = torch.tensor(figures, dtype=torch.float64)
        dist.all_reduce(rows, group=self._group)
        shared: list[list[float]] = rows.tolist()
        return shared

    def _call(self, operation: Operation, nbytes: int) -> Callable[[], object]:
        group, last = self._group, self._ranks - 1
        share = torch.zeros(nbytes // 4 // self._ranks, device=self._device)
        whole = share.repeat(self._ranks)
        if operation in ("send", "broadcast"):
            return _OneWay(operation, whole, group, self._position, last)
        other = torch.zeros_like(whole) if operation == "all_to_all" else whole
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        calls: dict[Operation, Callable[[], object]] = {
            "all_reduce": lambda: dist.all_reduce(whole, group=group),
            "all_gather": lambda: gather(whole, share, group=group),
            "reduce_scatter": lambda: scatter(share, whole, group=group),
            "all_to_all": lambda: dist.all_to_all_single(other, whole, group=group),
            "barrier": lambda: dist.barrier(group),
        }
        return calls[operation]


@dataclass(frozen=True)
class _OneWay:
    """From the first rank to the last, or to all."""

    operation: Operation
    tensor: torch.Tensor
    group: Any
    position: int
    last: int

    def __call__(self) -> None:
        if self.operation == "broadcast":
            dist.broadcast(self.tensor, group=self.group, group_src=0)
        elif self.position == 0:
            dist.send(self.tensor, group=self.group, group_dst=self.last)
        elif self.position == self.last:
            dist.recv(self.tensor, group=self.group, group_src=0)


def _typical(values: tuple[float, ...]) -> float:
    """A step adds many collectives up, so their mean counts, though not that of a stall from outside."""
    kept = sorted(values)[: max(1, len(values) - 1 - len(values) // 10)]
    return statistics.mean(kept)
