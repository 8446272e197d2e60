"""What the recorder makes of compiled code: its kernels as calls, and their origins as scopes."""

import re
from collections.abc import Iterator
from typing import Any, cast

import torch

from torchtwin.agent.sources import owner_of
from torchtwin.ops import GENERATED, TEMPLATE, Call
from torchtwin.recorder.arguments import describe_call, describe_results
from torchtwin.torch_private.compiler.marks import LAUNCHES, Origin
from torchtwin.torch_private.operators import OpOverload
from torchtwin.twin import Scope, Source

COMPILED = Scope("compiled", "torch.compile")
_VARIABLE = re.compile(r"[LG]\['(\w+)'\]")
_STEP = re.compile(r"\w+")
_NO_NAME = ("__dict__", "_modules", "_orig_mod", "_checkpoint_wrapped_module", "getattr")


def generated_call(marker: Call) -> Call:
    """From the call of the operator that tells of a kernel."""
    launch = LAUNCHES[cast(int, marker.args[2])]
    if (node := launch.kernel.template) is None:
        return Call(GENERATED, "", marker.args[:2], (), (1,), loops=launch.loops)
    return Call(TEMPLATE, "", marker.args[:2], (), (1,), inside=tuple(_call_at(node)))


def _call_at(node: Any) -> Iterator[Call]:
    """None where the graph's shapes are dynamic, or the node is no plain operator."""
    from torch.fx.experimental.symbolic_shapes import has_free_symbols

    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta.get("val"))
    if isinstance(node.target, OpOverload) and not has_free_symbols(
        [each.meta.get("val") for each in node.all_input_nodes]
    ):
        yield describe_results(node.target, describe_call(node.target, args, kwargs)[0], node.meta["val"])[0]


def module_scopes(origin: Origin, around: tuple[Scope, ...]) -> Iterator[Scope]:
    """The modules that were traced into, named as they would be if each had been called."""
    running = next((scope.name for scope in reversed(around) if scope.kind == "module"), None)
    roots: dict[str, str] = {}
    for path, kind in origin.modules:
        if variable := _VARIABLE.search(path):
            steps = [step for step in _STEP.findall(path[variable.end() :]) if step not in _NO_NAME]
            # A frame's own module is entered before it is traced. Dynamo calls one that it wraps "fn".
            is_running = running is not None and (bool(steps) or variable[1] == "fn")
            root = roots.setdefault(
                variable[1], str(running) if is_running else variable[1] if steps else kind
            )
            if (name := ".".join([root, *steps])) != running:
                running = name
                yield Scope("module", name, type=kind)


def source_of(origin: Origin) -> Source | None:
    """The innermost line of the user's own, or else of a library's."""
    lines = [Source(*line) for line in reversed(origin.lines) if owner_of(line[0]) != "torch"]
    return next((line for line in lines if owner_of(line.file) == "user"), lines[0] if lines else None)
