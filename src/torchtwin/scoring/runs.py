"""A run: one start of one command. Cells that need the same run share it."""

import os
import re
import sys
from dataclasses import replace

from msgspec import Struct

from torchtwin.agent.script import Script
from torchtwin.emulation.torchrun import without_torchrun
from torchtwin.errors import Notice
from torchtwin.scoring.gate import Curve
from torchtwin.scoring.suite import Kind, Words
from torchtwin.scoring.work import Work


class Run(Struct, frozen=True, kw_only=True):
    kind: Kind
    words: Words
    ranks: int
    distributed: bool
    """Whether it needs torchrun's variables."""
    timed: bool = True
    """False if it serves only the gate."""
    repeat: int = 0


class OnGpu(Struct):
    step_ms: float | None
    fits: bool | None


class Outcome(Struct, kw_only=True):
    step_ms: list[float] = []
    step_band_ms: tuple[float, float] | None = None
    curve: Curve | None = None
    work: Work | None = None
    device: str | None = None
    peak_flops: float | None = None
    price_per_hour: float | None = None
    fits: bool | None = None
    exposed_share: float | None = None
    load_balance: float | None = None
    energy_j: float | None = None
    targets: dict[str, OnGpu] = {}
    notes: list[Notice] = []


def parts_of(words: Words) -> tuple[dict[str, str], list[str]]:
    """The variables that a command sets before its program, and the command of one rank."""
    variables, rest = {}, list(words)
    while assignment := re.fullmatch(r"(\w+)=(.*)", rest[0], re.DOTALL):
        variables[assignment[1]] = assignment[2]
        del rest[0]
    # The interpreter that has torchtwin also has PyTorch, whether or not its environment is activated.
    if rest[0] in ("python", "python3"):
        rest[0] = sys.executable
    elif rest[0] == "torchrun":
        rest[:1] = [sys.executable, "-m", "torch.distributed.run"]
    elif rest[0].endswith(".py"):
        rest.insert(0, sys.executable)
    return variables, without_torchrun(rest)


def script_of(words: Words, common: Script) -> Script:
    """The command of one rank, with what all of a suite's runs have in `common`."""
    own, command = parts_of(words)
    # torchrun gives each rank one thread. A baseline with all the cores would make every speedup look small.
    variables = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"), **own}
    return replace(common, words=command, variables=variables)
