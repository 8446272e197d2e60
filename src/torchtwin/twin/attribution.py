"""The module and the phase that a report charges each op to."""

import numpy as np

from torchtwin.ops import Family, family
from torchtwin.twin.columns import Ints
from torchtwin.twin.program import NONE, Phase, Program

PHASE_NAMES = (*(phase.name.lower() for phase in Phase), "after backward")
AFTER_BACKWARD = len(Phase)

_MODEL_WORK = (Family.GEMM, Family.CONVOLUTION, Family.ATTENTION)


def scope_names(program: Program) -> list[str]:
    """A module that several share is recorded under its first caller's name. Here it takes that of each caller."""
    recorded = {scope.name for scope in program.scopes if scope.kind == "module"}
    names, callers = [], [("", "")] * (len(program.scopes) + 1)
    for number, scope in enumerate(program.scopes):
        name, callers[number] = scope.name, callers[scope.parent]
        if scope.kind == "module":
            name = _as_called(name, *callers[number], recorded)
            callers[number] = scope.name, name
        names.append(name)
    return names


def _as_called(name: str, caller: str, caller_as_called: str, recorded: set[str]) -> str:
    if not caller:
        return name
    if f"{name}.".startswith(f"{caller}."):
        return caller_as_called + name[len(caller) :]
    if caller.startswith(f"{name}.") or recorded.isdisjoint(owners(name)):
        return name
    own = f"{caller_as_called}.{name.rpartition('.')[2]}"
    return f"{own} (shared)" if own in recorded else own


def owners(name: str) -> list[str]:
    """The paths above a module's, outermost first."""
    return [name[:at] for at, letter in enumerate(name) if letter == "."]


def phases(program: Program) -> Ints:
    """For each op, its place in PHASE_NAMES.

    An op of no known phase is recorded as forward. After a backward pass, a run of those that calls no module and
    multiplies nothing is something else: gradients being sent or scaled, or logging.
    """
    phase = program.table.column("phase").copy()
    if not (backward := np.flatnonzero(phase == Phase.BACKWARD)).size:
        return phase
    is_model = program.of_each_op(lambda call: family(call) in _MODEL_WORK) | (
        program.enclosing("module", "compiled") != NONE
    )
    run = np.cumsum(np.diff(phase, prepend=NONE) != 0)
    is_other = np.bincount(run, is_model)[run] == 0
    phase[(phase == Phase.FORWARD) & is_other & (np.arange(len(phase)) > backward[0])] = AFTER_BACKWARD
    return phase
