"""Writing a script as straight-line Python, in functions that follow the model's scopes.

The same text serves `replay` and `generate`, so the benchmark that is handed out is the one that was tested.
"""

import re
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field

from torchtwin.replayer.script import (
    WORKSPACE,
    Expression,
    Script,
    Targets,
    Variable,
    source_of,
    variables_in,
)
from torchtwin.twin import Ints, Phase, Program
from torchtwin.twin.liveness import Lifetimes

_STATEMENTS_IN_A_FUNCTION = (30, 400)
_STATEMENTS_TO_COMPILE = 4000
_INPUTS_IN_A_FUNCTION = 1000


@dataclass
class Code:
    definitions: list[str]
    """Top-level statements. They define `make_inputs` and `step`, each with the suffix that was asked for."""
    compiled: list[str]
    """The functions that stand for code under `torch.compile`."""
    host_units: int


@dataclass
class _Function:
    name: str
    start: int
    is_compiled: bool
    lines: list[str] = field(default_factory=list)


def write_code(
    script: Script,
    program: Program,
    lives: Lifetimes,
    units: Ints,
    *,
    compile: bool = False,
    suffix: str = "",
) -> Code:
    functions = _divide(script, program, compile, suffix)
    starts = [function.start for function in functions]
    frees = _Frees(script, lives)
    names = {
        variable: variable.name
        if not variable.is_input and bisect_right(starts, first) == bisect_right(starts, frees.last[variable])
        else f"{WORKSPACE}.{variable.name}"
        for variable, first in frees.first.items()
    }
    units_due, spent, done_until = units.cumsum().tolist(), 0, 0
    for position, statement in enumerate(script.statements):
        function = functions[bisect_right(starts, position) - 1]
        owed, done_until = units_due[statement.op] - done_until, units_due[statement.op]
        if owed and not function.is_compiled:
            function.lines.append(f"{WORKSPACE}.host({owed})")
            spent += owed
        targets = _targets(statement.targets, names, frees.wanted)
        function.lines.append(f"{targets} = " * (targets != "_") + source_of(statement.expression, names))
        function.lines += frees.lines_after(position, names)
    tail = units_due[-1] - done_until
    ending = [f"{WORKSPACE}.host({tail})"] * (tail > 0)
    step = [f"{function.name}({WORKSPACE})" for function in functions] + ending

    called = {statement.expression.function for statement in script.statements}
    operators = [f"{name} = {source_of(how, {})}" for name, how in script.functions.items() if name in called]
    inputs = [f"{names[v]} = {source_of(how, {})}" for v, how in script.inputs.items() if v in frees.first]
    definitions = ["\n".join(operators), *_input_functions(inputs, suffix)]
    definitions += [_define(function.name, function.lines) for function in functions]
    definitions.append(_define(f"step{suffix}", step))
    return Code(definitions, [function.name for function in functions if function.is_compiled], spent + tail)


class _Frees:
    """When to let go of each variable.

    Each goes at its last use: holding every tensor slows a GPT-2 step by 12%. Where the script held the
    memory for longer, as it holds the last batch's outputs, one variable stays until then.
    """

    def __init__(self, script: Script, lives: Lifetimes) -> None:
        self.first: dict[Variable, int] = {}
        self.last: dict[Variable, int] = {}
        self.wanted: set[Variable] = set()
        for position, statement in enumerate(script.statements):
            used = variables_in(statement.expression)
            self.wanted.update(used)
            for variable in (*used, *variables_in(statement.targets)):
                self.first.setdefault(variable, position)
                self.last[variable] = position
        self._lingering: defaultdict[int, list[Variable]] = defaultdict(list)
        self._handed_over: set[Variable] = set()
        self._hold(script, lives)
        for statement in (each for each in script.statements if type(each.targets) is tuple):
            # An unused result beside a used one gets a name and is freed, since `_` would keep it alive.
            if not self.wanted.isdisjoint(variables_in(statement.targets)):
                self.wanted.update(variables_in(statement.targets))
        self._ending: defaultdict[int, list[Variable]] = defaultdict(list)
        for variable, position in self.last.items():
            if variable in self.wanted and not variable.is_input:
                self._ending[position].append(variable)

    def lines_after(self, position: int, names: dict[Variable, str]) -> list[str]:
        if position not in self._ending and position not in self._lingering:
            return []
        ending = self._ending.get(position, [])
        lines = [f"{WORKSPACE}.old_{variable.name} = None" for variable in self._lingering.get(position, ())]
        lines += [f"{WORKSPACE}.old_{v.name} = {names[v]}" for v in ending if v in self._handed_over]
        return [*lines, " = ".join(names[variable] for variable in ending) + " = None"] if ending else lines

    def _hold(self, script: Script, lives: Lifetimes) -> None:
        ops = [statement.op for statement in script.statements]
        keepers = {v.storage: v for v in sorted(self.last, key=self.last.__getitem__) if not v.is_input}
        held = (lives.born >= 0) & (lives.freed > lives.last_use) & ~lives.handed_on
        for storage, freed in zip(lives.storage[held].tolist(), lives.freed[held].tolist(), strict=True):
            if keeper := keepers.get(storage):
                self.wanted.add(keeper)
                self.last[keeper] = max(self.last[keeper], bisect_right(ops, freed) - 1)
                if freed >= lives.ops:
                    self._handed_over.add(keeper)
                    self._lingering[max(bisect_right(ops, freed - lives.ops) - 1, 0)].append(keeper)


def _targets(
    targets: Targets, names: dict[Variable, str], wanted: set[Variable], nested: bool = False
) -> str:
    if isinstance(targets, Variable):
        return names[targets] if targets in wanted else "_"
    if targets is None or wanted.isdisjoint(variables_in(targets)):
        return "_"
    words = ", ".join(_targets(item, names, wanted, True) for item in targets) + "," * (len(targets) == 1)
    return f"({words})" if nested else words


def _divide(script: Script, program: Program, compile: bool, suffix: str) -> list[_Function]:
    scopes, phases = program.table.column("scope").tolist(), program.table.column("phase").tolist()
    chains = {scope: program.scope_chain(scope) for scope in set(scopes)}
    marked = {scope for scope, chain in chains.items() if any(each.kind == "compiled" for each in chain)}
    blocks = {
        scope: _block_of([each.name for each in chain if each.kind == "module"])
        for scope, chain in chains.items()
    }
    fewest, most = _STATEMENTS_IN_A_FUNCTION
    functions: list[_Function] = []
    previous = None
    for position, statement in enumerate(script.statements):
        scope, phase = scopes[statement.op], phases[statement.op]
        # Where the job itself compiled nothing, all of the model is compiled.
        in_model = scope in marked if marked else phase in (Phase.FORWARD, Phase.BACKWARD)
        is_compiled = compile and in_model and _is_operator(statement.expression)
        part = (phase, is_compiled, "" if is_compiled else blocks[scope])
        size = position - functions[-1].start if functions else 0
        is_full = size >= (_STATEMENTS_TO_COMPILE if is_compiled else most)
        if previous is None or part[:2] != previous[:2] or is_full or (part != previous and size >= fewest):
            words = re.sub(r"[^a-z0-9]+", "_", part[2].lower())[-40:].strip("_")
            name = "_".join(filter(None, (Phase(phase).name.lower(), str(len(functions) + 1), words)))
            functions.append(_Function(name + suffix, position, is_compiled))
            previous = part
    return functions


def _is_operator(expression: Expression) -> bool:
    return not expression.function.startswith((f"{WORKSPACE}.", "alias"))


def _block_of(modules: list[str]) -> str:
    """The first numbered module, which is usually a layer; or else the one just inside the model."""
    numbered = (name for name in modules if name.rpartition(".")[2].isdigit())
    return next(numbered, modules[:2][-1] if modules else "").partition(".")[2]


def _input_functions(lines: list[str], suffix: str) -> list[str]:
    if len(lines) <= _INPUTS_IN_A_FUNCTION:
        return [_define(f"make_inputs{suffix}", lines)]
    starts = range(0, len(lines), _INPUTS_IN_A_FUNCTION)
    parts = [_define(f"inputs_from_{at}{suffix}", lines[at : at + _INPUTS_IN_A_FUNCTION]) for at in starts]
    return [
        *parts,
        _define(f"make_inputs{suffix}", [f"inputs_from_{at}{suffix}({WORKSPACE})" for at in starts]),
    ]


def _define(name: str, lines: list[str]) -> str:
    return "\n    ".join([f"def {name}({WORKSPACE}):", *(lines or ["pass"])])
