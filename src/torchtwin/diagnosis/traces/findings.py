"""The waits, the copies and the slow loader of one recorded step."""

from collections.abc import Callable
from functools import partial

import numpy as np

from torchtwin.diagnosis.rules import all_rules, times
from torchtwin.diagnosis.rules.slow_loader import LEAST_SHARE
from torchtwin.diagnosis.traces.idleness import Activity, loading_spans, op_ends
from torchtwin.diagnosis.traces.quotes import Quotes
from torchtwin.diagnosis.traffic import cause_of_wait, direction_of, on_device
from torchtwin.ops import Wait, calls, makes_host_wait, operator_of
from torchtwin.results import DiagnoseResult
from torchtwin.results.diagnose import Breakdown, Finding, GpuView
from torchtwin.twin import NONE, Floats, Ints, Phase, Step, Twin

_SYNCS = {each.name for each in (calls.SYNCHRONIZE_STREAM, calls.SYNCHRONIZE_DEVICE, calls.SYNCHRONIZE_EVENT)}
_MANY_READS = 16
_RULES = (
    None, "forced-sync", "branch-on-tensor", "host-index", "data-dependent-shape", "scalar-readback",
    "blocking-upload",
)  # fmt: skip


def examine(twin: Twin, step: Step, quotes: Quotes) -> DiagnoseResult:
    examined = _Examined(step, quotes, shows_waits=twin.origin != "capture" and bool(len(step.kernels)))
    findings = sorted(examined.findings(), key=lambda finding: -(finding.cost_ms or 0))
    return DiagnoseResult(
        findings=findings,
        step_ms=step.step_ms,
        provenance=None if step.step_ms is None else "measured",
        breakdown=examined.breakdown(),
        gpu_view=examined.gpu_view(twin.environment.device_name),
    )


class _Examined:
    """A profiler's trace lists each wait after its cause. In any other input, the operator itself tells."""

    def __init__(self, step: Step, quotes: Quotes, *, shows_waits: bool) -> None:
        self._step, self._quotes, program = step, quotes, step.program
        self._calls, self._sources, self._phases = map(program.table.column, ("call", "source", "phase"))
        self._activity, self._loading = Activity(step), loading_spans(step)
        self._timed_gpu = bool(len(step.kernels))
        self._has_gpu = self._timed_gpu or any(map(on_device, program.calls))
        self._loading_us = self._loading.total_us
        if self._timed_gpu:
            idle_us = self._activity.idle.between(self._loading.starts, self._loading.ends).sum()
            self._loading_us = float(idle_us) * self._activity.real_share
        self._directions = self._of_each_op(direction_of)
        if self._timed_gpu:
            launched = step.kernels.op != NONE
            ways = np.bincount(step.kernels.op[launched], self._activity.crossing[launched], len(self._calls))
            self._directions = np.sign(ways).astype(int)
        self._waits, self._blamed, self._rules = self._find_waits(shows_waits)

    def findings(self) -> list[Finding]:
        kinds = self._rules * (len(self._step.program.sources) + 1) + self._sources[self._blamed] + 1
        _, firsts, which, counts = np.unique(
            kinds, return_index=True, return_inverse=True, return_counts=True
        )
        costs = self._costs_us()
        totals = [None] * len(firsts) if costs is None else (np.bincount(which, costs) / 1000).tolist()
        found = [
            self._of_waits(first, count, cost_ms)
            for first, count, cost_ms in zip(firsts.tolist(), counts.tolist(), totals, strict=True)
            if self._has_gpu or count >= _MANY_READS
        ]
        if self._step.step_ms and self._loading_us / 1000 >= LEAST_SHARE * self._step.step_ms:
            who = "the GPU stands idle" if self._timed_gpu else "the step waits"
            op, evidence = (
                int(np.argmax(self._phases == Phase.LOADING)),
                f"{who} while the loader makes its batch",
            )
            found.append(self._finding("slow-loader", op, self._loading_us / 1000, evidence))
        return [finding for finding in found if finding]

    def breakdown(self) -> Breakdown | None:
        step = self._step
        if not step.step_ms or (step.host is None and not self._timed_gpu):
            return None
        busy_us = self._activity.busy_us
        if not self._timed_gpu and step.host is not None:
            busy_us = float(np.nansum(step.host.duration_us[self._phases != Phase.LOADING]))
        loading_ms = min(self._loading_us / 1000, step.step_ms)
        compute_ms = min(busy_us / 1000, step.step_ms - loading_ms)
        left_ms = step.step_ms - loading_ms - compute_ms
        copies_ms = min(self._copies_ms(), left_ms)
        return Breakdown(loading_ms, left_ms - copies_ms, copies_ms, compute_ms)

    def gpu_view(self, name: str | None) -> GpuView | None:
        if not self._timed_gpu:
            return None
        up, down = (int((self._activity.crossing == way).sum()) for way in (1, -1))
        return GpuView(name, "measured", len(self._waits), up, down, self._copies_ms(), self._step.step_ms)

    def _copies_ms(self) -> float:
        return float(self._step.kernels.duration_us[self._activity.crossing != 0].sum()) / 1000

    def _of_each_op(self, question: Callable[[calls.Call], int]) -> Ints:
        return np.array([question(call) for call in self._step.program.calls], int)[self._calls]

    def _find_waits(self, shows_waits: bool) -> tuple[Ints, Ints, Ints]:
        """The ops that wait; the op that is to blame for each; and its rule, as a place in `_RULES`."""
        by_direction = [self._of_each_op(partial(_rule_number, way)) for way in (0, 1, -1)]
        causes = np.array(by_direction)[self._directions, np.arange(len(self._calls))]
        syncs = self._of_each_op(lambda call: call.name in _SYNCS) > 0
        if shows_waits:
            syncs[-1:] = False  # The last is the profiler's own.
            waits = np.flatnonzero(syncs)
            on_stream = self._of_each_op(lambda call: call.name == calls.SYNCHRONIZE_STREAM.name)[waits] > 0
            blamed = waits - (on_stream & (waits > 0) & (causes[waits - 1] > 0))
        elif self._has_gpu:
            implied = self._of_each_op(lambda call: makes_host_wait(call) and on_device(call)) > 0
            waits = blamed = np.flatnonzero(syncs | (implied & (causes > 0)))
        else:
            reads = self._of_each_op(lambda call: operator_of(call).waits_for is Wait.VALUE) > 0
            waits = blamed = np.flatnonzero(reads & (self._phases != Phase.OPTIMIZER))
        return waits, blamed, np.where(syncs[blamed], _RULES.index("forced-sync"), causes[blamed])

    def _costs_us(self) -> Floats | None:
        host, waits = self._step.host, self._waits
        if host is None:
            return None
        if not self._timed_gpu:
            return np.asarray(np.nan_to_num(host.duration_us[waits]) + np.nan_to_num(host.gap_us[waits]))
        ends = op_ends(self._step)
        resumed = np.maximum(np.nan_to_num(np.append(host.start_us[1:], 0)), ends)
        return self._activity.idle_after(ends[waits], resumed[waits], self._loading)

    def _of_waits(self, first: int, count: int, cost_ms: float | None) -> Finding | None:
        op, rule = int(self._blamed[first]), _RULES[self._rules[first]] or ""
        if (
            rule == "scalar-readback"
            and count >= _MANY_READS
            and (self._sources[op] != NONE or not self._has_gpu)
        ):
            rule = "elementwise-read"
        what = "makes the host wait" if self._has_gpu else "reads one value"
        idles = ", and the GPU then stands idle" if self._timed_gpu and cost_ms else ""
        name = self._step.program.calls[self._calls[op]].name
        return self._finding(rule, op, cost_ms, f"{name} {what}{times(count)}{idles}")

    def _finding(self, rule: str, op: int, cost_ms: float | None, evidence: str) -> Finding | None:
        source = None if self._sources[op] == NONE else self._step.program.sources[self._sources[op]]
        if source and self._quotes.ignores(source, rule):
            return None
        return Finding(
            rule=rule,
            file=source.file if source else None,
            line=source.line if source else None,
            cost_ms=cost_ms,
            fixable=False,
            provenance=None if cost_ms is None else "measured",
            code=self._quotes.code(source) if source else None,
            evidence=evidence,
            fix=all_rules()[rule].advice,
        )


def _rule_number(direction: int, call: calls.Call) -> int:
    return _RULES.index(cause_of_wait(call, direction))
