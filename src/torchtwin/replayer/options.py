"""How a twin is to be replayed. Importing it does not import torch."""

from typing import Literal

from msgspec import Struct

from torchtwin.errors import TorchtwinError
from torchtwin.twin.passes.slicing import matches_globs

_MOST_THREADS = 4096


class ReplayOptions(Struct, frozen=True, kw_only=True):
    device: str | None = None
    """None for the recorded kind of device if there is one here, and otherwise the CPU."""
    threads: int | None = None
    iterations: int | None = None
    host: bool = True
    compile: bool = False
    imports: tuple[str, ...] = ()
    dtypes: dict[str, str] = {}
    step: int | None = None
    """Counted from 1. None for the typical one."""
    each_op: bool = False
    torch_only: bool = False
    """Leave out custom operators even if they are loaded, as a generated benchmark must."""
    without: str | None = None
    """Globs of operators to leave out, separated by commas."""

    def __post_init__(self) -> None:
        if (self.threads or 0) > _MOST_THREADS:
            raise TorchtwinError(f"{self.threads:,} threads are too many. Give at most {_MOST_THREADS:,}.")

    def leaves_out(self, name: str) -> bool:
        return self.without is not None and matches_globs((name, name.partition("::")[2]), self.without)


class Task(Struct):
    """What a replay's process is asked to do."""

    kind: Literal["replay", "together", "paced", "hand_out"]
    options: ReplayOptions
    rank: int | None = None
    cluster: str | None = None
    benchmark: str | None = None
    """The folder of a generated benchmark, which is paced in place of the twin."""
