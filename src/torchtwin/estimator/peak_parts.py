"""What a step holds at its peak."""

import re
from collections import Counter, defaultdict

import numpy as np
from msgspec.structs import replace

from torchtwin.estimator.requests import StepRequests
from torchtwin.estimator.storages import Storages, Use
from torchtwin.results.estimate import ModuleMemory, PeakParts
from torchtwin.twin import NONE, JobMemory, Scope
from torchtwin.twin.attribution import PHASE_NAMES, phases, scope_names

_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")
_WRAPPER = re.compile(r"\._(fsdp|checkpoint)_wrapped_module")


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
    names, modules = scope_names(program), program.enclosing("module")
    scopes = [replace(scope, name=name) for scope, name in zip(program.scopes, names, strict=True)]
    scopes.append(Scope("module", ""))
    makers = [scopes[number] for number in modules[lives.born[held]].tolist()]
    beyond = max(job_bytes - sum(parts.values()), 0)
    rest = max(reserved_bytes - sum(parts.values()) - beyond, 0)
    workspaces = min(int(step.workspaces.live_bytes()[op]), rest)
    return PeakParts(
        **{f"{use.name.lower()}_bytes": size for use, size in parts.items()},
        beyond_step_bytes=beyond,
        workspace_bytes=workspaces,
        fragmentation_bytes=rest - workspaces,
        activations_by_module=_by_module(makers, nbytes[held].tolist()),
        phase=PHASE_NAMES[phases(program)[op]],
        op=program.calls[table.column("call")[op]].name,
        module=_name(scopes[modules[op]]) or None,
    )


def _by_module(makers: list[Scope], sizes: list[int]) -> list[ModuleMemory]:
    """Modules of one class count together if their paths differ only in numbers."""
    alike = defaultdict[tuple[str, str], Counter[str]](Counter)
    for module, size in zip(makers, sizes, strict=True):
        alike[_INDEX.sub("*", name := _name(module)), module.type][name] += size
    rows = []
    for (_, kind), own in alike.items():
        parts = zip(*(name.split(".") for name in own), strict=False)
        path = ".".join(each[0] if len(set(each)) == 1 else "*" for each in parts)
        rows.append(ModuleMemory(path or None, kind or None, len(own), own.total()))
    return sorted(rows, key=lambda row: -row.bytes)


def _name(module: Scope) -> str:
    return _WRAPPER.sub("", module.name)
