"""What rules may ask about an expression. A run answers where there was one, and else the source does."""

import ast
import re
from collections.abc import Iterator, Mapping

from torchtwin.diagnosis.protocol import Kind, Line, Run, Sighting, Span
from torchtwin.diagnosis.source.files import N, file_of
from torchtwin.diagnosis.source.inference import Inference
from torchtwin.diagnosis.source.project import Project
from torchtwin.diagnosis.source.syntax import (
    Loop,
    Scope,
    ancestors,
    argument,
    below,
    builtin,
    called,
    dotted,
    function_name,
    is_literal,
    is_stored,
    last_name,
    mentions,
    noted,
    receiver,
    repeated_parts,
    within,
)

Sightings = Mapping[str, Mapping[Span, Sighting]]

_LOGS = re.compile(
    r"(^|[._])(p?print\w*|log|logger|logging|writer|wandb|mlflow|tqdm|warn\w*|set_postfix\w*|set_description"
    r"|add_scalars?|format|write|log_\w+)($|\.)",
    re.IGNORECASE,
)
_SWITCH = re.compile(r"verbose|debug|(^|_)log(_|ging|$)", re.IGNORECASE)


class Facts:
    def __init__(
        self,
        project: Project,
        sightings: Sightings | None = None,
        steps: int = 0,
        *,
        used_device: bool = False,
        run: Run | None = None,
    ) -> None:
        self.project, self.run = project, run or Run()
        self.ran = sightings is not None
        self._sightings, self._steps = sightings or {}, steps
        self._inference = Inference(project)
        self._in_step: dict[ast.AST, bool] = {}
        everything = (each for file in self._sightings.values() for each in file.values())
        self.used_device = used_device or any(each.kind.on_device for each in everything)

    def sighting(self, node: ast.AST | None) -> Sighting | None:
        if not isinstance(node, ast.expr):
            return None
        span = (node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0)
        return self._sightings.get(str(file_of(node).path), {}).get(span)

    def code_at(self, line: Line | None) -> ast.expr | ast.stmt | None:
        file = next((each for each in self.project.files if line and str(each.path) == line[0]), None)
        return file.code_at(line[1]) if file and line else None

    def prepares(self, node: ast.AST) -> bool:
        """Whether a run saw it under a loader, or in a thread beside the step's."""
        return any(seen.prepares for seen in map(self.sighting, below(node, ast.expr)) if seen)

    def kind(self, node: ast.AST | None) -> Kind:
        seen = self.sighting(node)
        return seen.kind if seen else self._inference.kind(node)

    def is_tensor(self, node: ast.AST | None) -> bool:
        return self.kind(node).type == "tensor"

    def on_device(self, node: ast.AST | None) -> bool:
        """Whether it is a tensor on the device; if the run used none, whether it would be."""
        if not self.is_tensor(node):
            return False
        return bool(self.kind(node).on_device) if self.used_device else not self._surely_on_host(node)

    def on_host(self, node: ast.AST | None) -> bool:
        return self.is_tensor(node) and not self.on_device(node)

    def moved(self, call: ast.AST | None) -> ast.expr | None:
        """What `call` sends to the device, if it is `.cuda()` or `.to(device)`."""
        if not isinstance(call, ast.Call) or called(call) not in ("to", "cuda"):
            return None
        place = argument(call, 0, "device")
        named = self.kind(place).type in ("device", "str", "int") and not is_literal(place, "cpu")
        arrives = self.on_device(call) or not self.used_device
        return receiver(call) if (named or called(call) == "cuda") and arrives else None

    def read_back(self, call: ast.AST | None) -> ast.expr | None:
        """The tensor that `call` turns into one Python number."""
        if not isinstance(call, ast.Call):
            return None
        if builtin(call) in ("float", "int") and len(call.args) == 1:
            return call.args[0] if self.is_tensor(call.args[0]) else None
        unsure = self.kind(receiver(call)).type == "other" and not self.ran
        return (
            receiver(call) if called(call) == "item" and (unsure or self.is_tensor(receiver(call))) else None
        )

    def count(self, node: ast.AST) -> float | None:
        """How often it runs in a step. None without a run."""
        seen = self.sighting(node)
        return None if not self.ran else seen.count / self._steps if seen else 0.0

    def passes(self, loop: Loop) -> float | None:
        """How often its body runs in a step."""
        counts = (self.count(each) for each in below(repeated_parts(loop)[0], ast.expr))
        return next((count for count in counts if count), 0.0) if self.ran else None

    def in_step(self, node: ast.AST) -> bool:
        """Whether it runs in every step, or in most."""
        if not self.ran:
            return self._in_step_by_source(node)
        seen = next(filter(None, map(self.sighting, below(node, ast.expr))), None)
        own = self.sighting(node) if isinstance(node, ast.Call | ast.Subscript | ast.Name) else seen
        return own is not None and own.steps * 2 > self._steps

    def hot(self, *types: type[N]) -> Iterator[N]:
        return filter(self.in_step, self.project.all(*types))

    def is_logging(self, node: ast.AST) -> bool:
        """Whether its value goes straight into a message."""
        for above in ancestors(node):
            if isinstance(above, ast.JoinedStr | ast.Raise):
                return True
            name = dotted(above.func) or called(above) if isinstance(above, ast.Call) else ""
            if _LOGS.search(name) and not name.startswith(("torch.", "math.", "np.", "F.")):
                return True
        return False

    def _in_step_by_source(self, node: ast.AST) -> bool:
        if node not in self._in_step:
            self._in_step[node] = self.project.in_step(node) and not _is_occasional(node)
        return self._in_step[node]

    def _surely_on_host(self, node: ast.AST | None) -> bool:
        name = "" if node is None else function_name(node)
        in_loading = re.search("__getitem__|collate", name) or name in self.project.collators
        in_loading = in_loading or (node is not None and self.prepares(node))
        return bool(in_loading) or self._inference.kind(node).on_device is False


def _is_occasional(node: ast.AST) -> bool:
    """Under a test such as `step % 100 == 0`, a switch for logging, or `self.table is None`."""
    for above in ancestors(node):
        if isinstance(above, Scope):
            break
        if isinstance(above, ast.If | ast.IfExp) and not within(node, above.test) and _is_switch(above.test):
            return True
        if isinstance(above, ast.If) and _sets_up(above) and any(within(node, each) for each in above.body):
            return True
    return False


@noted
def _sets_up(choice: ast.If) -> bool:
    """Whether it fills an attribute that it finds empty."""
    match choice.test:
        case ast.Compare(ast.Attribute() as kept, [ast.Is()], [ast.Constant(None)]):
            return any(is_stored(use) for use in mentions(choice, dotted(kept) or ""))
    return False


@noted
def _is_switch(test: ast.expr) -> bool:
    periodic = any(isinstance(each.op, ast.Mod) for each in below(test, ast.BinOp))
    return periodic or any(_SWITCH.search(last_name(each)) for each in below(test, ast.expr))
