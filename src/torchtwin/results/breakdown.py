"""Splitting a step's time, FLOPs and bytes by phase, operator, module and label."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from torchtwin.ops import flops, moved_bytes
from torchtwin.results.show import Share
from torchtwin.results.uncounted import NEGLIGIBLE, uncounted_in
from torchtwin.twin import NONE, Floats, Interned, Ints, Program, Scope, ScopeKind, Step, Twin
from torchtwin.twin.attribution import PHASE_NAMES, owners, phases, scope_names


def has_shapes(program: Program) -> bool:
    return any(call.arguments_known and call.input_tensors + call.output_tensors for call in program.calls)


class Breakdown:
    """Counts, times, FLOPs and bytes, and the FLOPs that may be left out, as a row for each op."""

    def __init__(self, twin: Twin, step: Step, *, is_measured: bool = True) -> None:
        self.uncounted = uncounted_in(twin, step if is_measured else Step(step.program))
        self._program = program = step.program
        times = _with_shared_times(step).op_times_us()
        self._is_timed, self._most_ms = times is not None, _longest_part_ms(step)
        work = [(1, 0, flops(call), moved_bytes(call), 0) for call in program.calls]
        counted = list(zip(work, program.call_counts.tolist(), strict=True))
        # Summed as integers, which stay exact.
        self.min_flops: int = sum(row[2] * count for row, count in counted)
        self.moved_bytes: int | None = sum(row[3] * count for row, count in counted)
        if not (self.min_flops or has_shapes(program)):
            self.moved_bytes = None
        is_unknown = self.moved_bytes is None or self.uncounted.matters_beside(self.min_flops)
        self.flops = None if is_unknown else self.min_flops
        self._rows = np.array(work, np.float64).reshape(-1, 5)[program.table.column("call")]
        self._rows[:, 4] = self.uncounted.by_op
        if times is not None:
            self._rows[:, 1] = np.nan_to_num(times) / 1000

    @cached_property
    def shares(self) -> dict[str, list[Share]]:
        """By operator, module, phase and label."""
        names = [call.name for call in self._program.calls]
        call_of, phase_of = self._program.table.column("call"), phases(self._program)
        return {
            "operator": self._ranked(names, _summed(call_of, self._rows, len(names))),
            "module": self._by_module(),
            "phase": self._shares(PHASE_NAMES, _summed(phase_of, self._rows, len(PHASE_NAMES))),
            "label": self._by_label(),
        }

    def _by_module(self) -> list[Share]:
        """An op counts for each module that it ran inside, and for those above them by path."""
        scopes, names = self._program.scopes, scope_names(self._program)
        known = {name for name, scope in zip(names, scopes, strict=True) if scope.kind == "module"}
        chains, chain_of = Interned[tuple[str, ...]]([()]), [0] * (len(scopes) + 1)

        @cache
        def entered(outer: int, name: str) -> int:
            paths = (*chains.values[outer], *(each for each in owners(name) if each in known), name)
            return chains.number(tuple(dict.fromkeys(paths)))

        for number, scope in enumerate(scopes):
            outer = chain_of[scope.parent]
            chain_of[number] = entered(outer, names[number]) if scope.kind == "module" else outer
        keys = np.array(chain_of, np.int64)[self._program.table.column("scope")]
        totals = _summed(keys, self._rows, len(chains.values))
        lengths = list(map(len, chains.values))
        return self._ranked(
            [name for chain in chains.values for name in chain], totals.repeat(lengths, axis=0)
        )

    def _by_label(self) -> list[Share]:
        """Each with the scopes inside it."""
        scopes, keys = self._program.scopes, self._program.table.column("scope")
        if not (chosen := _outermost(scopes, "label")):
            return []
        parents = [scope.parent for scope in scopes]
        columns = _summed(keys % (len(scopes) + 1), self._rows, len(scopes) + 1).T.tolist()
        for column in columns:
            for index in reversed(range(len(parents))):
                column[parents[index]] += column[index]
        return self._ranked([scopes[index].name for index in chosen], np.array(columns, np.float64).T[chosen])

    def _ranked(self, names: list[str], totals: Floats) -> list[Share]:
        distinct = Interned[str]()
        keys = np.array([distinct.number(name) for name in names], np.int64)
        totals = _summed(keys, totals, len(distinct.values))
        order = np.lexsort(-totals.T[3:0:-1])  # by time, then FLOPs, then bytes
        return self._shares([distinct.values[index] for index in order.tolist()], totals[order])

    def _shares(self, names: Sequence[str], totals: Floats) -> list[Share]:
        timed, counted = self._is_timed, self.moved_bytes is not None
        return [
            Share(
                name,
                int(count),
                min(time_ms, self._most_ms) if timed else None,
                int(done) if counted and uncounted <= NEGLIGIBLE * done else None,
                int(moved) if counted else None,
            )
            for name, count, time_ms, done, moved, uncounted in zip(names, *totals.T.tolist(), strict=True)
            if count
        ]


def _with_shared_times(step: Step) -> Step:
    if not len(kernels := step.kernels):
        return step
    return replace(step, kernels=replace(kernels, duration_us=kernels.duration_us * step.device_shares()))


def _longest_part_ms(step: Step) -> float:
    """Copies and communication run beside the computing, so the times of a part's kernels may add up to more."""
    return min(step.kernels.busy_us / 1000, step.step_ms or np.inf) if len(step.kernels) else np.inf


def _summed(keys: Ints, rows: Floats, size: int) -> Floats:
    return np.array([np.bincount(keys, values, size) for values in rows.T], np.float64).T


def _outermost(scopes: Sequence[Scope], kind: ScopeKind) -> list[int]:
    """A scope inside another of the same name, as in recursion, is already counted in that one."""
    named = [index for index, scope in enumerate(scopes) if scope.kind == kind]
    if len({scopes[index].name for index in named}) == len(named):
        return named
    children: dict[int, list[int]] = {}
    for index, scope in enumerate(scopes):
        children.setdefault(scope.parent, []).append(index)
    chosen, open_names, to_do = [], Counter[str](), [(index, 1) for index in children[NONE]]
    while to_do:
        index, change = to_do.pop()
        if scopes[index].kind == kind:
            if change > 0 and not open_names[scopes[index].name]:
                chosen.append(index)
            open_names[scopes[index].name] += change
        if change > 0:
            to_do += [(index, -1), *((child, 1) for child in children.get(index, ()))]
    return sorted(chosen)


def outside_operators(step: Step) -> list[Share]:
    """Profiled work that no operator stands for, longest first."""
    unseen = sorted(_with_shared_times(step).unseen_work(), key=lambda each: -each.time_us)
    most_ms = _longest_part_ms(step)
    return [Share(each.name, each.count, min(each.time_us / 1000, most_ms), None, None) for each in unseen]
