"""CUDA graphs on the fake device. What a graph holds is kept by whoever records, and a replay computes nothing."""

from contextlib import ExitStack, nullcontext
from itertools import count
from typing import Any, Protocol

import torch

from torchtwin.fake_cuda.gpus import Gpus, Stream, installed_gpus
from torchtwin.fake_cuda.notices import Unsupported
from torchtwin.patches import Patches, returning

_pools = count(1)


class Captured(Protocol):
    def end(self) -> None: ...

    def replay(self) -> None: ...


class CUDAGraph:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._pool: Any = None
        self._captured: Captured | None = None

    def capture_begin(self, pool: Any = None, *args: Any, **kwargs: Any) -> None:
        gpus = installed_gpus()
        if gpus.capture_graph is None:
            raise Unsupported(
                "this command cannot follow a CUDA graph's replays. Turn graphs off for the run."
            )
        if gpus.is_capturing:
            raise RuntimeError("a CUDA graph is already being captured.")
        self._pool, self._captured = pool or graph_pool_handle(), gpus.capture_graph()
        gpus.is_capturing = True

    def capture_end(self) -> None:
        installed_gpus().is_capturing = False
        self._whole("capture_end").end()

    def replay(self) -> None:
        self._whole("replay").replay()

    def reset(self) -> None:
        self._captured = None

    def pool(self) -> Any:
        return self._pool

    instantiate = register_generator_state = enable_debug_mode = debug_dump = returning(None)

    def _whole(self, verb: str) -> Captured:
        if self._captured is None:
            raise RuntimeError(f"Called CUDAGraph::{verb} without a preceding successful capture.")
        return self._captured


class graph:
    default_capture_stream: Stream | None = None

    def __init__(
        self, cuda_graph: CUDAGraph, pool: Any = None, stream: Stream | None = None, *args: Any, **kwargs: Any
    ) -> None:
        self.cuda_graph, self.pool, self.capture_stream = cuda_graph, pool, stream or Stream()
        self._exits = ExitStack()

    def __enter__(self) -> None:
        with ExitStack() as exits:
            exits.enter_context(self.capture_stream)
            self.cuda_graph.capture_begin(self.pool)
            exits.callback(self.cuda_graph.capture_end)
            self._exits = exits.pop_all()

    def __exit__(self, *_: object) -> None:
        self._exits.close()


class MemPool:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.id = graph_pool_handle()


def graph_pool_handle() -> tuple[int, int]:
    return 0, next(_pools)


def graph_answers(patches: Patches, gpus: Gpus) -> dict[str, Any]:
    """Names in `torch.cuda`. PyTorch's own `make_graphed_callables` works on top of them."""
    if hasattr(torch.accelerator, "Graph"):
        patches.set(torch.accelerator, "Graph", _AcceleratorGraph)
    return {
        "CUDAGraph": CUDAGraph,
        "graph": graph,
        "graph_pool_handle": graph_pool_handle,
        "MemPool": MemPool,
        "use_mem_pool": returning(nullcontext()),
        "is_current_stream_capturing": lambda: gpus.is_capturing,
    }


class _AcceleratorGraph(CUDAGraph):
    def __enter__(self) -> None:
        self.capture_begin()

    def __exit__(self, *_: object) -> None:
        self.capture_end()
