"""`generate`: write a twin out as a benchmark that needs only torch."""

import math
from collections.abc import Mapping
from pathlib import Path

from torchtwin.agent.pacing import PacedJob
from torchtwin.api.arguments import listed
from torchtwin.api.busy import watching_load
from torchtwin.api.inputs import protects_inputs
from torchtwin.api.sources import load_part
from torchtwin.errors import Notice, TorchtwinError
from torchtwin.files import PathLike, atomic_folder, check_output
from torchtwin.formats.inputs import Inputs
from torchtwin.replayer.benchmark_folder import BenchmarkSource, write_benchmark
from torchtwin.replayer.cohort import step_index
from torchtwin.replayer.isolation import Workers, one_step_of, perform_apart
from torchtwin.replayer.options import ReplayOptions, Task
from torchtwin.replayer.turns import Turns, step_time
from torchtwin.results import GenerateResult
from torchtwin.twin import Twin, main_device
from torchtwin.twin.passes import Part, PhaseName, parse_swaps

_SLOWEST_TIMED_S = 5


@protects_inputs
def generate(
    inputs: Inputs,
    output: PathLike,
    *,
    anonymize: bool = False,
    seconds: float = 3.0,
    only: str | None = None,
    ops: str | None = None,
    phase: PhaseName | None = None,
    without: str | None = None,
    dtypes: Mapping[str, str] | None = None,
    step: int | None = None,
    rank: int | None = None,
    salvage: bool = False,
    force: bool = False,
) -> GenerateResult:
    """Write `benchmark.py`, its runtime and a README into the folder `output`.

    The step is rehearsed here first, so that every operator in the benchmark is known to run. The benchmark is
    then timed for `seconds`, in turns with the replay of the input as it is.
    """
    if not 0 <= seconds < math.inf:
        raise TorchtwinError(f"seconds must be 0 or more, not {seconds}.")
    paths: list[PathLike] = listed(inputs)
    check_output(output, force=force, folder=True, keep=paths)
    plain = load_part(paths, Part(only, ops, phase), salvage=salvage)
    twin = load_part(paths, Part(only, ops, phase), salvage=salvage, anonymous=True) if anonymize else plain
    if rank is not None or len(twin.ranks) == 1:
        plain, twin = (one_step_of(each, each.rank(rank), step) for each in (plain, twin))
        step = None
    recorded = twin.ranks[0].steps[step_index(twin, twin.ranks[0], step)]
    options = ReplayOptions(dtypes=parse_swaps(dtypes or {}), step=step, torch_only=True, without=without)
    benchmark = perform_apart(twin, Task("hand_out", options), BenchmarkSource)
    device = main_device(recorded.program)
    result = GenerateResult(
        output=str(output),
        ranks=benchmark.ranks,
        ops_total=benchmark.ops_total,
        ops_replayed=benchmark.ops_replayed,
        time_coverage=benchmark.time_coverage,
        needed_memory_bytes=benchmark.memory_bytes,
        recorded_step_ms=recorded.step_ms,
        recorded_on=(twin.environment.cpu if device == "cpu" else twin.environment.device_name) or device,
        anonymous=anonymize,
        skipped=benchmark.skipped,
        substituted=benchmark.substituted,
        warnings=benchmark.warnings if anonymize else [*twin.notes, *benchmark.warnings],
    )
    with atomic_folder(output, force=force) as folder:
        write_benchmark(benchmark, result, folder)
    if seconds:
        try:
            _time(result, benchmark, plain, options, seconds)
        except TorchtwinError as reason:
            result.warnings.append(Notice("not-timed", f"The benchmark was written but not timed: {reason}"))
    return result


def _time(
    result: GenerateResult, benchmark: BenchmarkSource, twin: Twin, options: ReplayOptions, seconds: float
) -> None:
    ranks, folder = len(twin.ranks), str(Path(result.output).resolve())
    if benchmark.work_s > _SLOWEST_TIMED_S:
        raise TorchtwinError(f"a step takes about {benchmark.work_s:,.0f} s here.")
    if ranks > 1:
        from torchtwin.replayer.together import device_with_room

        device_with_room(twin, options, copies=2)
    with (
        watching_load() as notices,
        PacedJob(lambda: Workers(twin, Task("paced", options), ranks), ranks) as replay,
        PacedJob(lambda: Workers(twin, Task("paced", options, benchmark=folder), ranks), ranks) as written,
    ):
        turns = Turns(replay, written, twin)
        turns.run(seconds)
    result.replay_ms, result.benchmark_ms = map(step_time, turns.sides)
    result.noise_percent = turns.noise_percent
    result.warnings += notices
