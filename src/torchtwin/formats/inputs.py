"""Turning the INPUT... of a command into one twin."""

import os
from collections.abc import Sequence

from torchtwin.files import PathLike
from torchtwin.twin import file
from torchtwin.twin.model import Twin, join_ranks

Inputs = PathLike | Sequence[PathLike]


def read_inputs(inputs: Inputs, *, salvage: bool = False) -> Twin:
    paths = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    return join_ranks([file.load(path) for path in paths])
