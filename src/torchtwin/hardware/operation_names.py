"""Operations as nccl-tests, PyTorch and people spell them."""

import re
from typing import get_args

from torchtwin.errors import TorchtwinError
from torchtwin.files.text import suggestion
from torchtwin.hardware.clusters import Operation

_BY_LETTERS: dict[str, Operation] = {name.replace("_", ""): name for name in get_args(Operation)}


def operation_named(name: str) -> Operation | None:
    return _BY_LETTERS.get(re.sub(r"[-_\s]", "", name.lower()).removesuffix("perf"))


def parse_operation(name: str) -> Operation:
    operation = operation_named(name)
    if operation is None:
        raise TorchtwinError(f"there is no operation {name}. {suggestion(name, get_args(Operation))}")
    return operation
