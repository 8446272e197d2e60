"""Recording what a script's queues and loaders give, and giving another run the same.

Producers that race hand their batches over in another order each time, so two runs could not be compared. The
pickles pass only between runs of the user's own script.
"""

import multiprocessing.connection
import multiprocessing.pool
import multiprocessing.queues
import pickle
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import cycle
from typing import Any

from torchtwin.agent.sources import owner_of
from torchtwin.patches import replace
from torchtwin.torch_private.loaders import next_batch

_QUEUES = (queue.Queue, multiprocessing.queues.Queue)
_SOURCES: tuple[tuple[Any, str], ...] = (
    *((each, "get") for each in (*_QUEUES, multiprocessing.queues.SimpleQueue)),
    (multiprocessing.connection.Connection, "recv"),
    (multiprocessing.pool.IMapIterator, "__next__"),
    next_batch,
)
_PATIENCE_S = 2.0


class Batches:
    def __init__(self, given: dict[str, list[bytes]]) -> None:
        self.recorded: list[tuple[str, bytes]] = []
        self._given = {kind: cycle(batches) for kind, batches in given.items()}
        self._is_inside = False
        for owner, name in _SOURCES:
            replace(owner, name, partial(self._watched, f"{owner.__module__}.{owner.__name__}"))

    def _watched(self, kind: str, take: Callable[..., Any]) -> Callable[..., Any]:
        def taking(source: Any, /, *args: Any, **kwargs: Any) -> Any:
            in_step = threading.current_thread() is threading.main_thread() and not self._is_inside
            is_torchs = kind.startswith("torch.")
            if not in_step or (owner_of(sys._getframe(1).f_code.co_filename) == "torch" and not is_torchs):
                return take(source, *args, **kwargs)
            self._is_inside = True
            try:
                return self._next(kind, source, partial(take, source), args, kwargs)
            finally:
                self._is_inside = False

        return taking

    def _next(self, kind: str, source: object, take: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if kind not in self._given:
            batch = take(*args, **kwargs)
            with suppress(Exception):  # The run is then not repeatable, and is said not to be.
                self.recorded += [] if self._given else [(kind, pickle.dumps(batch))]
            return batch
        # The real one is still taken, so that the step waits as it would. Its producer may have finished, though.
        if isinstance(source, _QUEUES) and not (args or kwargs):
            with suppress(queue.Empty):
                take(timeout=_PATIENCE_S)
        else:
            take(*args, **kwargs)
        return pickle.loads(next(self._given[kind]))
