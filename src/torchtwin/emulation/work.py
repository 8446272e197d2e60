"""The handles that asynchronous collectives return."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from torchtwin.emulation.requests import Request


class EmulatedWork(dist.Work):
    """Each clock says how to wait for it, how to ask after it, and how to make its future."""

    def __init__(
        self,
        request: Request,
        wait: Callable[[], None],
        poll: Callable[[], bool],
        make_future: Callable[[], "torch.futures.Future[Any]"],
    ) -> None:
        super().__init__()
        self._request, self._wait, self._poll, self._make_future = request, wait, poll, make_future
        self._future: torch.futures.Future[Any] | None = None

    def wait(self, timeout: object = None) -> bool:
        self._wait()
        return True

    def is_completed(self) -> bool:
        return self._poll()

    def is_success(self) -> bool:
        return True

    def get_future(self) -> "torch.futures.Future[Any]":
        if self._future is None:
            self._future = self._make_future()
        return self._future

    def result(self) -> list[torch.Tensor]:
        return self._request.results()

    def source_rank(self) -> int:
        return self._request.peer or 0

    _source_rank = source_rank
    synchronize = block_current_stream = wait  # type: ignore[assignment]


class JoinedWork(dist.Work):
    def __init__(self, works: list[dist.Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: object = None) -> bool:
        return all(work.wait() for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)
