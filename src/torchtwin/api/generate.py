"""`generate`: write a twin out as a benchmark that needs only torch."""

from collections.abc import Mapping

from torchtwin.api.arguments import listed
from torchtwin.api.inputs import protects_inputs
from torchtwin.api.sources import load_part
from torchtwin.files import PathLike, atomic_folder, check_output
from torchtwin.formats.inputs import Inputs
from torchtwin.replayer.benchmark_folder import BenchmarkSource, write_benchmark
from torchtwin.replayer.cohort import step_index
from torchtwin.replayer.isolation import one_step_of, perform_apart
from torchtwin.replayer.options import ReplayOptions, Task
from torchtwin.results import GenerateResult
from torchtwin.twin import main_device
from torchtwin.twin.passes import Part, PhaseName, parse_swaps


@protects_inputs
def generate(
    inputs: Inputs,
    output: PathLike,
    *,
    anonymize: bool = False,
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

    The step is rehearsed here first, so that every operator in the benchmark is known to run.
    """
    paths: list[PathLike] = listed(inputs)
    check_output(output, force=force, folder=True, keep=paths)
    twin = load_part(paths, Part(only, ops, phase), salvage=salvage, anonymous=anonymize)
    if rank is not None or len(twin.ranks) == 1:
        twin, step = one_step_of(twin, twin.rank(rank), step), None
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
    return result
