"""Timing operations on one process group. Every member makes the same calls, and gets the same figures.

On CPUs they are timed as a step meets them: in a chain, with pauses between. gloo now and then stalls until
the scheduler's next tick, and a step adds those stalls up, so what counts is the mean.
"""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from torchtwin.hardware.clusters import Curve, Operation
from torchtwin.torch_private.tensors import spin_gpu

OPERATIONS: dict[Operation, float] = {
    "send": 2,
    "all_reduce": 3,
    "all_gather": 2.5,
    "reduce_scatter": 2.5,
    "all_to_all": 1,
    "broadcast": 0.7,
    "barrier": 0.2,
}
"""With the share of the time that each is given. Sends come first, because they show a rate limiter."""

_SIZES = {"cpu": (2**10, 2**15, *(2**n for n in range(17, 27))), "cuda": tuple(2**n for n in range(10, 31))}
_ONE_WAY = ("send", "broadcast")
_PASSES = 7
_LAG_SHARE = 0.2
_PAUSE_S, _LONGEST_PAUSE_S = 0.003, 0.04
_QUEUED_ON_GPU, _GPU_PASSES, _LONGEST_QUEUE_S = 20, 3, 0.05
_HEAD_START_CYCLES = 4_000_000
_WORK_S = (0.008, 0.04)
_MEETING_BYTES = 2**19

Call = Callable[[int], object]
"""Takes the position that sends, where only one does."""


class Timing(NamedTuple):
    operation: Operation
    nbytes: int
    seconds: float
    cpu_s: float = 0.0
    receiver_cpu_s: float = 0.0


class CollectiveTimer:
    def __init__(self, group: Any, device: torch.device, ranks: int) -> None:
        self.rate_limit: tuple[float, float] | None = None
        """The bandwidth and the burst of a limiter on the way, once sends have shown one."""
        self.lag_us: Curve = ()
        self._group, self._device, self._ranks = group, device, ranks
        self._position = dist.get_rank(group)
        self._pause_s = _PAUSE_S
        self._random = random.Random(0)
        self._matrices = torch.ones(3, 256, 256)
        self._buffers = torch.zeros(2, 0, device=device)

    def measure(self, seconds: float, report: Callable[[int, int], None]) -> list[Timing]:
        """Every operation at every size that fits in about that time."""
        if self._device.type != "cpu":
            return [t for op in OPERATIONS for t in self._sweep_on_gpu(op, seconds / len(OPERATIONS))]
        total = sum(OPERATIONS.values()) / (1 - _LAG_SHARE)
        plan = {
            cell: runs for op in OPERATIONS for cell, runs in self._plan(op, seconds * OPERATIONS[op] / total)
        }
        # The machine has slow spells. In passes over everything, a spell does not fall on one size alone.
        passes: dict[tuple[Operation, int], list[tuple[float, ...]]] = {cell: [] for cell in plan}
        lags: dict[float, list[tuple[float, float]]] = {work_s: [] for work_s in _WORK_S}
        count = max(1, min(_PASSES, int(seconds)))
        for number in range(count):
            report(number, count)
            for cell, runs in plan.items():
                passes[cell].append(self._chain(cell[0], self._call(*cell), max(1, round(runs / count))))
            for work_s, found in lags.items():
                found.append(self._lag(work_s, seconds * _LAG_SHARE / count / len(lags)))
        medians = (map(statistics.median, zip(*found, strict=True)) for found in lags.values())
        self.lag_us = tuple((round(1e6 * own), max(1.0, 1e6 * lag)) for own, lag in medians)
        timings = [
            Timing(*cell, *map(_middle_mean, zip(*rows, strict=True))) for cell, rows in passes.items()
        ]
        self.rate_limit = _rate_limit([timing for timing in timings if timing.operation == "send"])
        return [
            t
            for op in OPERATIONS
            for t in _smoothed([timing for timing in timings if timing.operation == op])
        ]

    def _sizes(self, operation: Operation) -> list[int]:
        unit = 4 * self._ranks
        return (
            [0] if operation == "barrier" else [-(-size // unit) * unit for size in _SIZES[self._device.type]]
        )

    def _plan(self, operation: Operation, seconds: float) -> list[tuple[tuple[Operation, int], float]]:
        """Sizes grow until they are slow. Each gets the same time, and so the quick ones get more runs."""
        tried: list[Timing] = []
        for nbytes in self._sizes(operation):
            tried.append(Timing(operation, nbytes, *self._chain(operation, self._call(operation, nbytes), 1)))
            if nbytes >= 2**21 and tried[-1].seconds > seconds / 80:
                break
        if operation == "send" and (limit := _rate_limit(tried)):
            self._pause_s = min(max(_PAUSE_S, 1.5 * limit[1] / limit[0]), _LONGEST_PAUSE_S)
        return [((operation, t.nbytes), seconds / len(tried) / (t.seconds + self._pause_s)) for t in tried]

    def _lag(self, work_s: float, seconds: float) -> tuple[float, float]:
        """The time of some work on one rank alone, and how much later ranks meet when all do it.

        They slow each other, and the slowest sets the pace.
        """
        repeats = max(1, round(work_s / self._shared(min(self._work(1) for _ in range(5)))[0][0]))
        runs = max(2, round(seconds / 2 / work_s))
        call = self._call("all_reduce", _MEETING_BYTES)
        idle = self._chain("all_reduce", call, min(runs, 10))[0]

        def alone() -> float:
            return self._shared(0 if self._position else self._work(repeats * runs // 2) * 2 / runs)[0][0]

        before, began = alone(), time.perf_counter()
        for _ in range(runs):
            self._work(repeats)
            call(0)
        together = self._shared((time.perf_counter() - began) / runs)[0][0]
        own = (before + alone()) / 2
        return own, together - own - idle

    def _chain(self, operation: Operation, call: Call, runs: int) -> tuple[float, float, float]:
        """Seconds, and CPU seconds in sending and in receiving, for one run."""
        one_way = operation in _ONE_WAY
        runs += runs % 2 if one_way else 0
        paused, cpu, times = 0.0, [0.0, 0.0], []
        self._shared(0.0)
        began = time.perf_counter()
        for run in range(runs):
            # A sender may return before its data has arrived, so the two ends take turns.
            sender = (self._ranks - 1) * (run % 2) if one_way else self._position
            pause_s = self._pause_s * self._random.uniform(0.6, 1.4)
            if sender == self._position:
                before = time.perf_counter()
                time.sleep(pause_s)
                self._work(1)  # ranks that only slept would arrive closer together than those of any script
                paused += time.perf_counter() - before
            before, called = time.process_time(), time.perf_counter()
            call(sender)
            times.append(time.perf_counter() - called)
            cpu[sender != self._position] += time.process_time() - before
        rows = self._shared(time.perf_counter() - began, paused, *cpu)
        _, paused, sending, receiving = (sum(column) for column in zip(*rows, strict=True))
        if one_way:
            seconds = max(row[0] for row in rows) - paused
            return max(seconds / runs, 1e-6), sending / runs, receiving / runs
        # The rank that comes last takes least. The others' wait for it is no cost of the collective: see `_lag`.
        return statistics.fmean(map(min, *self._shared(*times))), sending / runs / self._ranks, 0.0

    def _work(self, repeats: int) -> float:
        began = time.perf_counter()
        for _ in range(repeats):
            torch.mm(self._matrices[0], self._matrices[1], out=self._matrices[2])
        return time.perf_counter() - began

    def _sweep_on_gpu(self, operation: Operation, seconds: float) -> Iterator[Timing]:
        """Sizes double until the next would take longer than all that is left of `seconds`."""
        runs = _QUEUED_ON_GPU
        for nbytes in self._sizes(operation):
            call = self._call(operation, nbytes)
            each_s = statistics.median(self._time_on_gpu(call, runs) for _ in range(_GPU_PASSES))
            yield Timing(operation, nbytes, each_s)
            seconds -= _GPU_PASSES * (runs + 1) * each_s
            runs = max(2, min(runs, int(_LONGEST_QUEUE_S / 2 / each_s)))
            if _GPU_PASSES * (runs + 1) * 2 * each_s > seconds:
                break

    def _time_on_gpu(self, call: Call, runs: int) -> float:
        begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # PyTorch takes longer to issue a small collective than NCCL to run it, so the host gets a head start.
        spin_gpu(_HEAD_START_CYCLES)
        call(0)  # lines the ranks' streams up
        begin.record()
        for _ in range(runs):
            call(0)
        end.record()
        end.synchronize()
        return max(1e-7, *(row[0] for row in self._shared(begin.elapsed_time(end) / 1e3 / runs)))

    def _shared(self, *figures: float) -> list[list[float]]:
        rows = torch.zeros(self._ranks, len(figures), dtype=torch.float64, device=self._device)
        rows[self._position] = torch.tensor(figures, dtype=torch.float64)
        dist.all_reduce(rows, group=self._group)
        shared: list[list[float]] = rows.tolist()
        return shared

    def _call(self, operation: Operation, nbytes: int) -> Call:
        group = self._group
        if self._buffers.shape[1] < nbytes // 4:
            self._buffers = torch.zeros(2, nbytes // 4, device=self._device)
        whole, other = self._buffers[:, : nbytes // 4]
        share = other[: len(whole) // self._ranks]
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        calls: dict[Operation, Call] = {
            "all_reduce": lambda _: dist.all_reduce(whole, group=group),
            "all_gather": lambda _: gather(whole, share, group=group),
            "reduce_scatter": lambda _: scatter(share, whole, group=group),
            "all_to_all": lambda _: dist.all_to_all_single(other, whole, group=group),
            "broadcast": lambda sender: dist.broadcast(whole, group=group, group_src=sender),
            "send": partial(self._between_ends, whole),
            "barrier": lambda _: dist.barrier(group),
        }
        return calls[operation]

    def _between_ends(self, tensor: torch.Tensor, sender: int) -> None:
        receiver = self._ranks - 1 - sender
        if self._position == sender:
            dist.send(tensor, group=self._group, group_dst=receiver)
        elif self._position == receiver:
            dist.recv(tensor, group=self._group, group_src=sender)


def _rate_limit(sends: list[Timing]) -> tuple[float, float] | None:
    """A limiter's burst shows as a line of time against size that passes below the origin."""
    from scipy.stats import theilslopes

    limited = [timing for timing in sends if timing.seconds > max(3 * timing.receiver_cpu_s, 0.003)]
    if len(limited) < 3:
        return None
    slope, intercept, *_ = theilslopes(
        [t.seconds for t in limited], [t.nbytes for t in limited], method="joint"
    )
    saved_s = sends[0].seconds - intercept
    return (1 / slope, saved_s / slope) if slope > 0 and saved_s > 3e-4 else None


def _middle_mean(values: tuple[float, ...]) -> float:
    return statistics.mean(sorted(values)[1:-1] if len(values) > 3 else values)


def _smoothed(timings: list[Timing]) -> list[Timing]:
    """Each is averaged with the line through its neighbours, which leaves latency plus size over rate as it is."""
    smoothed = list(timings)
    for index in range(1, len(timings) - 1):
        low, own, high = timings[index - 1 : index + 2]
        share = (own.nbytes - low.nbytes) / (high.nbytes - low.nbytes)
        figures = zip(low[2:], own[2:], high[2:], strict=True)
        blended = ((middle + first + share * (last - first)) / 2 for first, middle, last in figures)
        smoothed[index] = Timing(own.operation, own.nbytes, *blended)
    return smoothed
