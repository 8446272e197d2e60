"""Which variable stands for each of a twin's tensors, and making inputs for those that no statement gives."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch

from torchtwin.ops import Control, TensorSpec, item_bytes
from torchtwin.replayer.binding import CannotReplay, torch_constant
from torchtwin.replayer.recipes import harmless_recipe, recipe_for, recipe_for_control
from torchtwin.replayer.runtime.workspace import fill
from torchtwin.replayer.script import WORKSPACE, Expression, Statement, Variable
from torchtwin.replayer.stage import Stage
from torchtwin.twin import NONE, Operand, Program
from torchtwin.twin.liveness import Lifetimes

_LARGER_THAN_CACHE_BYTES = 2 << 20


class Tensors:
    def __init__(self, program: Program, lives: Lifetimes, stage: Stage) -> None:
        self._stage = stage
        self._counters = set() if stage.has_host else _storages_used_alone(program)
        self._variables: dict[int, Variable] = {}
        self._of_storage: defaultdict[int, list[tuple[int, Variable]]] = defaultdict(list)
        self._pins: dict[tuple[int, str], Variable] = {}
        self._specs: dict[Variable, TensorSpec] = {}
        self._stand_ins: dict[tuple[TensorSpec, object], Variable] = {}
        self._guessed: set[Variable] = set()
        self._read_storages: set[int] = set()
        older = lives.born == NONE
        self._older = dict(zip(lives.storage[older].tolist(), lives.nbytes[older].tolist(), strict=True))
        self._shared = _storages_with_several_views(program)
        self._written: set[int] = set()
        self.coordinates: set[Variable] = set()
        """The indices of sparse results. They go on with their values, since collisions change the count of both."""

    def known(self, operand: Operand) -> Variable | None:
        return self._variables.get(operand.tensor)

    def bind(self, operand: Operand, value: Any, letter: str = "t") -> Variable:
        """A new variable for what an op gave."""
        variable = self._stage.variable(letter, operand.storage)
        self.share(operand, variable)
        self._stage.values[variable] = value
        return variable

    def read(self, op: int, operand: Operand, spec: TensorSpec) -> Variable:
        """The variable to pass for an operand. It always has the recorded shape and type."""
        variable = self.known(operand)
        if variable is not None and _agrees(self._stage.values[variable], spec):
            return variable
        if variable is None and operand.storage in self._older:
            variable = self._input_on_storage(operand, spec)
        else:
            variable = self._alias(op, operand, spec) if variable is None else None
            variable = variable or self._stand_in(operand, spec)
        self.share(operand, variable)
        return variable

    def pinned(self, operand: Operand, spec: TensorSpec, control: Control) -> Variable | None:
        """An input that meets a control's terms, whatever the step computes from made-up values."""
        recipe = recipe_for_control(spec, operand.content.values, control) if spec.numel else None
        if recipe is None or spec.layout != "strided":
            return None
        known = self.known(operand)
        if known and known in self.coordinates and _agrees(self._stage.values[known], spec):
            return None
        key = (operand.tensor, repr(recipe))
        if key not in self._pins:
            if control.kind not in ("indices", "positive_definite") and 0 in spec.actual_strides:
                spec = TensorSpec(spec.dtype, spec.shape, None, spec.device)
            # Seeded by place, so that a lookup and its gradient's indices name the same rows.
            self._pins[key] = self._input(spec, recipe, operand.storage * 7919 + operand.offset, letter="c")
        rows = control.size if control.kind == "indices" else control.sizes[0] if control.sizes else None
        is_sorted = getattr(operand.content.values, "ascending", False)
        if (
            control.table_bytes > _LARGER_THAN_CACHE_BYTES
            and len(control.sizes) < 2
            and rows
            and not is_sorted
        ):
            self._stage.script.inputs[self._pins[key]].kwargs["rows"] = rows
        return self._pins[key]

    def fresh(self, operand: Operand, spec: TensorSpec, *, harmless: bool) -> Variable:
        recipe = harmless_recipe(spec) if harmless else recipe_for(spec, operand.content.values)
        return self._input(spec, recipe, operand.tensor)

    def make_harmless(self, variable: Variable) -> bool:
        """Change the values of an input that were only a guess. Returns whether it was one."""
        if variable not in self._guessed:
            return False
        self._guessed.remove(variable)
        old, recipe = self._stage.script.inputs[variable], harmless_recipe(self._specs[variable])
        self._stage.script.inputs[variable] = old._replace(args=(*old.args[:2], recipe, *old.args[3:]))
        fill(self._stage.values[variable], self._stage.evaluate(recipe), 0)
        return True

    def note_write(self, operand: Operand, variable: Variable) -> None:
        self._written.add(operand.storage)
        if variable.is_input:
            variable.storage = operand.storage

    def release(self, storage: int) -> None:
        for tensor, variable in self._of_storage.pop(storage, ()):
            self._variables.pop(tensor, None)
            if not variable.is_input:
                self._stage.values.pop(variable, None)

    def finish(self) -> None:
        for variable, expression in self._stage.script.inputs.items():
            if variable.storage in self._written and expression.args[2] is not None:
                expression.kwargs["changes"] = True

    def share(self, operand: Operand, variable: Variable) -> None:
        self._variables[operand.tensor] = variable
        self._of_storage[operand.storage].append((operand.tensor, variable))

    def _stand_in(self, operand: Operand, spec: TensorSpec) -> Variable:
        """For a result that no statement gives. These stay for good, so like ones share their memory."""
        key = (spec, operand.content.values)
        if key not in self._stand_ins:
            self._stand_ins[key] = self._input(spec, recipe_for(spec, operand.content.values), operand.tensor)
            if spec.layout == "strided":
                self._guessed.add(self._stand_ins[key])
        return self._stand_ins[key]

    def _input_on_storage(self, operand: Operand, spec: TensorSpec) -> Variable:
        nbytes = max(self._older[operand.storage], operand.offset * item_bytes(spec.dtype) + spec.span_bytes)
        options: dict[str, Any] = {}
        if spec.layout == "strided" and (operand.storage in self._shared or nbytes > spec.span_bytes):
            options = {
                "storage": (operand.storage, nbytes),
                **({"offset": operand.offset} if operand.offset else {}),
            }
        # An optimizer's count of steps stays on the host, as it would in a job on a GPU.
        options["on_host"] = not spec.shape and operand.storage in self._counters
        # With no summary of its own, a view must not overwrite what another has put there.
        is_filled = operand.storage in self._read_storages and operand.content.values is None
        overlaps = is_filled and self._lies_in_known_view(operand, spec)
        self._read_storages.add(operand.storage)
        recipe = None if overlaps else recipe_for(spec, operand.content.values)
        try:
            variable = self._input(spec, recipe, operand.tensor, **options)
        except CannotReplay:
            variable = self._input(spec, recipe_for(spec, operand.content.values), operand.tensor)
        variable.storage = operand.storage
        if operand.content.values is None and recipe is not None and spec.layout == "strided":
            self._guessed.add(variable)
        return variable

    def _lies_in_known_view(self, operand: Operand, spec: TensorSpec) -> bool:
        start = operand.offset * item_bytes(spec.dtype)
        views = self._of_storage[operand.storage]
        # A flat buffer comes first and a neighbour last. Looking at every view would take quadratic time.
        for _, variable in (*views[:8], *views[-8:]):
            if (other := self._specs.get(variable)) and other.layout == "strided":
                other_start = self._stage.values[variable].storage_offset() * item_bytes(other.dtype)
                if other_start <= start and start + spec.span_bytes <= other_start + other.span_bytes:
                    return True
        return False

    def _input(
        self, spec: TensorSpec, recipe: Expression | None, seed: int, letter: str = "x", **options: Any
    ) -> Variable:
        on_host = options.pop("on_host", False) or (spec.device == "cpu" and self._stage.has_host)
        if spec.layout != "strided":
            options = {"layout": torch_constant("layout", spec.layout), "block": list(spec.block)}
            options |= {"nnz": spec.nnz, "dense_dims": spec.dense_dims, "coalesced": spec.coalesced}
        flags = {"on_host": on_host, "pinned": spec.pinned}
        flags |= {"conjugated": spec.conjugated, "negated": spec.negated}
        options |= {name: True for name, on in flags.items() if on}
        options |= {"strides": list(spec.strides)} if spec.strides is not None else {}
        arguments = (torch_constant("dtype", spec.dtype), list(spec.shape), recipe, seed % 2**31)
        expression = Expression(f"{WORKSPACE}.tensor", arguments, options)
        variable = self._stage.variable(letter, NONE, is_input=True)
        try:
            self._stage.values[variable] = self._stage.evaluate(expression)
        except (RuntimeError, ValueError, TypeError, OverflowError, IndexError) as error:
            raise CannotReplay(f"its input {spec} could not be made: {error}") from error
        self._stage.script.inputs[variable], self._specs[variable] = expression, spec
        return variable

    def _alias(self, op: int, operand: Operand, spec: TensorSpec) -> Variable | None:
        """A view that the script took without an operator, as `.data` and FSDP do."""
        if not self._of_storage.get(operand.storage) or spec.layout != "strided":
            return None
        _, base = self._of_storage[operand.storage][-1]
        strides = None if spec.strides is None else list(spec.strides)
        dtype = torch_constant("dtype", spec.dtype)
        expression = Expression("alias", (base, dtype, list(spec.shape), strides, operand.offset))
        try:
            value = self._stage.evaluate(expression)
        except (RuntimeError, AttributeError):
            return None
        variable = self._stage.variable("t", operand.storage)
        self._stage.values[variable] = value
        self._stage.script.statements.append(Statement(op, expression, variable))
        return variable


def _agrees(value: Any, spec: TensorSpec) -> bool:
    if not isinstance(value, torch.Tensor) or value.is_nested:
        return spec.layout == "nested"
    return value.shape == spec.shape and value.dtype is vars(torch).get(spec.dtype)


def _storages_with_several_views(program: Program) -> set[int]:
    """Counting only views that no op gives, since the others come from replaying that op."""
    table = program.table
    _, first = np.unique(table.column("tensor"), return_index=True)
    roots = first[~program.output_mask()[first]]
    storages, views = np.unique(table.column("storage")[roots], return_counts=True)
    return set(storages[views > 1].tolist())


def _storages_used_alone(program: Program) -> set[int]:
    """Those that meet no other storage in any op."""
    storages, owners = program.table.column("storage"), program.table.operand_owners()
    mixed = owners[1:][(owners[1:] == owners[:-1]) & (storages[1:] != storages[:-1])]
    return set(np.setdiff1d(storages, storages[np.isin(owners, mixed)]).tolist())
