"""EnergAIzer's measurements: whole passes with their power, and idle power and voltage at each clock."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from benchmarks.estimation.fitting.tables import read_rows
from torchtwin.estimator import for_cuda, price
from torchtwin.estimator.host import launch_counts
from torchtwin.estimator.kernels.prices import KernelTable, Prices
from torchtwin.formats.inputs import read_inputs
from torchtwin.hardware.gpus import catalog
from torchtwin.hardware.gpus.target import ClockCurve, Gpu
from torchtwin.ops.kernels import KernelShape
from torchtwin.twin import Floats, Ints, Twin

_SET_WEIGHT = 6.0
_CURVE_POINTS = 16


@dataclass(frozen=True, eq=False)
class Run:
    set: str
    board: str
    family: str
    clock_set_mhz: float
    clock_mhz: float
    """The mean that it ran at, which is lower than was set if it throttled."""
    time_us: float
    power_w: float
    twin: Twin
    ported: Twin


@dataclass(frozen=True, eq=False)
class RunSet:
    """Whole passes of models on one stream, each at a known clock and waited for at its end."""

    board: str
    source: str
    kernels: Sequence[Sequence[KernelShape]]
    clock_mhz: Floats
    item: Ints
    """A row for each run: what each of its ops launches, padded with an item that has no kernels."""
    launches: Floats
    """Shaped like `item`: the operators that the host issues."""
    time_us: Floats
    power_w: Floats
    weight: Floats
    special: bool = False

    @cached_property
    def _table(self) -> KernelTable:
        return KernelTable.of(self.kernels)

    @cached_property
    def _kernel_clocks(self) -> Floats:
        """No two runs share an item."""
        clocks = np.zeros(self._table.items)
        clocks[self.item] = self.clock_mhz[:, None]
        return clocks[self._table.owner]

    def predict(self, gpu: Gpu) -> tuple[Floats, Floats]:
        """The timeline of a single stream, for all runs at once."""
        costs = Prices.from_table(self._table, gpu).at(self._kernel_clocks)
        device = (costs.time_us + costs.launches * gpu.tuning.op_list_gap_us)[self.item]
        queued = np.cumsum(device, axis=1)
        waited = (np.cumsum(self.launches, axis=1) * gpu.tuning.host_us - queued + device).max(axis=1)
        time = queued[:, -1] + waited
        return time, gpu.curve.idle_at(self.clock_mhz) + costs.dynamic_uj[self.item].sum(axis=1) / time


def read_runs(folder: Path) -> list[Run]:
    runs, lists = [], {}
    for row in read_rows(folder / "runs_with_power.csv"):
        if (name := row["oplist"]) not in lists:
            twin = read_inputs(folder / name)
            lists[name] = (twin, for_cuda(twin, twin.rank().typical_step))
        clocks = float(row["clock_set_mhz"]), float(row["clock_avg_mhz"])
        measured = float(row["latency_ms"]) * 1000, float(row["power_w"])
        runs.append(
            Run(row["set"], catalog.board_name(row["gpu"]), row["family"], *clocks, *measured, *lists[name])
        )
    return runs


def run_set(runs: Sequence[Run], gpu: Gpu) -> RunSet:
    """The runs of one board."""
    kernels: list[list[KernelShape]] = [[]]
    item = np.zeros((len(runs), max(len(run.twin.rank().typical_step.program) for run in runs)), np.int64)
    launches = np.zeros(item.shape)
    for row, run in enumerate(runs):
        priced = price(run.ported, gpu)
        own, issued = priced.item, launch_counts(priced.step.program, priced.on_gpu)
        item[row, : len(own)], launches[row, : len(own)] = own + len(kernels), issued
        kernels += priced.kernels
    clocks, times, powers = np.array([(run.clock_mhz, run.time_us, run.power_w) for run in runs]).T
    # A clock sweep repeats a few shapes many times, and must not outvote the other runs.
    sizes = {name: sum(run.set == name for run in runs) for name in {run.set for run in runs}}
    weight = np.array([_SET_WEIGHT / len(sizes) / sizes[run.set] for run in runs])
    return RunSet(gpu.name, "EnergAIzer", kernels, clocks, item, launches, times, powers, weight)


def read_curves(folder: Path) -> dict[str, ClockCurve]:
    """A voltage that was not logged follows from idle power, as it does on the boards where it was."""
    points = defaultdict(list)
    for row in read_rows(folder / "idle_power_voltage.csv"):
        point = (float(row["clock_mhz"]), float(row["idle_power_w"]), float(row["voltage_mv"] or "nan"))
        points[catalog.board_name(row["gpu"])].append(point)
    tables = {board: np.array(sorted(rows)).T for board, rows in points.items()}
    logged = [
        (idle / idle.min(), volts / volts.min())
        for _, idle, volts in tables.values()
        if not np.isnan(volts).any()
    ]
    rising = np.concatenate([np.log([idle, volts])[:, volts > 1.02] for idle, volts in logged], axis=1)
    line = np.polyfit(rising[0], rising[1], deg=1)
    curves = {}
    for board, (clock, idle, volts) in tables.items():
        idle = np.minimum.accumulate(idle[::-1])[
            ::-1
        ]  # A reading taken before the GPU had settled is too high.
        voltage = (
            np.exp(np.polyval(line, np.log(idle / idle[0]))) if np.isnan(volts).any() else volts / volts[0]
        )
        clocks = np.append(clock[0], np.linspace(clock[-1] / 2, clock[-1], _CURVE_POINTS - 1))
        columns = (
            clocks.round(),
            np.interp(clocks, clock, idle).round(1),
            np.interp(clocks, clock, voltage).clip(1).round(3),
        )
        curves[board] = ClockCurve(*(tuple(column.tolist()) for column in columns))
    return curves
