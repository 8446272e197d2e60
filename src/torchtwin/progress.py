"""Long work says how far it is. Nothing is shown unless a front end listens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str, int | None, int | None], None]

_listener: ContextVar[Listener | None] = ContextVar("progress_listener", default=None)


def report(activity: str, done: int | None = None, total: int | None = None) -> None:
    """Say what is going on. Cheap, but not free: keep it out of timed code."""
    if listener := _listener.get():
        listener(activity, done, total)


@contextmanager
def stage(activity: str, done: int, total: int) -> Iterator[None]:
    """One of several parts of the work. What it reports itself is heard only if it is the only one."""
    report(activity, *((done, total) if total > 1 else ()))
    with listening(None if total > 1 else _listener.get()):
        yield


@contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
