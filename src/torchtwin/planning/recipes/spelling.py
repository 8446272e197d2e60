"""What all recipes share: flags as text, and the launcher."""

import shlex
from collections.abc import Mapping
from typing import NamedTuple


class Launch(NamedTuple):
    source: str
    """The model, as the user named it."""
    config: str
    """The path of its config."""
    gpus: int
    ranks_per_node: int

    @property
    def torchrun(self) -> str:
        nodes = self.gpus // self.ranks_per_node
        where = (
            f"--nnodes {nodes} --rdzv-backend c10d --rdzv-endpoint $MASTER_ADDR:29500"
            if nodes > 1
            else "--standalone"
        )
        return f"torchrun {where} --nproc-per-node {self.ranks_per_node}"


def spelled(flags: Mapping[str, object]) -> str:
    """True stands alone, and False and None are left out."""
    given = ((name, value) for name, value in flags.items() if value is not False and value is not None)
    return " ".join(name if value is True else f"{name} {shlex.quote(str(value))}" for name, value in given)


def if_several(count: int) -> int | None:
    return count if count > 1 else None
