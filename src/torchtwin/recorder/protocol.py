"""What a capture and the hook inside the script tell each other. Importing it does not import torch."""

from msgspec import Struct

from torchtwin.agent import DEFAULT_SKIP
from torchtwin.errors import TorchtwinError


class CaptureSettings(Struct):
    skip: int
    steps: int
    step_on: str | None
    keep_running: bool


def capture_settings(
    skip: int | None, steps: int, step_on: str | None, keep_running: bool = False
) -> CaptureSettings:
    if steps < 1 or (skip or 0) < 0:
        raise TorchtwinError(f"steps must be 1 or more and skip 0 or more, not {steps} and {skip}.")
    return CaptureSettings(DEFAULT_SKIP if skip is None else skip, steps, step_on, keep_running)


class Status(Struct):
    activity: str
    step: int
    local_ranks: int
    """How many processes on this machine are known to be taking steps."""


class Outcome(Struct):
    twin: bytes | None
    explanation: str
    """What a step was, or why there is no twin."""


class PaceSettings(Struct):
    skip: int
    step_on: str | None
    threads: int | None
    eager: bool
    capture: bool = False
