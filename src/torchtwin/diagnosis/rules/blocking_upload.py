"""Copies from the host that make it wait until the device has finished all its work."""

import ast
from collections.abc import Iterator
from functools import partial

from torchtwin.diagnosis.rules import Match, Rule, times
from torchtwin.diagnosis.source import edits, flow
from torchtwin.diagnosis.source import syntax as s
from torchtwin.diagnosis.source.asynchrony import is_non_blocking, rewritten_buffer
from torchtwin.diagnosis.source.facts import Facts
from torchtwin.diagnosis.source.vocabulary import words

_KEEP_THE_MEMORY = words("next view squeeze unsqueeze flatten reshape")


def find(facts: Facts) -> Iterator[Match]:
    for call in facts.hot(ast.Call):
        source = facts.moved(call)
        if (
            source is None
            or facts.kind(source).numel == 0
            or not facts.on_host(source)
            or is_non_blocking(call)
        ):
            continue
        memory = "pinned" if facts.kind(source).pinned else "pageable"
        evidence = f"{s.shown(source)} is copied from {memory} memory while the host waits"
        yield Match(call, evidence + times(facts.count(call)), partial(_rewrite, facts, call, source))


def _rewrite(facts: Facts, call: ast.Call, source: ast.expr) -> list[edits.Edit]:
    edits.require(s.argument(call, None, "non_blocking") is None, "it asks to block")
    place = s.argument(call, 0, "device")
    if isinstance(place, ast.Name) and facts.project.parameter(place):
        function = s.scope_of(call)
        callers = facts.project.callers(function) if isinstance(function, ast.FunctionDef) else []
        to_host = any(
            s.is_literal(each, "cpu") for caller in callers for each in s.below(caller, ast.Constant)
        )
        edits.require(not to_host, "it also copies to the host, which could read the result too early")
    edits.require(
        not facts.project.says('"mps"', "'mps'"), "on Apple's GPUs, a copy that does not block needs a sync"
    )
    if s.called(call) == "cuda" and (parameter := facts.project.parameter(source)):
        function = s.scope_of(parameter)
        callers = facts.project.callers(function) if isinstance(function, ast.FunctionDef) else []
        given = (each for caller in callers for each in caller.args[:1])
        edits.require(
            all(map(facts.is_tensor, given)), "it may be given a module, whose `cuda` has no such option"
        )
    if buffer := rewritten_buffer(facts, source):
        raise edits.UnsafeError(f"{s.shown(buffer)} is a buffer that is filled again")
    changes = edits.add_keyword(call, "non_blocking=True")
    if facts.kind(source).pinned:
        return changes
    loaders = _loaders(facts, source)
    edits.require(
        loaders and all(_can_pin(facts, loader) for loader in loaders) and _is_as_loaded(facts, source),
        "its memory is not pinned, so the copy would block all the same",
    )
    for loader in (each for each in loaders if not s.argument(each, 8, "pin_memory")):
        torch, more = edits.imported(loader, "torch")
        changes += more + edits.add_keyword(loader, f"pin_memory={torch}.cuda.is_available()")
    return changes


def _can_pin(facts: Facts, loader: ast.Call) -> bool:
    """Only the default collation is sure to allow it."""
    if pins := s.argument(loader, 8, "pin_memory"):
        return s.is_literal(pins, True) or s.called(pins) == "is_available"
    if s.argument(loader, 7, "collate_fn") or s.has_unpacking(loader):
        return False
    getter = facts.project.method(facts.kind(loader).name, "__getitem__")
    code = facts.project.reached_from(getter) if getter else []
    return not any(facts.kind(each).on_device for function in code for each in s.below(function, ast.expr))


def _is_as_loaded(facts: Facts, source: ast.expr) -> bool:
    """What is computed from a pinned batch, or converted, is in ordinary memory again."""
    made = (each for each in flow.sources(facts, source, 0) if isinstance(each, ast.Call | ast.BinOp))
    on_host = (each for each in made if facts.in_step(each) and facts.on_host(each))
    return all(s.called(each) in _KEEP_THE_MEMORY for each in on_host)


def _loaders(facts: Facts, source: ast.expr) -> list[ast.Call]:
    kinds = [facts.kind(each) for each in flow.sources(facts, source, 0)]
    identities = {kind.identity for kind in kinds if kind.type == "loader" and not kind.on_device}
    calls = (call for call in facts.project.all(ast.Call) if s.called(call) == "DataLoader")
    return [call for call in calls if facts.kind(call).identity in identities]


RULE = Rule(
    "blocking-upload",
    "Pin the batch, copy it with non_blocking=True, and pack many small copies into one.",
    find,
    order=60,
    device="uploads",
    keeps_copies=True,
)
