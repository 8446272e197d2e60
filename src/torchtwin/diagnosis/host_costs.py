"""Sharing the host's profile out among the findings, so that no time is counted twice."""

import ast
from collections import defaultdict
from collections.abc import Collection
from itertools import groupby

from msgspec.structs import replace

from torchtwin.diagnosis.candidates import Candidate
from torchtwin.diagnosis.protocol import LOADER, Frame, Profile
from torchtwin.diagnosis.rules import HostCost
from torchtwin.diagnosis.source.files import file_of
from torchtwin.diagnosis.source.syntax import lines_of, loops_around
from torchtwin.results.diagnose import Breakdown

Lines = Collection[tuple[str, int]]


def scaled(profile: Profile, step_ms: float) -> Profile:
    """To the length of a step that nothing was tracing. A host may be done long before its GPU."""
    scale = step_ms / (sum(frame.own_ms for frame in profile.frames) or 1)
    scale = min(scale, 1) if profile.on_gpu else scale
    frames = [replace(f, own_ms=f.own_ms * scale, backward_ms=f.backward_ms * scale) for f in profile.frames]
    return replace(profile, frames=frames, before_model_ms=profile.before_model_ms * scale)


def breakdown(profile: Profile, step_ms: float, estimated_transfers_ms: float) -> Breakdown:
    """What the host does while a GPU computes is hidden, and is not counted."""
    frames = profile.frames
    in_loaders = _with_callees(frames, {place for place, frame in enumerate(frames) if frame.file == LOADER})
    loading = max(sum(frames[place].own_ms for place in in_loaders), profile.before_model_ms)
    on_host = max(min(profile.operators_share * step_ms, step_ms - loading), 0)
    compute = min(profile.kernels_ms, step_ms) if profile.on_gpu else on_host
    copies = min(profile.copies_ms, step_ms - compute)
    loading = min(loading, step_ms - compute - copies)
    return Breakdown(loading, step_ms - loading - copies - compute, copies + estimated_transfers_ms, compute)


def charge(candidates: list[Candidate], profile: Profile, step_ms: float) -> list[float]:
    """Sets `host_ms`, and gives what is left of each frame's own time.

    Those with a rewrite have the first claim, and then it goes by their rules' order.
    """
    frames = profile.frames
    fixable_first = sorted(candidates, key=lambda candidate: not candidate.edits)
    left = [frame.own_ms + frame.backward_ms for frame in frames]
    explained: set[int] = set()
    for _, group in groupby(fixable_first, key=lambda candidate: (candidate.rule, bool(candidate.edits))):
        claims = [(each, cost, _claimed(frames, cost)) for each in group if (cost := each.match.cost)]
        weights: dict[int, float] = defaultdict(float)
        for _, cost, places in claims:
            for place in places:
                weights[place] += cost.weight
        before = list(left)
        for candidate, cost, places in claims:
            parts = {place: before[place] * cost.share * cost.weight / weights[place] for place in places}
            total = sum(parts.values())
            candidate.host_ms = (
                total if cost.reads is None else min(total, cost.reads * profile.read_us / 1000)
            )
            is_kept = candidate.host_ms >= candidate.match.least_share * step_ms
            explained |= places if is_kept and cost.reads is None else set()
            for place, ms in parts.items():
                left[place] -= ms * candidate.host_ms / (total or 1)
    # No change on the host makes a step shorter than its kernels.
    idle_ms, claimed_ms = max(step_ms - profile.kernels_ms, 0), sum(s.host_ms or 0 for s in candidates)
    if profile.on_gpu and claimed_ms > idle_ms:
        for candidate in candidates:
            candidate.host_ms = candidate.host_ms and candidate.host_ms * idle_ms / claimed_ms
    for candidate in candidates:
        if candidate.match.measured:
            candidate.host_ms = min(candidate.match.measured(profile), 1) * step_ms
    return [0 if at in explained else min(left[at], frame.own_ms) for at, frame in enumerate(frames)]


def time_at(profile: Profile, lines: Lines) -> float:
    """Of these lines, with what they call and what they add to the backward pass."""
    frames = profile.frames
    places = _with_callees(frames, _at(frames, lines))
    return sum(frames[place].own_ms + frames[place].backward_ms for place in places)


def _claimed(frames: list[Frame], cost: HostCost) -> set[int]:
    spans = [(node, [node.lineno] if cost.reach == "call" else lines_of(node)) for node in cost.nodes]
    places = _at(frames, {(str(file_of(node).path), line) for node, lines in spans for line in lines})
    if cost.reach == "call":  # A comprehension among its arguments is a frame of its own, on the same line.
        node = cost.nodes[0]
        around = [
            loop for loop in loops_around(node) if isinstance(loop, ast.expr) and loop.lineno == node.lineno
        ]
        found = {place for place in places if frames[place].parent not in places}
        for _ in around:
            found |= {place for place in places if frames[place].parent in found}
        return found
    if cost.reach == "loader":
        places = {place for place in places if frames[frames[place].parent].file == LOADER}
    return places if cost.reach == "lines" else _with_callees(frames, places)


def _at(frames: list[Frame], lines: Lines) -> set[int]:
    return {place for place, frame in enumerate(frames) if (frame.file, frame.line) in lines}


def _with_callees(frames: list[Frame], places: set[int]) -> set[int]:
    found = set(places)
    for place, frame in enumerate(frames):
        if frame.parent in found:
            found.add(place)
    return found
