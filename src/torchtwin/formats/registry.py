"""The formats that can be an input. To add one, write its module and list it here."""

import re
from collections.abc import Callable
from typing import NamedTuple

from torchtwin.errors import TorchtwinError
from torchtwin.formats import chakra, execution_trace, op_list, profiler_trace
from torchtwin.formats.input_file import InputFile
from torchtwin.formats.limits import MAX_BINARY_BYTES, MAX_OP_LIST_BYTES
from torchtwin.formats.traces.events import Trace
from torchtwin.twin import Twin
from torchtwin.twin import file as twin_file


class Format(NamedTuple):
    name: str
    recognises: Callable[[bytes], bool]
    """From the first bytes, unpacked."""
    read: Callable[[InputFile], Twin | Trace]
    """A Trace is one rank, whose number and partner may follow from the other inputs."""


def _whole(read: Callable[[bytes, str], Twin], limit: int) -> Callable[[InputFile], Twin]:
    return lambda file: read(file.whole(limit), str(file))


TWIN = Format(
    "twin", lambda head: head.startswith(twin_file.SIGNATURE[:5]), _whole(twin_file.decode, MAX_BINARY_BYTES)
)
EXECUTION_TRACE = Format("execution trace", execution_trace.recognises, execution_trace.read)
PROFILER_TRACE = Format("profiler trace", profiler_trace.recognises, profiler_trace.read)
FORMATS = (
    TWIN,
    EXECUTION_TRACE,
    PROFILER_TRACE,
    Format("Chakra file", chakra.recognises, chakra.read),
    Format("op list", op_list.recognises, _whole(op_list.read, MAX_OP_LIST_BYTES)),
)

_OTHER_FILES = {
    b"PK\x03\x04": "a zip archive or a PyTorch checkpoint",
    b"\x1f\x8b": "gzipped twice",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"BZh": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"SQLite format": "an SQLite database, such as Nsight Systems exports",
    b"version https://git-lfs": "a Git LFS pointer, not the file that it stands for",
}
_JSON_INPUT = re.compile(rb'"(traceEvents|nodes|prec|precM)"\s*:')


def format_of(file: InputFile) -> Format | None:
    return next((entry for entry in FORMATS if file.head and entry.recognises(file.head)), None)


def unrecognised(file: InputFile) -> TorchtwinError:
    if not file.text_head.strip():
        return TorchtwinError(f"{file} is empty. Its writer may have been stopped: record or copy it again.")
    kinds = [kind for start, kind in _OTHER_FILES.items() if file.head.startswith(start)]
    if (
        not kinds
        and not file.text_head.lstrip().startswith((b"{", b"["))
        and _JSON_INPUT.search(file.text_head)
    ):
        return TorchtwinError(f"{file} has other text before its JSON. Remove all before the first {{ or [.")
    kinds += ["a tar archive"] * (file.head[257:262] == b"ustar")
    names = ", ".join(entry.name for entry in FORMATS)
    cause = f"is {kinds[0]}" if kinds else "is not in a format that torchtwin reads"
    return TorchtwinError(
        f"{file} {cause}. Give one of these, plain or gzipped, or a folder of them: {names}."
    )
