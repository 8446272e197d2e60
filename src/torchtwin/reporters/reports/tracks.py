"""A step as the tracks of a timeline: its phases, the scopes and ops of each thread, and the kernels of each stream."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from torchtwin.ops import Call, family
from torchtwin.redaction.paths import short_paths
from torchtwin.reporters.reports.colours import COLOURS, colour_of
from torchtwin.twin import NONE, Floats, Ints, KernelKind, Phase, Program, Step
from torchtwin.twin.attribution import AFTER_BACKWARD, PHASE_NAMES, phases, scope_names

_TRANSFER, _WAIT = COLOURS.index("orange"), COLOURS.index("pink")
_MOST_DEPTHS = 6
_MOST_LANES = 48
_LONGEST_BLIP = 8
_MOST_TENSORS_LISTED = 6


@dataclass(frozen=True, eq=False)
class Track:
    """Arrays have an entry for each slice, in the order in which they begin."""

    title: str
    noun: str
    """What a search calls its slices. Empty if another track has them too."""
    is_detail: bool
    """Hidden while its rank is folded."""
    start_us: Floats
    end_us: Floats
    colour: Ints
    name: Ints
    names: Callable[[int], str]
    op: Ints
    """NONE for a slice that is no op's."""
    count: Ints
    """How many it stands for."""

    def groups(self, shortest_us: float) -> Ints:
        """Where each run begins of slices that are shorter than this, and as close together."""
        short, bucket = self.end_us - self.start_us < shortest_us, self.start_us // shortest_us
        return np.flatnonzero(np.append(True, ~(short[1:] & short[:-1] & (bucket[1:] == bucket[:-1]))))

    def merged(self, shortest_us: float) -> "Track":
        """Each such run becomes one slice, which looks like the longest in it."""
        firsts, lengths = self.groups(shortest_us), self.end_us - self.start_us
        count = np.diff(np.append(firsts, len(lengths)))
        is_longest = lengths == np.repeat(np.maximum.reduceat(lengths, firsts), count)
        longest = np.maximum.reduceat(np.arange(len(lengths)) * is_longest, firsts)
        return replace(
            self,
            start_us=self.start_us[firsts],
            end_us=np.maximum.reduceat(self.end_us, firsts),
            colour=self.colour[longest],
            name=self.name[longest],
            op=self.op[longest],
            count=count,
        )


def tracks_of(step: Step, *, is_predicted: bool) -> list[Track]:
    """Phases and scopes follow the host where it was recorded, and otherwise the busiest stream."""
    program = step.program
    colours = np.array([COLOURS.index(colour_of(family(call))) for call in program.calls] + [0], np.int64)
    threads, streams = list(_threads(step, colours)), list(_streams(step, colours, is_predicted))
    if is_predicted:
        streams = _with_channels_folded(streams)
    busiest = sorted(streams, key=lambda track: -int((track.colour != _TRANSFER)[track.op != NONE].sum()))[:1]
    spines = threads or busiest
    tracks, nesting, names = list(_phases(program, spines)), _nesting(program), scope_names(program)
    for track in [*threads, *streams]:
        tracks += [*(_scopes(program, nesting, names, track) if track in spines else ()), track]
    return tracks


def op_starts_us(step: Step, *, on_device: bool) -> Floats | None:
    """For each op, a moment that never goes back."""
    if step.host is not None and not on_device:
        starts = np.nan_to_num(step.host.start_us)
    else:
        owned, starts = step.kernels.op != NONE, np.zeros(len(step.program))
        starts[step.kernels.op[owned]] = step.kernels.start_us[owned]
    return np.maximum.accumulate(np.maximum(starts, 0)) if (starts > 0).any() else None


def inputs_of(call: Call) -> str:
    tensors = call.input_tensors
    return ", ".join(map(str, tensors[:_MOST_TENSORS_LISTED])) + ", …" * (len(tensors) > _MOST_TENSORS_LISTED)


def describer(program: Program) -> Callable[[int, int, int], str]:
    """What to say of an op, from its call, scope and source."""

    @cache
    def of_call(call: int) -> str:
        inputs = inputs_of(program.calls[call])
        return f"{program.calls[call].name}({inputs})" if inputs else program.calls[call].name

    holders: list[str | None] = []
    for each, name in zip(program.scopes, scope_names(program), strict=True):
        outer = None if each.parent == NONE else holders[each.parent]
        holders.append(name if each.kind in ("module", "label") else outer)

    files = short_paths({source.file for source in program.sources})

    def describe(call: int, scope: int, source: int) -> str:
        holder = [] if scope == NONE or holders[scope] is None else [f"in {holders[scope]}"]
        line = (
            []
            if source == NONE
            else [f"{files[program.sources[source].file]}:{program.sources[source].line}"]
        )
        return "\n".join([of_call(call), *holder, *line])

    return describe


def _lanes(word: str, lane: Ints, start_us: Floats) -> Iterator[tuple[str, Ints]]:
    """Each lane's title, and its timed rows in the order in which they begin. The emptiest share a last one."""
    rows = np.flatnonzero(np.isfinite(start_us))
    rows = rows[np.argsort(start_us[rows], kind="stable")]
    lane = lane[rows]
    numbers, counts = np.unique(lane, return_counts=True)
    own = np.sort(numbers[np.argsort(-counts, kind="stable")[: _MOST_LANES - (len(numbers) > _MOST_LANES)]])
    for number in own.tolist():
        yield f"{word} {number}", rows[lane == number]
    if len(own) < len(numbers):
        yield f"{len(numbers) - len(own):,} more", rows[~np.isin(lane, own)]


def _threads(step: Step, colours: Ints) -> Iterator[Track]:
    if (host := step.host) is None:
        return
    program, call = step.program, step.program.table.column("call")
    for title, ops in _lanes("thread", program.table.column("thread"), host.start_us):
        start = host.start_us[ops]
        end = start + _lengths(host.duration_us[ops])
        names, ones = (lambda name: program.calls[name].name), np.ones(len(ops), np.int64)
        yield Track(title, "operator", False, start, end, colours[call[ops]], call[ops], names, ops, ones)


def _streams(step: Step, colours: Ints, is_simulated: bool) -> Iterator[Track]:
    kernels = step.kernels
    is_owned, communicates = kernels.op != NONE, kernels.kind == KernelKind.COMMUNICATION
    colour = np.select(
        [communicates & ~is_owned & is_simulated, communicates, kernels.kind >= KernelKind.COPY, ~is_owned],
        [COLOURS.index(name) for name in ("pink", "orange", "yellow", "grey")],
        colours[np.append(step.program.table.column("call"), NONE)[kernels.op]],
    )
    for title, rows in _lanes("stream", kernels.stream, kernels.start_us):
        own, ones = kernels.take(rows), np.ones(len(rows), np.int64)
        end, names = own.start_us + _lengths(own.duration_us), kernels.names.__getitem__
        yield Track(title, "kernel", False, own.start_us, end, colour[rows], own.name, names, own.op, ones)


def _with_channels_folded(streams: list[Track]) -> list[Track]:
    """A simulation gives every channel a stream. Where they are many, one track has all of their transfers."""
    channels = [track for track in streams if np.isin(track.colour, (_TRANSFER, _WAIT)).all()]
    if len(channels) <= 2:
        return streams
    fields = ("start_us", "end_us", "colour", "name", "op", "count")
    columns: dict[str, Any] = {
        name: np.concatenate([getattr(each, name) for each in channels]) for name in fields
    }
    rows = np.argsort(columns["start_us"], kind="stable")
    rows = rows[columns["colour"][rows] == _TRANSFER]
    joined = replace(
        channels[0], title="transfers", **{name: column[rows] for name, column in columns.items()}
    )
    others = [track for track in streams if track not in channels]
    return [*others, joined, *(replace(track, noun="", is_detail=True) for track in channels)]


def _lengths(duration_us: Floats) -> Floats:
    return np.maximum(np.nan_to_num(duration_us, posinf=0), 0)


def _phases(program: Program, spines: list[Track]) -> Iterator[Track]:
    if not spines:
        return
    start, end, op = (
        np.concatenate([getattr(t, name) for t in spines]) for name in ("start_us", "end_us", "op")
    )
    order = np.argsort(start, kind="stable")
    order = order[op[order] != NONE]
    phase = _without_blips(phases(program)[op[order]])
    if len(np.unique(phase)) > 1:
        yield _runs("phase", False, start[order], end[order], phase, PHASE_NAMES.__getitem__)


def _without_blips(phase: Ints) -> Ints:
    """A few ops of no known phase, as in a gradient's hook, do not end a backward pass."""
    firsts = np.flatnonzero(np.diff(phase, prepend=NONE))
    of_run, count = phase[firsts], np.diff(firsts, append=len(phase))
    is_between = (of_run[:-2] == Phase.BACKWARD) & (of_run[2:] == Phase.BACKWARD)
    is_unknown = np.isin(of_run[1:-1], (Phase.FORWARD, AFTER_BACKWARD))
    of_run[1:-1][is_between & is_unknown & (count[1:-1] <= _LONGEST_BLIP)] = Phase.BACKWARD
    return np.repeat(of_run, count)


def _nesting(program: Program) -> Ints:
    """For each scope, and last for none, the scopes that are drawn around it at each depth."""
    unnested = (NONE,) * _MOST_DEPTHS
    chains: list[tuple[int, ...]] = []
    for number, scope in enumerate(program.scopes):
        outer = () if scope.parent == NONE else chains[scope.parent]
        chains.append(outer if scope.kind == "operator" else (*outer, number)[:_MOST_DEPTHS])
    return np.array([chain + unnested[len(chain) :] for chain in chains] + [unnested], np.int64)


def _scopes(program: Program, nesting: Ints, names: list[str], track: Track) -> Iterator[Track]:
    """A scope lasts from its first op to the last that follows without a break."""
    owned = track.op != NONE
    for depth, around in enumerate(nesting[program.table.column("scope")[track.op[owned]]].T):
        if (around != NONE).any():
            start, end = track.start_us[owned], track.end_us[owned]
            yield _runs("" if depth else "scopes", True, start, end, around, names.__getitem__)


def _runs(
    title: str, is_detail: bool, start: Floats, end: Floats, key: Ints, names: Callable[[int], str]
) -> Track:
    firsts = np.flatnonzero(np.append(True, key[1:] != key[:-1]))
    ends, named = np.maximum.reduceat(end, firsts), key[firsts] != NONE
    firsts, ones = firsts[named], np.ones(named.sum(), np.int64)
    colour = ones * COLOURS.index("scope")
    return Track(
        title, "scope", is_detail, start[firsts], ends[named], colour, key[firsts], names, ones * NONE, ones
    )
