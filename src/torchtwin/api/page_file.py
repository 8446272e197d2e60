"""Where a page may be written."""

import os
from collections.abc import Iterable

from torchtwin.errors import TorchtwinError
from torchtwin.files import PathLike, check_output


def check_page(path: PathLike, others: Iterable[PathLike], *, force: bool) -> None:
    """Not even `force` lets a page replace another file that the command reads or writes."""
    if os.path.realpath(path) in map(os.path.realpath, others):
        raise TorchtwinError(
            f"the command also uses {os.fspath(path)}, so the page cannot go there. Name another file, such as "
            "report.html."
        )
    check_output(path, force=force)
