"""`convert`: write any input as a twin, as Chakra files or as a Perfetto timeline."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, get_args

from torchtwin.api.sources import load_part
from torchtwin.errors import TorchtwinError
from torchtwin.files import PathLike, atomic_file, atomic_folder, check_output
from torchtwin.formats.inputs import Inputs
from torchtwin.results.convert import ConvertResult
from torchtwin.twin import file
from torchtwin.twin.model import Twin
from torchtwin.twin.slicing import Part

Format = Literal["twin", "chakra", "perfetto"]

_BY_SUFFIX: dict[str, Format] = {
    ".twin": "twin",
    ".et": "chakra",
    ".pftrace": "perfetto",
    ".perfetto-trace": "perfetto",
}


def convert(
    inputs: Inputs,
    output: PathLike,
    *,
    to: Format | None = None,
    anonymize: bool = False,
    only: str | None = None,
    ops: str | None = None,
    phase: str | None = None,
    rank: int | None = None,
    salvage: bool = False,
    force: bool = False,
) -> ConvertResult:
    """`to` follows from the output's suffix (.twin, .et, .pftrace), and is otherwise "twin".

    Chakra has a file for each rank, so `output` is a folder; or, for one rank, a file that ends in .et.
    """
    path = Path(output)
    to = to or _BY_SUFFIX.get(path.suffix.lower(), "twin")
    if to not in get_args(Format):
        raise TorchtwinError(f"there is no format {to!r}. Choose from {', '.join(get_args(Format))}.")
    check_output(path, force=force, folder=to == "chakra" and path.suffix.lower() != ".et")
    twin = load_part(inputs, Part(only, ops, phase), salvage=salvage, anonymous=anonymize)
    twin = twin if rank is None else replace(twin, ranks=(twin.rank(rank),))
    files = [path]
    if to == "twin":
        file.save(twin, path, force=force)
    elif to == "chakra":
        files = _write_chakra(twin, path, force)
    else:
        from torchtwin.formats.perfetto import write_perfetto

        with atomic_file(path, force=force) as stream:
            write_perfetto(twin, stream)
    return ConvertResult(
        format=to,
        files=list(map(str, files)),
        ranks=len(twin.ranks),
        ops=len(twin.ranks[0].typical_step.program),
        anonymous=anonymize,
        warnings=list(twin.notes),
    )


def _write_chakra(twin: Twin, path: Path, force: bool) -> list[Path]:
    from torchtwin.formats.chakra.writer import write_chakra

    if path.suffix.lower() != ".et":
        with atomic_folder(path, force=force) as folder:
            return [path / written.name for written in write_chakra(twin, folder)]
    # As Chakra's own tools do, job.et becomes job.0.et, job.1.et and so on when there are several ranks.
    with TemporaryDirectory() as scratch:
        written = write_chakra(twin, Path(scratch), path.stem)
        if len(twin.ranks) == 1:
            targets = {path: next(each for each in written if each.suffix == ".et")}
        else:
            targets = {check_output(path.with_name(each.name), force=force): each for each in written}
        for target, source in targets.items():
            with atomic_file(target, force=force) as stream:
                stream.write(source.read_bytes())
    return list(targets)
