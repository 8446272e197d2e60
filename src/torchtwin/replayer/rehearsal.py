"""Working out how to replay a program, by running it once, one op at a time.

An op that fails on made-up values is tried again with safer ones. One that still fails is left out, and
whatever needed its results gets made-up inputs. So the script that comes out is known to run.
"""

import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from torchtwin import progress
from torchtwin.replayer.binding import CannotReplay, Slot, bindings, plain_arguments
from torchtwin.replayer.coordination import Coordination
from torchtwin.replayer.script import Expression, Script, Statement, Targets, Variable
from torchtwin.replayer.stage import Stage
from torchtwin.replayer.tensors import Tensors
from torchtwin.standalone.equivalents import TABLE, is_home
from torchtwin.twin.calls import Call, TensorSpec
from torchtwin.twin.lifetimes import Lifetimes, main_device
from torchtwin.twin.operators.controls import Control, controls
from torchtwin.twin.operators.work import flops, is_view
from torchtwin.twin.program import Op, Operand, Program

_BUILT_IN = ("aten::", "prims::", "quantized::", "_quantized::", "mkldnn::")
_SLOW_OP_S = 0.05
_SHAPE_CONTROLS = ("mask", "distinct", "runs", "bins", "lengths")


@dataclass
class _Way:
    """One way to run a call."""

    function: str
    args: list[Any]
    kwargs: dict[str, Any]
    tags: tuple[torch.Tag, ...] = ()
    substitution: str | None = None


@dataclass
class _Plan:
    """What is worked out once for each distinct call."""

    ways: list[_Way]
    specs: list[TensorSpec]
    controls: list[Control]
    written: list[int]
    gives_values: bool
    failure: str | None = None
    seconds: float = 0.0
    proven: Any = None
    """For a slow call that has run once, results of the same form with no data."""


def rehearse(
    program: Program, lives: Lifetimes, device: str, *, communicate: bool, torch_only: bool
) -> Script:
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        return _Rehearsal(program, lives, device, communicate, torch_only).run()


class _Rehearsal:
    def __init__(
        self, program: Program, lives: Lifetimes, device: str, communicate: bool, torch_only: bool
    ) -> None:
        self._torch_only = torch_only
        self._program, self._device_type = program, torch.device(device).type
        self._device, self._stage = device, Stage(device)
        self._script = self._stage.script
        host_device = None if main_device(program) == "cpu" else "cpu"
        self._tensors = Tensors(program, lives, self._stage, host_device)
        self._coordination = Coordination(self._stage, self._tensors, communicate)
        self._plans: dict[int, _Plan] = {}
        self._not_finite: set[str] = set()
        self._releases = defaultdict(list)
        for storage, last_use in zip(lives.storage.tolist(), lives.last_use.tolist(), strict=True):
            self._releases[last_use].append(storage)

    def run(self) -> Script:
        for index, op in enumerate(self._program):
            if index % 16 == 0:
                progress.report("rehearsing operators", index, len(self._program))
            try:
                if not self._coordination.add(index, op) and not _has_nothing_to_do(op.call):
                    self._add(index, op)
                self._script.replayed.setdefault(index, op.call.name)
            except CannotReplay as reason:
                self._script.skipped[index] = str(reason).strip().partition("\n")[0][:200]
            for storage in self._releases.pop(index, ()):
                self._tensors.release(storage)
        self._coordination.finish(len(self._program) - 1)
        self._tensors.finish()
        if self._not_finite:
            names = ", ".join(sorted(self._not_finite)[:5])
            self._script.warnings.append(f"Made-up values gave NaN in {names}, which can change their time.")
        return self._script

    def _add(self, index: int, op: Op) -> None:
        if id(op.call) not in self._plans:
            self._plans[id(op.call)] = self._plan(op.call)
        plan = self._plans[id(op.call)]
        if plan.failure:
            raise CannotReplay(plan.failure)
        errors = []
        for way in plan.ways:
            for variables in self._candidates(index, op, plan):
                expression = self._expression(way, op, plan, variables)
                try:
                    result = self._run(op, plan, expression)
                except Exception as error:  # operators raise every kind
                    errors.append(f"it failed here: {error}")
                    continue
                usable = self._has_sound_values(op, plan, expression, variables, result)
                self._keep(
                    index, op, plan, way, Statement(index, expression), variables, result if usable else None
                )
                plan.ways = [way]
                return
        plan.failure = errors[0]
        raise CannotReplay(plan.failure)

    def _run(self, op: Op, plan: _Plan, expression: Expression) -> Any:
        """A large matrix product cannot fail on its values, so running it once is enough."""
        if plan.proven is not None:
            self._script.work_s += plan.seconds
            return tree_map_only(torch.Tensor, lambda form: _filled_like(form, self._device), plan.proven)
        started = time.perf_counter()
        result = self._stage.evaluate(expression)
        plan.seconds = time.perf_counter() - started
        self._script.work_s += plan.seconds
        if plan.seconds > _SLOW_OP_S and flops(op.call) and not plan.written and not plan.controls:
            plan.proven = tree_map_only(
                torch.Tensor, lambda real: torch.empty_like(real, device="meta"), result
            )
        return result

    def _plan(self, call: Call) -> _Plan:
        written = [operand for position in call.writes for operand in call.operand_range(position)]
        gives_values = not is_view(call) and "empty" not in call.name and "resize" not in call.name
        plan = _Plan([], call.input_tensors, controls(call), written, gives_values)
        try:
            plan.ways = list(self._ways(call))
        except CannotReplay as reason:
            plan.failure = str(reason)
        if len(plan.specs) != len(call.input_operands):
            plan.failure = "it takes a handle, which no operator does"
        return plan

    def _ways(self, call: Call) -> Iterator[_Way]:
        equivalent = TABLE.get(call.name) if call.arguments_known else None
        if self._torch_only and not equivalent and not call.name.startswith(_BUILT_IN):
            raise CannotReplay("it is not one of PyTorch's own operators")
        is_native = not equivalent or is_home(equivalent.home, self._device_type)
        note = f"runs as {equivalent.runs_as}" if equivalent else None
        try:
            found = bindings(call)
        except CannotReplay:
            if equivalent is None:
                raise
            found = []
        for operator, args, kwargs in found:
            finder = "portable" if equivalent and equivalent.home else "operator"
            function = self._stage.function(finder, call.name, operator._schema.overload_name)
            yield _Way(function, args, kwargs, tuple(operator.tags), None if is_native else note)
        if equivalent and (is_native or not found):
            finder = "portable" if equivalent.home == "fbgemm" and not is_native else "equivalent"
            args, kwargs = found[0][1:] if found else (plain_arguments(call), {})
            yield _Way(self._stage.function(finder, call.name, ""), args, kwargs, (), note)

    def _candidates(self, index: int, op: Op, plan: _Plan) -> Iterator[list[Variable]]:
        """The variables to pass, and then other choices in case the operator refuses those."""
        tensors, pairs = self._tensors, list(zip(op.inputs, plan.specs, strict=True))
        pins = {c.operand: pin for c in plan.controls if (pin := tensors.pinned(*pairs[c.operand], c))}
        usual = [pins.get(at) or tensors.read(index, *pair) for at, pair in enumerate(pairs)]
        yield usual
        strides = [
            _strides_differ(self._stage.values[v], spec) for v, spec in zip(usual, plan.specs, strict=True)
        ]
        if any(strides):
            yield [
                tensors.fresh(*pairs[at], harmless=False) if strides[at] else v for at, v in enumerate(usual)
            ]
        yield [pins.get(at) or tensors.fresh(*pair, harmless=True) for at, pair in enumerate(pairs)]

    def _expression(self, way: _Way, op: Op, plan: _Plan, variables: list[Variable]) -> Expression:
        operands: list[Any] = list(variables)
        results = {output.storage: output.tensor for output in op.outputs}
        for at in plan.written or [0] * (torch.Tag.inplace_view in way.tags):
            # An operator that reshapes its argument in place must not change it for other users.
            own = op.inputs[at]
            if torch.Tag.inplace_view in way.tags or results.get(own.storage, own.tensor) != own.tensor:
                operands[at] = Expression("torch.detach", (variables[at],))

        def fill(value: Any) -> Any:
            if isinstance(value, Slot):
                return operands[value.operand]
            return list(map(fill, value)) if isinstance(value, list) else value

        kwargs = {name: fill(value) for name, value in way.kwargs.items()}
        return Expression(way.function, tuple(map(fill, way.args)), kwargs)

    def _has_sound_values(
        self, op: Op, plan: _Plan, expression: Expression, variables: list[Variable], result: Any
    ) -> bool:
        """NaN spreads, and changes time and power. Where it arises, later ops get made-up inputs instead."""
        changed = [self._stage.values[variables[at]] for at in plan.written]
        if not plan.gives_values or not _has_nan([result, changed]):
            return True
        mended = [variable for variable in variables if self._tensors.make_harmless(variable)]
        if mended and not _has_nan([self._stage.evaluate(expression), changed]):
            _clear_nan([result])
            return True
        _clear_nan([result, changed])
        if plan.written:
            self._not_finite.add(op.call.name)
        return bool(plan.written)

    def _keep(
        self,
        index: int,
        op: Op,
        plan: _Plan,
        way: _Way,
        statement: Statement,
        used: list[Variable],
        result: Any,
    ) -> None:
        self._coordination.before(index, op, used, plan.written)
        for at in plan.written:
            self._tensors.note_write(op.inputs[at], used[at])
        is_steered = any(control.kind in _SHAPE_CONTROLS for control in plan.controls)
        if torch.Tag.dynamic_output_shape in way.tags and not is_steered and "index" not in op.call.name:
            result = None  # its shape could differ from one iteration to the next
        unchanged = {op.inputs[at].tensor for at in plan.written}
        shape = op.call.outputs if len(op.call.outputs) != 1 else op.call.outputs[0]
        targets = self._targets(shape, result, iter(op.outputs), unchanged)
        self._script.statements.append(statement._replace(targets=targets))
        if way.substitution:
            self._script.substituted[index] = way.substitution

    def _targets(
        self, shape: object, value: Any, operands: Iterator[Operand], unchanged: set[int]
    ) -> Targets:
        """Variables for the results that both the twin and this run have."""
        if isinstance(shape, TensorSpec):
            operand = next(operands)
            if operand.tensor in unchanged:
                return None
            if isinstance(value, tuple | list):  # a trace that knows only the first result
                first = self._targets(shape, value[0] if value else None, iter([operand]), unchanged)
                return first and (first, *[None] * (len(value) - 1))
            return self._tensors.bind(operand, value) if isinstance(value, torch.Tensor) else None
        if not isinstance(shape, tuple):
            return None
        values = list(value) if isinstance(value, tuple | list) else []
        padded = values + [None] * (len(shape) - len(values))
        found = [
            self._targets(item, each, operands, unchanged) for item, each in zip(shape, padded, strict=False)
        ]
        return tuple((found + [None] * len(values))[: len(values)]) if any(found) else None


def _has_nothing_to_do(call: Call) -> bool:
    """Traces have operators whose whole effect is already in the twin, and allocations of unknown size."""
    is_idle = not call.arguments_known and call.name in ("aten::empty", "aten::lift_fresh")
    return is_idle or call.name in ("aten::record_stream", "aten::set_", "aten::is_pinned")


def _filled_like(form: torch.Tensor, device: str) -> torch.Tensor:
    return torch.full_like(form, 0.01 if form.is_floating_point() else 0, device=device)


def _strides_differ(value: torch.Tensor, spec: TensorSpec) -> bool:
    return value.layout == torch.strided and not value.is_nested and value.stride() != spec.actual_strides


def _floats_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, tuple | list):
        for item in value:
            yield from _floats_in(item)
    elif isinstance(value, torch.Tensor) and value.is_floating_point() and value.layout == torch.strided:
        is_readable = value.numel() and value.itemsize > 1 and not value.is_nested and not value.is_meta
        yield from [value] if is_readable else []


def _has_nan(value: Any) -> bool:
    return any(bool(tensor.max().isnan()) for tensor in _floats_in(value))


def _clear_nan(value: Any) -> None:
    for tensor in _floats_in(value):
        if 0 not in tensor.stride():
            tensor.nan_to_num_(0.01, 1.0, -1.0)
