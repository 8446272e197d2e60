"""When a step's GPU had nothing to do, and when its host was in the loader."""

import numpy as np

from torchtwin.twin import Floats, Ints, KernelKind, Phase, Step


class Spans:
    """In order, and apart from each other."""

    def __init__(self, starts: Floats, ends: Floats) -> None:
        self.starts, self.ends = starts, np.maximum(ends, starts)
        self._passed = np.append(0, np.cumsum(self.ends - self.starts))
        self.total_us = float(self._passed[-1])

    def between(self, starts: Floats, ends: Floats) -> Floats:
        """How much of each of these stretches they cover."""
        return np.asarray(self._until(ends) - self._until(starts)).clip(0)

    def _until(self, times: Floats) -> Floats:
        begun = np.searchsorted(self.starts, times)
        return np.asarray(self._passed[begun] - (np.append(-np.inf, self.ends)[begun] - times).clip(0))


class Activity:
    def __init__(self, step: Step) -> None:
        kernels, step_us = step.kernels, (step.step_ms or 0) * 1000
        ways = np.array([("HtoD" in name) - ("DtoH" in name) for name in kernels.names], int)
        self.crossing: Ints = ways[kernels.name]
        """For each kernel: 1 for an upload, -1 for a download."""
        works = (self.crossing == 0) & (kernels.kind != KernelKind.MEMSET)
        order = np.argsort(kernels.start_us[works])
        starts = kernels.start_us[works][order]
        ends = np.append(0, np.maximum.accumulate((kernels.start_us + kernels.duration_us)[works][order]))
        self.busy_us = Spans(np.maximum(starts, ends[:-1]), ends[1:]).total_us
        end_us = max(step_us, 0 if step.host is None else float(op_ends(step).max(initial=0)))
        ends[0] = max(
            ends[-1] - end_us, 0
        )  # The step before ran into this one as far as this does into the next.
        self.idle = Spans(np.maximum.accumulate(ends), np.append(starts, end_us))
        # A capture's profiled step is slower than its real one.
        room = max(step_us - self.busy_us, 0) if step_us else np.inf
        self.real_share = min(room / (self.idle.total_us or 1), 1)
        """Of the idle time that the profile shows."""

    def idle_after(self, ends: Floats, resumed: Floats, loading: Spans) -> Floats:
        """For each wait. An idle spell is shared among the waits in it, less what the loader accounts for."""
        spell = np.searchsorted(self.idle.ends[:-1], resumed)
        spells, first, which, waits = np.unique(
            spell, return_index=True, return_inverse=True, return_counts=True
        )
        starts, stops = np.maximum(self.idle.starts[spells], ends[first]), self.idle.ends[spells]
        lengths = (stops - starts - loading.between(starts, stops)).clip(0)
        return np.asarray((lengths / waits)[which] * self.real_share)


def op_ends(step: Step) -> Floats:
    assert step.host is not None
    return np.asarray(
        np.maximum.accumulate(np.nan_to_num(step.host.start_us + np.nan_to_num(step.host.duration_us)))
    )


def loading_spans(step: Step) -> Spans:
    """Each begins where the last op before it ended, as it may begin with Python."""
    if step.host is None:
        return Spans(np.zeros(0), np.zeros(0))
    inside = np.concatenate([[0], step.program.table.column("phase") == Phase.LOADING, [0]]).astype(int)
    ends, edges = np.append(0, op_ends(step)), np.diff(inside)
    return Spans(ends[np.flatnonzero(edges == 1)], ends[np.flatnonzero(edges == -1)])
