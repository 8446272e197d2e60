"""Working out how to replay a program, by running it once, one op at a time.

An op that fails on made-up values is tried again with safer ones. One that still fails is left out, and
whatever needed its results gets made-up inputs. So the script that comes out is known to run.
"""

import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from torchtwin import progress
from torchtwin.errors import Notice, TorchtwinError, first_line
from torchtwin.ops import Call, TensorSpec, flops
from torchtwin.replayer import crashes
from torchtwin.replayer.binding import CannotReplay, Slot
from torchtwin.replayer.coordination import Coordination
from torchtwin.replayer.nans import clear_nan, has_nan
from torchtwin.replayer.options import ReplayOptions
from torchtwin.replayer.plans import Plan, Variant, describe, plan_call
from torchtwin.replayer.runtime import loops
from torchtwin.replayer.script import Expression, Script, Statement, Targets, Variable
from torchtwin.replayer.stage import Stage
from torchtwin.replayer.tensors import Tensors
from torchtwin.torch_private.tensors import tree_map_only
from torchtwin.twin import Op, Operand, Program, main_device
from torchtwin.twin.liveness import Lifetimes

_SLOW_OP_S = 0.05
_LONG_STEP_OPS, _RUNS_TO_TRUST, _SMALL_RESULT_BYTES = 100_000, 2, 1 << 16
_NO_OPTIONS: dict[str, Any] = {}
_SHAPE_CONTROLS = ("mask", "distinct", "runs", "bins", "lengths")


def rehearse(
    program: Program, lives: Lifetimes, device: str, options: ReplayOptions, *, communicate: bool
) -> Script:
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        return _Rehearsal(program, lives, device, options, communicate).run()


class _Rehearsal:
    def __init__(
        self, program: Program, lives: Lifetimes, device: str, options: ReplayOptions, communicate: bool
    ) -> None:
        self._program, self._options = program, options
        self._device, self._stage = device, Stage(device, has_host=main_device(program) != "cpu")
        self._script = self._stage.script
        self._tensors = Tensors(program, lives, self._stage)
        self._coordination = Coordination(
            self._stage, self._tensors, communicate, has_one_stream=not program.table.column("stream").any()
        )
        self._is_long = len(program) > _LONG_STEP_OPS
        self._plans: dict[int, Plan] = {}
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
                self._script.skipped[index] = first_line(reason)
            for storage in self._releases.pop(index, ()):
                self._tensors.release(storage)
        crashes.now_running()
        self._coordination.finish(len(self._program) - 1)
        self._tensors.finish()
        if loops.FAILURES:
            text = f"{len(loops.FAILURES)} generated kernels would not compile, and run unfused"
            self._script.warnings.append(Notice("not-compiled", f"{text}: {first_line(loops.FAILURES[0])}"))
        if self._not_finite:
            names = ", ".join(sorted(self._not_finite)[:5])
            self._script.warnings.append(
                Notice("nan-values", f"Made-up values gave NaN in {names}, which can change their time.")
            )
        return self._script

    def _add(self, index: int, op: Op) -> None:
        if id(op.call) not in self._plans:
            self._plans[id(op.call)] = plan_call(op.call, self._stage, self._options)
        plan = self._plans[id(op.call)]
        if plan.failure:
            raise CannotReplay(plan.failure)
        if plan.last_result is not None:
            self._add_routine(index, op, plan)
            return
        crashes.now_running(plan.trail)
        errors = []
        for variant in plan.variants:
            for variables in self._candidates(index, op, plan):
                expression = self._expression(variant, op, plan, variables)
                try:
                    result = self._run(op, plan, expression)
                except Exception as error:  # operators raise every kind
                    self._check_device(op.call)
                    errors.append(f"it failed here: {error}")
                    continue
                usable = self._has_sound_values(op, plan, expression, variables, result)
                self._keep(
                    index,
                    op,
                    plan,
                    variant,
                    Statement(index, expression),
                    variables,
                    result if usable else None,
                )
                plan.variants = [variant]
                plan.plain_runs += usable and not errors
                if self._is_long and plan.plain_runs >= _RUNS_TO_TRUST and _is_routine(op.call, plan):
                    plan.last_result = result
                return
        plan.failure = errors[0]
        raise CannotReplay(plan.failure)

    def _add_routine(self, index: int, op: Op, plan: Plan) -> None:
        variables = [self._tensors.read(index, *pair) for pair in zip(op.inputs, plan.specs, strict=True)]
        variant = plan.variants[0]
        statement = Statement(index, self._expression(variant, op, plan, variables))
        self._keep(index, op, plan, variant, statement, variables, plan.last_result)
        self._script.work_s += plan.seconds

    def _run(self, op: Op, plan: Plan, expression: Expression) -> Any:
        """A large GEMM cannot fail on its values, so running it once is enough."""
        if plan.proven is not None:
            self._script.work_s += plan.seconds
            return tree_map_only(torch.Tensor, _filled_like, plan.proven)
        started = time.perf_counter()
        result = self._stage.evaluate(expression)
        if self._device != "cpu":
            torch.cuda.synchronize()  # so that a kernel's failure is laid to this op
            return result
        plan.seconds = time.perf_counter() - started
        self._script.work_s += plan.seconds
        if plan.seconds > _SLOW_OP_S and flops(op.call) and not plan.written and not plan.controls:
            plan.proven = tree_map_only(
                torch.Tensor, lambda real: torch.empty_like(real, device="meta"), result
            )
        return result

    def _check_device(self, call: Call) -> None:
        """After a kernel has failed, CUDA refuses all further work in the process."""
        try:
            if self._device != "cpu":
                torch.cuda.synchronize()
        except RuntimeError as error:
            raise TorchtwinError(
                crashes.blame(describe(call), f"crashed on the GPU ({first_line(error)})")
            ) from error

    def _candidates(self, index: int, op: Op, plan: Plan) -> Iterator[list[Variable]]:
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

    def _expression(self, variant: Variant, op: Op, plan: Plan, variables: list[Variable]) -> Expression:
        operands: list[Any] = list(variables)
        for at in plan.written or [0] * variant.reshapes:
            results = {output.storage: output.tensor for output in op.outputs}
            # An operator that reshapes its argument in place must not change it for other users.
            own = op.inputs[at]
            if variant.reshapes or results.get(own.storage, own.tensor) != own.tensor:
                operands[at] = Expression("torch.detach", (variables[at],))

        kwargs = {name: _filled(value, operands) for name, value in variant.kwargs.items()}
        args = [
            operands[each.operand] if type(each) is Slot else _filled(each, operands) for each in variant.args
        ]
        return Expression(variant.function, tuple(args), kwargs or _NO_OPTIONS)

    def _has_sound_values(
        self, op: Op, plan: Plan, expression: Expression, variables: list[Variable], result: Any
    ) -> bool:
        """NaN spreads, and changes time and power. Where it arises, later ops get made-up inputs instead."""
        changed = [self._stage.values[variables[at]] for at in plan.written]
        if not plan.gives_values or not has_nan([result, changed]):
            return True
        mended = [variable for variable in variables if self._tensors.make_harmless(variable)]
        if mended and not has_nan([self._stage.evaluate(expression), changed]):
            clear_nan([result])
            return True
        clear_nan([result, changed])
        if plan.written:
            self._not_finite.add(op.call.name)
        return bool(plan.written)

    def _keep(
        self,
        index: int,
        op: Op,
        plan: Plan,
        variant: Variant,
        statement: Statement,
        used: list[Variable],
        result: Any,
    ) -> None:
        self._coordination.before(index, op, used, plan.written)
        for at in plan.written:
            self._tensors.note_write(op.inputs[at], used[at])
        if variant.varies_in_shape and "index" not in op.call.name:
            # Its shape could differ from one iteration to the next, unless its inputs are made for it.
            result = result if any(control.kind in _SHAPE_CONTROLS for control in plan.controls) else None
        unchanged = {op.inputs[at].tensor for at in plan.written}
        shape = op.call.outputs if len(op.call.outputs) != 1 else op.call.outputs[0]
        targets = self._targets(shape, result, iter(op.outputs), unchanged)
        self._script.statements.append(Statement(index, statement.expression, targets))
        if isinstance(targets, Variable) and op.call.name in ("aten::_indices", "aten::indices"):
            self._tensors.coordinates.add(targets)
        if variant.substitution:
            self._script.substituted[index] = variant.substitution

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


def _filled(value: Any, operands: list[Any]) -> Any:
    if type(value) is Slot:
        return operands[value.operand]
    if type(value) is not list or not value or type(value[0]) is int:
        return value
    return [_filled(each, operands) for each in value]


def _has_nothing_to_do(call: Call) -> bool:
    """Traces have operators whose whole effect is already in the twin, and allocations of unknown size."""
    is_idle = not call.arguments_known and call.name in ("aten::empty", "aten::lift_fresh")
    return is_idle or call.name in ("aten::record_stream", "aten::set_", "aten::is_pinned")


def _is_routine(call: Call, plan: Plan) -> bool:
    is_small = sum(spec.nbytes for spec in call.output_tensors) <= _SMALL_RESULT_BYTES
    return is_small and not plan.controls and not plan.variants[0].reshapes


def _filled_like(form: torch.Tensor) -> torch.Tensor:
    return torch.full_like(form, 0.01 if form.is_floating_point() else 0, device="cpu")


def _strides_differ(value: torch.Tensor, spec: TensorSpec) -> bool:
    return value.layout == torch.strided and not value.is_nested and value.stride() != spec.actual_strides
