"""`generate`: write a twin out as a benchmark that needs only torch."""

from collections.abc import Mapping

from torchtwin.api.sources import load_part
from torchtwin.files import PathLike, atomic_folder, check_output
from torchtwin.formats.inputs import Inputs
from torchtwin.replayer.cohort import step_index
from torchtwin.replayer.handout import make_handout, write_handout
from torchtwin.replayer.options import ReplayOptions
from torchtwin.replayer.readme import readme
from torchtwin.results.generate import GenerateResult
from torchtwin.twin.lifetimes import main_device
from torchtwin.twin.retyping import parse_swaps
from torchtwin.twin.slicing import Part


def generate(
    inputs: Inputs,
    output: PathLike,
    *,
    anonymize: bool = False,
    only: str | None = None,
    ops: str | None = None,
    phase: str | None = None,
    dtypes: Mapping[str, str] | None = None,
    step: int | None = None,
    rank: int | None = None,
    salvage: bool = False,
    force: bool = False,
) -> GenerateResult:
    """Write `benchmark.py`, its runtime and a README into the folder `output`.

    The step is rehearsed here first, so that every operator in the benchmark is known to run.
    """
    check_output(output, force=force, folder=True)
    twin = load_part(inputs, Part(only, ops, phase), salvage=salvage, anonymous=anonymize)
    ranks = list(twin.ranks) if rank is None else [twin.rank(rank)]
    handout = make_handout(twin, ranks, ReplayOptions(dtypes=parse_swaps(dtypes or {}), step=step))
    recorded = ranks[0].steps[step_index(twin, ranks[0], step)]
    device = main_device(recorded.program)
    result = GenerateResult(
        output=str(output),
        ranks=handout.ranks,
        ops_total=handout.ops_total,
        ops_replayed=handout.ops_replayed,
        time_coverage=handout.time_coverage,
        memory_bytes=handout.memory_bytes,
        recorded_step_ms=recorded.step_ms,
        recorded_on=(twin.environment.cpu if device == "cpu" else twin.environment.device_name) or device,
        anonymous=anonymize,
        skipped=handout.skipped,
        substituted=handout.substituted,
        warnings=[*twin.notes, *handout.warnings],
    )
    with atomic_folder(output, force=force) as folder:
        write_handout(handout, readme(result), folder)
    return result
