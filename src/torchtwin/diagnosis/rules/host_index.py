"""Indexing a device's tensor with a list, an array or a tensor on the host, which is uploaded each time."""

import ast
from collections.abc import Iterator
from functools import partial

from torchtwin.diagnosis.rules import Match, Rule, times
from torchtwin.diagnosis.source import edits, flow
from torchtwin.diagnosis.source import syntax as s
from torchtwin.diagnosis.source.facts import Facts


def find(facts: Facts) -> Iterator[Match]:
    for node in facts.project.all(ast.Subscript):
        if not facts.on_device(node.value) or not facts.in_step(node.value):
            continue
        if parts := [part for part in s.indices(node) if _is_uploaded(facts, part)]:
            evidence = f"{s.shown(parts[0])} is on the host, and is uploaded to index {s.shown(node.value)}"
            yield Match(node, evidence + times(facts.count(parts[0])), partial(_rewrite, facts, node, parts))


def _is_uploaded(facts: Facts, part: ast.expr) -> bool:
    kind = facts.kind(part)
    if kind.dtype == "bool" and not facts.ran:  # The source does not show where a comparison's other side is.
        return False
    if kind.type != "list":
        return (kind.type == "array" or facts.on_host(part)) and kind.ndim != 0
    # A tuple holds an index for each dimension, as what `where` gives does.
    is_tuple = kind.name == "tuple" or isinstance(part, ast.Tuple) or s.builtin(part) == "tuple"
    if is_tuple and (kind.ndim or 0) < 2:
        return False
    is_host_tensor = kind.leaf == "tensor" and facts.used_device and kind.on_device is False
    return kind.leaf in ("int", "bool", "array") or is_host_tensor


def _rewrite(facts: Facts, node: ast.Subscript, parts: list[ast.expr]) -> list[edits.Edit]:
    edits.require(s.dotted(node.value), "what it indexes has no name to ask for its device")
    return [edit for part in parts for edit in _on_device(facts, part, node.value)]


def _on_device(facts: Facts, part: ast.expr, indexed: ast.expr) -> list[edits.Edit]:
    device = f"{s.text(indexed)}.device"
    if isinstance(part, ast.Call):
        return _made_on(facts, part, device)
    stores = facts.project.stores(part) if isinstance(part, ast.Name) else []
    value = getattr(s.parent(stores[0]), "value", None) if len(stores) == 1 else None
    if value is None or s.sole_target(s.parent(stores[0])) is not stores[0] or facts.project.parameter(part):
        raise edits.UnsafeError("it is not clear where the indices are made")
    edits.require(
        all(_only_indexes(facts, use) for use in facts.project.reads(part)), "the host uses them too"
    )
    if not facts.in_step(value):
        return _uploaded_once(facts, part, value)
    is_there = s.scope_of(value) is s.scope_of(indexed) and all(
        s.position(each) < s.position(value) for each in facts.project.stores(indexed)[:1]
    )
    edits.require(isinstance(value, ast.Call) and is_there, "they are made on the host in every step")
    assert isinstance(value, ast.Call)
    return _made_on(facts, value, device)


def _only_indexes(facts: Facts, use: ast.expr) -> bool:
    above = s.parent(use)
    above = s.parent(above) if isinstance(above, ast.Tuple) else above
    return isinstance(above, ast.Subscript) and use in s.indices(above) and facts.on_device(above.value)


def _made_on(facts: Facts, call: ast.Call, device: str) -> list[edits.Edit]:
    source: ast.expr = call
    while s.called(source) in ("cpu", "numpy", "tolist", "detach") and (inner := s.receiver(source)):
        source = inner
    if (
        facts.on_device(source)
        and facts.kind(source).dtype in ("int64", None)
        and facts.kind(source).ndim == 1
    ):
        return edits.keep_only(call, source, *("()" if not s.is_atom(source) else ""))
    if s.library_call(call, "torch") == "arange" and not s.argument(call, None, "device"):
        return edits.add_keyword(call, f"device={device}")
    counted = s.argument(call, 0) if s.builtin(call) == "list" else call
    is_range = s.builtin(counted) == "range" or (
        counted is call and s.library_call(call, "numpy") == "arange"
    )
    if not is_range or not isinstance(counted, ast.Call) or counted.keywords:
        raise edits.UnsafeError("they are made on the host in every step")
    torch, changes = edits.imported(call, "torch")
    bounds = ", ".join(map(s.text, counted.args))
    return changes + edits.replace(call, f"{torch}.arange({bounds}, device={device})")


def _uploaded_once(facts: Facts, name: ast.expr, value: ast.expr) -> list[edits.Edit]:
    kind = facts.kind(name)
    edits.require(kind.dtype == "int64" and kind.name != "tuple", "they are not plain 64-bit indices")
    edits.require(kind.ndim == 1 or kind.type != "list", "a nested list indexes otherwise than a tensor")
    edits.require(flow.never_changes(facts, name), "they may change")
    calls = (call for call in facts.project.all(ast.Call) if s.scope_of(call) is s.scope_of(value))
    earlier = [call for call in calls if s.position(call) < s.position(value) and s.called(call) == "to"]
    devices = {
        s.dotted(s.argument(call, 0, "device"))
        for call in earlier
        if facts.moved(call) or _moves(facts, call)
    }
    edits.require(len(devices) == 1 and None not in devices, "the device has no name where they are made")
    torch, changes = edits.imported(value, "torch")
    return changes + edits.wrap(value, f"{torch}.as_tensor(", f", device={devices.pop()})")


def _moves(facts: Facts, call: ast.Call) -> bool:
    return facts.kind(call).type == "module" and facts.kind(s.argument(call, 0, "device")).type in (
        "device",
        "str",
    )


RULE = Rule("host-index", "Keep the indices in a tensor on the device.", find, order=58, device="uploads")
