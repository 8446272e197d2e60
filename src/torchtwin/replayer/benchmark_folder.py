"""The folder of a generated benchmark: its source, its runtime and its README. No torch here."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

from torchtwin.errors import Notice
from torchtwin.redaction.text import redact
from torchtwin.replayer import runtime
from torchtwin.results import GenerateResult
from torchtwin.results.replay import OpNote

RUNTIME_PACKAGE = "twin_runtime"


class BenchmarkSource(NamedTuple):
    source: str
    ranks: int
    ops_total: int
    ops_replayed: int
    time_coverage: float | None
    skipped: list[OpNote]
    substituted: list[OpNote]
    memory_bytes: int
    work_s: float
    """About what a step takes on this machine's CPU."""
    warnings: list[Notice]
    torch_version: str


def write_benchmark(benchmark: BenchmarkSource, result: GenerateResult, folder: Path) -> None:
    (folder / "benchmark.py").write_text(benchmark.source, encoding="utf-8")
    (folder / "README.md").write_text(_readme(result, benchmark.torch_version), encoding="utf-8")
    source = Path(runtime.__file__).parent
    shutil.copytree(
        source,
        folder / RUNTIME_PACKAGE,
        ignore=shutil.ignore_patterns("__pycache__"),
        copy_function=shutil.copyfile,
    )


def _readme(result: GenerateResult, version: str) -> str:
    took = "" if result.recorded_step_ms is None else f", where a step took {result.recorded_step_ms:,.2f} ms"
    by_time = (
        ""
        if result.time_coverage is None
        else f", which took {result.time_coverage:.1%} of its profiled time"
    )
    ranks = f"""
It has {result.ranks} ranks, and starts them on this machine. For several machines, start `benchmark.py` itself
under `torchrun` or `srun`, with {result.ranks} processes in all.
"""
    return f"""# A benchmark of one PyTorch step

`benchmark.py` calls the operators of one step of a real job, with their shapes, types, strides and data flow, on
made-up values. It holds none of the job's weights, data or code. It needs only PyTorch, and was made with {version}.

    python benchmark.py [--device cpu|cuda] [--threads N] [--iterations N] [--no-host] [--json]

It prints the median time of a step. `--no-host` leaves out the plain Python that stands for the job's own code.
{ranks if result.ranks > 1 else ""}
- Recorded on {_code(result.recorded_on)}{took}.
- It runs {result.ops_replayed:,} of the step's {result.ops_total:,} operators{by_time}.
- It needs about {result.needed_memory_bytes / 2**20:,.0f} MiB for tensors.
{_section("Left out", result.skipped)}{_section("Substituted on the machine that made it", result.substituted)}
Written by torchtwin. `twin_runtime` is under the Apache License 2.0.
"""


def _section(title: str, notes: list[OpNote]) -> str:
    lines = [f"- {_code(note.op)} × {note.count:,}: {_code(note.reason)}\n" for note in notes]
    return f"\n## {title}\n\n{''.join(lines)}" if notes else ""


def _code(text: str) -> str:
    """Text from the twin, where Markdown cannot act on it."""
    return "`" + re.sub(r"[^ -~]|`", "?", redact(text))[:200] + "`"
