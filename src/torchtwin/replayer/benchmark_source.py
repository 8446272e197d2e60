"""The source of a benchmark that needs only torch."""

import torch

from torchtwin.replayer import coverage
from torchtwin.replayer.benchmark_folder import RUNTIME_PACKAGE, BenchmarkSource
from torchtwin.replayer.cohort import check_together, group_table, step_index
from torchtwin.replayer.options import ReplayOptions
from torchtwin.replayer.runtime.switches import SWITCHES
from torchtwin.replayer.script import Expression, Name, source_of
from torchtwin.replayer.single import prepared
from torchtwin.twin import Step, Twin, main_device

_HEADER = f'''"""One step of a recorded PyTorch job, on made-up values. See README.md.

`w` is the workspace. It holds the inputs (x), the index tensors (c), and the results (t) that pass between
functions. `w.host(n)` does n units of plain Python, in place of the job's own code between operators.
"""

import warnings

warnings.filterwarnings("ignore", "Failed to initialize NumPy")

import torch

from {RUNTIME_PACKAGE} import values
from {RUNTIME_PACKAGE}.command import Program, main
from {RUNTIME_PACKAGE}.equivalents import equivalent
from {RUNTIME_PACKAGE}.layouts import alias
from {RUNTIME_PACKAGE}.loops import generated
from {RUNTIME_PACKAGE}.operators import operator
from {RUNTIME_PACKAGE}.workspace import placeholder'''


def benchmark_source(twin: Twin, options: ReplayOptions) -> BenchmarkSource:
    """With several ranks the benchmark communicates. One rank's collectives are left out."""
    ranks = twin.ranks
    together = len(ranks) > 1
    if together:
        check_together(twin, options.step)
    steps = [rank.steps[step_index(twin, rank, options.step)] for rank in ranks]
    groups, own_groups = group_table(twin)
    definitions, programs, summary = [_HEADER], list[Expression](), None
    written: dict[bytes, tuple[str, int]] = {}
    for rank, step in zip(ranks, steps, strict=True):
        if step.program.fingerprint not in written:
            suffix = f"_of_rank_{rank.rank}" if together else ""
            with prepared(step, twin.environment, options, communicate=together) as replica:
                definitions += replica.code(suffix).definitions
            written[step.program.fingerprint] = (suffix, replica.page_faults)
            script = replica.script
            summary = summary or BenchmarkSource(
                "",
                len(ranks),
                len(step.program),
                len(script.replayed),
                coverage.time_coverage(step, script)[0],
                *coverage.notes(step, script),
                replica.memory_bytes,
                script.work_s,
                script.warnings,
                str(torch.__version__).partition("+")[0],
            )
        suffix, page_faults = written[step.program.fingerprint]
        details = {"page_faults": page_faults, **({"groups": own_groups[rank.rank]} if together else {})}
        programs.append(Expression("Program", (Name(f"make_inputs{suffix}"), Name(f"step{suffix}")), details))
    assert summary is not None
    ending = _ending(twin, steps[0], programs, groups if together else [])
    return summary._replace(source="\n\n\n".join(filter(None, [*definitions, ending])) + "\n")


def _ending(twin: Twin, step: Step, programs: list[Expression], groups: list[tuple[int, ...]]) -> str:
    recorded = {**twin.environment.switches, "threads": twin.environment.threads}
    settings = {name: value for name, value in recorded.items() if name in SWITCHES and value is not None}
    device = "cpu" if main_device(step.program) == "cpu" else "cuda"
    return "\n".join(
        [
            "RANKS = [",
            *(f"    {source_of(program, {})}," for program in programs),
            "]",
            f"GROUPS = {source_of(list(map(list, groups)), {})}",
            "SETTINGS = {",
            *(f"    {source_of(name, {})}: {source_of(value, {})}," for name, value in settings.items()),
            "}",
            "",
            'if __name__ == "__main__":',
            f"    main(RANKS, {device!r}, SETTINGS, GROUPS)",
        ]
    )
