"""The ways in which a call might run here, worked out once for each distinct call."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torchtwin.ops import Call, Control, TensorSpec, controls, is_view, operator_of, plain_loops
from torchtwin.replayer import crashes
from torchtwin.replayer.binding import CannotReplay, bindings, plain_arguments
from torchtwin.replayer.options import ReplayOptions
from torchtwin.replayer.permitted import is_built_in
from torchtwin.replayer.runtime import loops
from torchtwin.replayer.runtime.equivalents import is_home
from torchtwin.replayer.stage import Stage
from torchtwin.torch_private.operators import schema_of


@dataclass
class Variant:
    function: str
    args: list[Any]
    kwargs: dict[str, Any]
    tags: tuple[torch.Tag, ...] = ()
    substitution: str | None = None

    def __post_init__(self) -> None:
        self.reshapes = torch.Tag.inplace_view in self.tags
        self.varies_in_shape = torch.Tag.dynamic_output_shape in self.tags


@dataclass
class Plan:
    variants: list[Variant]
    specs: list[TensorSpec]
    controls: list[Control]
    written: list[int]
    gives_values: bool
    trail: bytes
    failure: str | None = None
    seconds: float = 0.0
    proven: Any = None
    """For a slow call that has run once, results of the same form with no data."""
    plain_runs: int = 0
    last_result: Any = None
    """In a very long step, a small call that has run well a few times is not run again, and gives this."""


def plan_call(call: Call, stage: Stage, options: ReplayOptions) -> Plan:
    written = [operand for position in call.writes for operand in call.operand_range(position)]
    gives_values = not is_view(call) and "empty" not in call.name and "resize" not in call.name
    trail = crashes.trail_for(describe(call))
    plan = Plan([], call.input_tensors, controls(call), written, gives_values, trail)
    try:
        plan.variants = list(_variants(call, stage, options))
    except CannotReplay as reason:
        plan.failure = str(reason)
    if len(plan.specs) != len(call.input_operands):
        plan.failure = "it takes a handle, which no operator does"
    return plan


def describe(call: Call) -> str:
    specs = call.input_tensors
    return f"{call.name}({', '.join(map(str, specs[:6]))}{', …' * (len(specs) > 6)})"


def _variants(call: Call, stage: Stage, options: ReplayOptions) -> Iterator[Variant]:
    if options.leaves_out(call.name):
        raise CannotReplay("--without names it")
    if call.loops:
        guessed = sorted({each.operation for loop in call.loops for each in loop.body} - loops.EXACT)
        note = f"runs with a sum for {', '.join(guessed)}" if guessed else None
        yield Variant(stage.kernel(plain_loops(call.loops)), plain_arguments(call), {}, (), note)
        return
    equivalent = operator_of(call).equivalent if call.arguments_known and not call.is_in_place else None
    if options.torch_only and not equivalent and not is_built_in(call.name):
        raise CannotReplay("it is not one of PyTorch's own operators")
    is_native = not equivalent or is_home(equivalent.home, stage.device.type)
    note = f"runs as {equivalent.runs_as}" if equivalent else None
    try:
        found = bindings(call, has_host=stage.has_host)
    except CannotReplay:
        if equivalent is None:
            raise
        found = []
    for operator, args, kwargs in found:
        if equivalent and equivalent.home:
            function = stage.function(
                "equivalent",
                call.name,
                schema_of(operator).overload_name,
                equivalent.function,
                equivalent.home,
            )
        else:
            function = stage.function("operator", call.name, schema_of(operator).overload_name)
        yield Variant(function, args, kwargs, tuple(operator.tags), None if is_native else note)
    if equivalent and (is_native or not found):
        home = "fbgemm" if equivalent.home == "fbgemm" and not is_native else None
        args, kwargs = found[0][1:] if found else (plain_arguments(call), {})
        if equivalent.arguments:
            names, kwargs = equivalent.arguments(call)
            own = dict(enumerate(plain_arguments(call)))
            args = [own.get(call.position(*name.split("|"))) for name in names.split()]
            args = list(own.values()) if names == "*" else args
        yield Variant(
            stage.function("equivalent", call.name, "", equivalent.function, home), args, kwargs, (), note
        )
