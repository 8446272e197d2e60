"""Matching the ops of a recorded step with the operators that the profiler saw in another."""

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence

from torchtwin.torch_private.operators import NOT_WORK, is_composite, is_registered
from torchtwin.torch_private.profiler import HostEvent

_ANCHOR = 3
"""How many ops in a row must agree before two sequences count as back in step."""
_OTHER_FORMS = {
    "aten::_index_put_impl_": "aten::index_put",
    "aten::_reshape_alias": "aten::view",
    "aten::new_zeros": "aten::zeros",
}


def is_operator(event: HostEvent) -> bool:
    return is_registered(event.name, event.overload) and not event.name.startswith(("profiler::", "prim::"))


def operators_among(events: Sequence[HostEvent]) -> Iterator[HostEvent]:
    """The events at the level that a dispatch mode sees."""
    for event in events:
        if not is_operator(event) or is_composite(event.name, event.overload) or _calls_itself(event, event):
            yield from operators_among(event.children)
        elif event.name not in NOT_WORK and not event.name.endswith("::wait_tensor"):
            yield event


def match_key(name: str) -> str:
    """Under a mode, PyTorch takes another form of some operators, mostly out of place. They still match."""
    return _OTHER_FORMS.get(name, name).removesuffix("_")


def align(left: Sequence[Hashable], right: Sequence[Hashable]) -> list[tuple[int, int]]:
    """Pairs of positions that hold the same, in order. Linear when the two are nearly alike."""
    places: dict[tuple[Hashable, ...], list[int]] = {}
    pairs: list[tuple[int, int]] = []
    i = j = 0
    while i < len(left) and j < len(right):
        if left[i] == right[j]:
            pairs.append((i, j))
            i, j = i + 1, j + 1
            continue
        if not places:
            for start in range(len(right)):
                places.setdefault(tuple(right[start : start + _ANCHOR]), []).append(start)
        resume = _nearest_agreement(left, i, j, places) or (len(left), len(right))
        pairs += _loose_pairs(left, range(i, resume[0]), right, range(j, resume[1]))
        i, j = resume
    return pairs


def _nearest_agreement(
    left: Sequence[Hashable], i: int, j: int, places: dict[tuple[Hashable, ...], list[int]]
) -> tuple[int, int] | None:
    best: tuple[int, int] | None = None
    for start in range(i, len(left)):
        if best and start + j >= sum(best):
            break
        candidates = places.get(tuple(left[start : start + _ANCHOR]), [])
        first = bisect_left(candidates, j)
        if first < len(candidates) and (best is None or start + candidates[first] < sum(best)):
            best = (start, candidates[first])
    return best


def _loose_pairs(
    left: Sequence[Hashable], rows: range, right: Sequence[Hashable], columns: range
) -> Iterator[tuple[int, int]]:
    """Single matches between two stretches that have no anchor in common."""
    start = columns.start
    for i in rows:
        for j in range(start, min(start + 16, columns.stop)):
            if left[i] == right[j]:
                yield i, j
                start = j + 1
                break


def _calls_itself(outer: HostEvent, event: HostEvent) -> bool:
    """Autocast and tensor subclasses wrap an operator in an event of the same name."""
    return any(
        (child.name, child.overload) == (outer.name, outer.overload)
        or (not is_operator(child) and _calls_itself(outer, child))
        for child in event.children
    )
