"""What a capture and its plug-in tell each other. Importing it does not import torch."""

from msgspec import Struct


class Start(Struct, frozen=True):
    """Where in a script the steps begin that stand for it, as an earlier run found."""

    training: bool
    completed: int


class CaptureSettings(Struct):
    steps: int = 1
    keep_running: bool = False
    start: Start | None = None
    watch_until: int | None = None
    """With `start`: for how many steps the job's memory is followed."""
    follows_memory: bool = True


class PaceSettings(Struct):
    start: Start
    threads: int | None = None
    eager: bool = True


class Status(Struct):
    activity: str
    step: int
    local_ranks: int
    """How many processes on this machine are known to be taking steps."""
    last_step: int | None = None
    """That is to be watched, once that is known."""


class Outcome(Struct):
    """As a `Choice`."""

    twin: bytes
    rule: str
    explanation: str
    is_notable: bool
    start: Start
    timed_under_cupti: bool
