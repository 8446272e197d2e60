"""Joining an execution trace's tensors to a profiler trace's times and kernels."""

from bisect import bisect_left
from collections import defaultdict
from operator import attrgetter

from torchtwin.errors import InputError, Notice
from torchtwin.formats.traces.events import Node, Signature, Trace
from torchtwin.formats.traces.names import Role
from torchtwin.formats.traces.node_arguments import NodeSignature
from torchtwin.twin import Interned

Pairs = list[tuple[Node, Node]]

_ANCHOR = 6
_SEARCHED = 2000
_THREADS_TRIED = 32


def link(recorded: Trace, profiled: Trace) -> Trace:
    """The profiler trace, with the execution trace's arguments on the events that both have."""
    nodes = [node for node in recorded.nodes if node.signature.role < Role.LAUNCH]
    events = [
        node
        for node in profiled.nodes
        if node.signature.role < Role.LAUNCH and node.signature.role is not Role.MODULE
    ]
    pairs = _by_record_id(nodes, events) or _by_order(nodes, events)
    if not pairs or len(pairs) < min(len(nodes), len(events)) / 2:
        raise InputError(
            f"{recorded.name} and {profiled.name} are not of the same run: only {len(pairs):,} of "
            f"{len(nodes):,} nodes match. Give the two files that one profiler wrote, or one of them alone."
        )
    if all(event.start.is_integer() for _, event in pairs):
        _take_parents(pairs)
    refined: dict[tuple[Signature, Signature], Signature] = {}
    for node, event in pairs:
        key = (node.signature, event.signature)
        if key not in refined and isinstance(node.signature, NodeSignature):
            refined[key] = node.signature.refined_by(event.signature)
        if node.signature.role is not Role.STEP:
            event.signature, event.tensors = refined[key], node.tensors
    profiled.window = (min(event.start for _, event in pairs), max(event.end for _, event in pairs))
    profiled.origin, profiled.observed = "linked_traces", True
    profiled.groups = recorded.groups | profiled.groups
    profiled.world_size = profiled.world_size or recorded.world_size
    profiled.notes += recorded.notes
    if len(pairs) < 0.98 * len(nodes):
        profiled.notes.append(
            Notice(
                "partly-linked",
                f"{profiled.name} covers {len(pairs):,} of the {len(nodes):,} nodes of {recorded.name}. "
                "Give the execution trace alone to use the rest.",
            )
        )
    return profiled


def _name(node: Node) -> str:
    return "step" if node.signature.role is Role.STEP else node.signature.name


def _by_record_id(nodes: list[Node], events: list[Node]) -> Pairs:
    by_id = {event.key: event for event in events if event.key}
    pairs = [(node, by_id[node.key]) for node in nodes if node.key in by_id]
    # The two files escape a label's odd characters differently.
    agreeing = [
        pair
        for pair in pairs
        if _name(pair[0]) == _name(pair[1]) or pair[0].signature.role is pair[1].signature.role is Role.LABEL
    ]
    enough = len(agreeing) >= max(0.9 * len(pairs), min(len(nodes), len(events)) / 2)
    return agreeing if enough else []


def _by_order(nodes: list[Node], events: list[Node]) -> Pairs:
    """Older files share no id, but each thread ran the same names in the same order."""
    shared = {_name(node) for node in nodes} & {_name(event) for event in events}
    letters = Interned[str](sorted(shared)[:0xD000])

    def spelled(items: list[Node]) -> list[tuple[list[Node], str]]:
        threads: defaultdict[int | str, list[Node]] = defaultdict(list)
        for item in items:
            if _name(item) in shared:
                threads[item.thread].append(item)
        return [
            (own, "".join(chr(letters.number(_name(item)) % 0xD000) for item in own))
            for own in threads.values()
        ]

    candidates, pairs = spelled(events), Pairs()
    since = float("-inf")
    for own, text in spelled(nodes):
        attempts = []
        # Both files list their threads in the order in which they began, so the partner is among the first.
        for theirs, their_text in candidates[:_THREADS_TRIED]:
            first = bisect_left(theirs, since, key=attrgetter("start"))
            attempts.append([(own[mine], theirs[other]) for mine, other in _align(text, their_text, first)])
        best = max(range(len(attempts)), key=lambda at: len(attempts[at]), default=None)
        if best is not None and attempts[best]:
            since = min(attempts[best][0][1].start, since if pairs else float("inf"))
            pairs += attempts[best]
            del candidates[best]
    return pairs


def _align(text: str, other: str, first: int) -> list[tuple[int, int]]:
    """Positions that match, from the longest stretch that both have, skipping what only one has."""
    mine, theirs = _first_match(text, other, first)
    matches: list[tuple[int, int]] = []
    while 0 <= theirs < len(other) and mine < len(text):
        if text[mine] == other[theirs]:
            matches.append((mine, theirs))
            mine, theirs = mine + 1, theirs + 1
            continue
        best = None
        for skip in range(min(_SEARCHED, len(text) - mine)):
            limit = _SEARCHED if best is None else sum(best) - skip
            if limit <= 0:
                break
            at = other.find(text[mine + skip : mine + skip + _ANCHOR], theirs, theirs + limit + _ANCHOR - 1)
            best = (skip, at - theirs) if at >= 0 else best
        if best is None:
            break
        mine, theirs = mine + best[0], theirs + best[1]
    return matches


def _first_match(text: str, other: str, first: int) -> tuple[int, int]:
    length = min(len(text), len(other) - first)
    while length > 0:
        if (at := other.find(text[:length], first)) >= 0:
            return 0, at
        if (at := text.find(other[first : first + length])) >= 0:
            return at, first
        length //= 2
    return 0, first


def _take_parents(pairs: Pairs) -> None:
    """With times in whole microseconds, only the execution trace knows what ran inside what."""
    events = dict(pairs)
    linked = set(events.values())
    for node, event in pairs:
        if node.parent in events and (event.parent is None or event.parent in linked):
            parent = events[node.parent]
            if parent.thread == event.thread and (parent.start, parent.order) < (event.start, event.order):
                event.parent = parent
        elif node.parent is None:
            while event.parent in linked:
                event.parent = event.parent.parent
