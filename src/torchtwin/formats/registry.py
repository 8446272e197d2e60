"""Which format a file is in."""

import pkgutil
import re
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol

from torchtwin.errors import InputError, TorchtwinError
from torchtwin.formats import readers
from torchtwin.formats.input_file import InputFile
from torchtwin.formats.readers import twin
from torchtwin.twin import Twin

if TYPE_CHECKING:
    from torchtwin.formats.traces.events import Trace


class Format(Protocol):
    """A module of `readers`."""

    __name__: str
    NAME: str
    """For messages only."""

    def recognises(self, file: InputFile) -> bool: ...

    def read(self, file: InputFile) -> "Twin | Trace": ...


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


@cache
def _readers() -> list[Format]:
    modules: list[Any] = [
        import_module(f"{readers.__name__}.{each.name}") for each in pkgutil.iter_modules(readers.__path__)
    ]
    return modules


def format_of(file: InputFile) -> Format | None:
    # A twin does not wait for the other readers to be imported.
    return (
        twin
        if twin.recognises(file)
        else next((each for each in _readers() if file.head and each.recognises(file)), None)
    )


def unrecognised(file: InputFile) -> TorchtwinError:
    if not file.text_head.strip():
        return InputError(f"{file} is empty. Its writer may have been stopped: record or copy it again.")
    kinds = [kind for start, kind in _OTHER_FILES.items() if file.head.startswith(start)]
    if (
        not kinds
        and not file.text_head.lstrip().startswith((b"{", b"["))
        and _JSON_INPUT.search(file.text_head)
    ):
        return InputError(f"{file} has other text before its JSON. Remove all before the first {{ or [.")
    kinds += ["a tar archive"] * (file.head[257:262] == b"ustar")
    names = ", ".join(entry.NAME for entry in _readers())
    cause = f"is {kinds[0]}" if kinds else "is not in a format that torchtwin reads"
    return InputError(f"{file} {cause}. Give one of these, plain or gzipped, or a folder of them: {names}.")
