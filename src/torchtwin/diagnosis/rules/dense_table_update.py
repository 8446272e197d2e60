"""An embedding table of which a step reads a few rows, and then writes a gradient and an update for all."""

import ast
from collections.abc import Iterator
from functools import partial

from torchtwin.diagnosis.protocol import Line, Profile, Table
from torchtwin.diagnosis.rules import Match, Rule
from torchtwin.diagnosis.source import edits
from torchtwin.diagnosis.source import syntax as s
from torchtwin.diagnosis.source.facts import Facts

_MOSTLY_UNUSED = 0.1
_LEAST_SHARE = 0.05
_MANY_ROWS = 300_000
"""More than any vocabulary of words, whose table often serves as the output layer too."""
_TABLES = ("Embedding", "EmbeddingBag")


def find(facts: Facts) -> Iterator[Match]:
    by_line: dict[Line, list[Table]] = {}
    for table in facts.run.tables:
        by_line.setdefault(table.made_at, []).append(table)
    for line, made in by_line.items():
        tables = [each for each in made if each.rows_used < _MOSTLY_UNUSED * each.rows]
        if tables and (code := facts.code_at(line)):
            calls = [call for call in s.below(code, ast.Call) if s.called(call) in _TABLES]
            used, rows = sum(each.rows_used for each in tables), sum(each.rows for each in tables)
            yield Match(
                calls[0] if calls else code,
                f"a step uses {used:,} rows, and the gradient and the update cover all {rows:,}",
                partial(_rewrite, facts, calls, made),
                least_share=_LEAST_SHARE,
                measured=partial(_share_of_step, tables),
            )
    for call in () if facts.ran else facts.project.all(ast.Call):
        if s.called(call) in _TABLES and s.qualified(call).startswith("torch.") and _is_dense(call):
            size = getattr(s.argument(call, 0, "num_embeddings"), "value", None)
            if isinstance(size, int) and size >= _MANY_ROWS:
                yield Match(call, f"the gradient and the update of every step cover all {size:,} rows")


def _is_dense(call: ast.Call) -> bool:
    return not s.has_unpacking(call) and s.argument(call, 6, "sparse") is None


def _share_of_step(tables: list[Table], profile: Profile) -> float:
    return sum(
        (profile.tables_share * each.share_of_tables + profile.optimizer_share * each.share_of_parameters)
        * (1 - each.rows_used / each.rows)
        for each in tables
    )


def _rewrite(facts: Facts, calls: list[ast.Call], tables: list[Table]) -> list[edits.Edit]:
    for table in tables:
        edits.require(
            table.takes_sparse,
            f"{table.optimizer}, as it is set, moves unused rows too, so a sparse update would train otherwise",
        )
    edits.require(calls and all(map(_is_dense, calls)), "whether it is sparse is decided elsewhere")
    edits.require(
        not facts.project.says("clip_grad", ".grad"), "the script works on gradients, and needs them dense"
    )
    edits.require(
        not facts.project.says("DistributedDataParallel", "fsdp"), "NCCL cannot reduce sparse gradients"
    )
    return [edit for call in calls for edit in edits.add_keyword(call, "sparse=True")]


RULE = Rule(
    "dense-table-update",
    "Give the table sparse=True, and an optimizer that takes that: SGD, Adagrad or SparseAdam.",
    find,
    order=6,
)
