"""Running every rule over a project."""

import ast
from dataclasses import dataclass, field

from torchtwin.agent.script import shown_path
from torchtwin.diagnosis.rules import Match, Rule, all_rules
from torchtwin.diagnosis.source.asynchrony import unguarded_work
from torchtwin.diagnosis.source.edits import Edit, UnsafeError, require
from torchtwin.diagnosis.source.facts import Facts
from torchtwin.diagnosis.source.files import SourceFile, file_of
from torchtwin.diagnosis.source.syntax import below, lines_of, shown, statement_of
from torchtwin.results.base import Provenance
from torchtwin.results.diagnose import Finding

INSTALLED = "it is in an installed package"
_MOST_LINES_SHOWN = 8
_GPU_DOMINATES = 10
_EFFECTS = ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await


@dataclass(eq=False)
class Candidate:
    rule: Rule
    match: Match
    edits: list[Edit] = field(default_factory=list)
    obstacle: str | None = None
    """Why a pattern that can have a rewrite has none here."""
    host_ms: float | None = None
    gpu_ms: float | None = None
    waits: int = 0
    """For the GPU, in a step."""
    is_installed: bool = False
    prepares: bool = False
    """It ran where batches are made."""

    @property
    def file(self) -> SourceFile:
        return file_of(self.match.node)

    @property
    def line(self) -> int:
        return self.match.node.lineno

    @property
    def cost_ms(self) -> float | None:
        return self.gpu_ms if self.provenance == "estimated" else self.host_ms

    @property
    def provenance(self) -> Provenance | None:
        """What was measured here comes first, unless it is nothing beside the cost on a GPU."""
        if self.host_ms is not None and self.host_ms * _GPU_DOMINATES >= (self.gpu_ms or 0):
            return "measured"
        return None if self.gpu_ms is None else "estimated"

    def finding(self) -> Finding:
        lines = lines_of(self.match.node)[:_MOST_LINES_SHOWN]
        code = [self.file.lines[number - 1].rstrip() for number in lines]
        margin = min(len(text) - len(text.lstrip()) for text in code if text)
        cell, line = self.file.place(self.line)
        return Finding(
            rule=self.rule.name,
            file=shown_path(self.file.path),
            line=line,
            cell=cell,
            cost_ms=self.cost_ms,
            fixable=bool(self.edits),
            provenance=self.provenance,
            gpu_ms=self.gpu_ms,
            code="\n".join(text[margin:] for text in code),
            evidence=self.match.evidence,
            fix=self.rule.advice,
            left_alone=self.obstacle,
        )


def find_candidates(facts: Facts, *, is_installed: bool = False) -> list[Candidate]:
    candidates: list[Candidate] = []
    accounted: set[ast.AST] = set()
    unguarded = unguarded_work(facts)
    for rule in all_rules().values():
        found = [Candidate(rule, match) for match in rule.find(facts) if not _is_in(accounted, match)]
        for candidate in found:
            accounted.update(candidate.match.also)
        for candidate in (each for each in found if not is_ignored(each)):
            candidate.is_installed = is_installed
            candidate.prepares = facts.ran and facts.prepares(candidate.match.node)
            candidate.obstacle = INSTALLED if is_installed else None
            candidates.append(candidate if is_installed else _with_rewrite(facts, candidate, unguarded))
    return candidates


def costliest_first(candidates: list[Candidate]) -> list[Candidate]:
    return sorted(
        candidates, key=lambda each: (each.cost_ms is None, -(each.cost_ms or 0), each.file.path, each.line)
    )


def _is_in(accounted: set[ast.AST], match: Match) -> bool:
    # A test such as `lengths[i] > 0` is the read that it holds.
    parts = ast.iter_child_nodes(match.node) if isinstance(match.node, ast.Compare) else ()
    return any(node in accounted for node in (match.node, *parts))


def is_ignored(candidate: Candidate) -> bool:
    statement = statement_of(candidate.match.node)
    body = getattr(statement, "body", None)
    lines = (
        range(statement.lineno, max(body[0].lineno, statement.lineno + 1)) if body else lines_of(statement)
    )
    return candidate.file.ignores(candidate.rule.name, lines)


def _with_rewrite(facts: Facts, candidate: Candidate, unguarded: ast.Call | None) -> Candidate:
    if candidate.match.rewrite is None:
        return candidate
    try:
        # Rewrites move code, which must then have no effect where it stood.
        parts = [
            each for node in (candidate.match.node, *candidate.match.also) for each in below(node, ast.expr)
        ]
        require(
            not any(isinstance(each, _EFFECTS) for each in parts), "it holds a `:=`, a `yield` or an `await`"
        )
        for each in parts:
            if (seen := facts.sighting(each)) and not seen.always_tensor:
                raise UnsafeError(f"{shown(each)} is not always a tensor")
        if unguarded and candidate.rule.device:
            place = f"{file_of(unguarded).path.name}:{unguarded.lineno}"
            raise UnsafeError(f"{shown(unguarded)} at {place} may count on the host waiting here")
        edits = candidate.match.rewrite()
        require(
            not any(each.file.is_magic(each.start, each.end) for each in edits),
            "it stands in a notebook's magic",
        )
        candidate.edits = edits
    except UnsafeError as error:
        candidate.obstacle = str(error)
    return candidate
