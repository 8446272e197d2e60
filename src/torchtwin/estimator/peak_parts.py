"""What a step holds at its peak."""

import re
from collections import Counter, defaultdict

import numpy as np

from torchtwin.estimator.requests import StepRequests
from torchtwin.estimator.storages import Storages, Use
from torchtwin.results.estimate import ModuleMemory, PeakParts
from torchtwin.twin import NONE, JobMemory, Phase, Program

_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")


def peak_parts(step: StepRequests, storages: Storages, job_bytes: int, reserved_bytes: int) -> PeakParts:
    """`job_bytes` is the job's peak of tensors."""
    lives, program, op = step.lives, step.program, int(step.live_bytes.argmax())
    job, table = step.priced.step.job_memory or JobMemory(), step.program.table
    copies = ((lives.born <= op) & (op <= lives.freed)).astype(np.int64)
    copies += (lives.born != NONE) & (lives.freed - lives.ops >= op)  # Left by the step before.
    nbytes = lives.nbytes * copies * step.on_gpu
    parts = {use: int(nbytes[storages.uses == use.value].sum()) for use in Use}
    parts[Use.TEMPORARY] += int(step.live_bytes[op] - nbytes.sum())
    parts[Use.OTHER] = max(parts[Use.OTHER] - job.host_bytes, 0) + job.untouched_bytes

    held = np.flatnonzero((storages.uses == Use.ACTIVATIONS) & (nbytes > 0))
    modules, totals, members = _modules(program), Counter[str](), defaultdict[str, set[str]](set)
    for scope, size in zip(
        table.column("scope")[lives.born[held]].tolist(), nbytes[held].tolist(), strict=True
    ):
        totals[name := _INDEX.sub("*", modules[scope])] += size
        members[name].add(modules[scope])
    beyond = max(job_bytes - sum(parts.values()), 0)
    rest = max(reserved_bytes - sum(parts.values()) - beyond, 0)
    workspaces = min(int(step.workspaces.live_bytes()[op]), rest)
    return PeakParts(
        **{f"{use.name.lower()}_bytes": size for use, size in parts.items()},
        beyond_step_bytes=beyond,
        workspace_bytes=workspaces,
        fragmentation_bytes=rest - workspaces,
        activations_by_module=[
            ModuleMemory(name or None, len(members[name]), size) for name, size in totals.most_common()
        ],
        phase=Phase(table.column("phase")[op]).name.lower(),
        op=program.calls[table.column("call")[op]].name,
        module=modules[table.column("scope")[op]] or None,
    )


def _modules(program: Program) -> list[str]:
    """The innermost around each scope, and last for none."""
    names = [""] * (len(program.scopes) + 1)
    for number, scope in enumerate(program.scopes):
        names[number] = scope.name if scope.kind == "module" else names[scope.parent]
    return names
