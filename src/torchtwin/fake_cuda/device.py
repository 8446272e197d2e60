"""Putting the fake device in place, and taking it away again."""

import importlib
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

from torchtwin.errors import Notice, TorchtwinError
from torchtwin.fake_cuda import overrides
from torchtwin.fake_cuda.autocast import cast_as_cuda_does
from torchtwin.fake_cuda.composites import choose_as_cuda_does, choose_without_reading
from torchtwin.fake_cuda.cuda_api import answer_for_cuda
from torchtwin.fake_cuda.flash_packages import offer_flash_attention
from torchtwin.fake_cuda.flex import run_flex_attention
from torchtwin.fake_cuda.gpus import Gpus
from torchtwin.fake_cuda.kernels import Kernels
from torchtwin.fake_cuda.placement import Memory, device_of, plain
from torchtwin.fake_cuda.quantization import answer_for_quantizers
from torchtwin.fake_cuda.tensor_api import answer_for_tensors
from torchtwin.fake_cuda.transfers import Transfer
from torchtwin.fake_cuda.triton_api import answer_for_triton
from torchtwin.hardware.gpus.identity import Identity
from torchtwin.patches import Patches
from torchtwin.torch_private.modes import mode_count, pop_mode, push_mode

__all__ = ["FakeDevice", "Transfer", "device_of", "plain"]


class FakeDevice:
    """Between `install` and `undo`, this process has `count` GPUs. Their tensors are no use afterwards.

    They take no memory, and run the operators that CUDA would. With `real_values`, they hold what the CPU
    computes with its own operators, and CUDA's autocast has no effect, just as if there were no GPU.
    """

    def __init__(
        self,
        *,
        real_values: bool = False,
        on_transfer: Callable[[Transfer], None] | None = None,
        count: int = 1,
        gpu: Identity | None = None,
    ) -> None:
        self.gpus = Gpus(count, on_transfer, gpu)
        self._real_values = real_values
        self._patches = Patches()

    @property
    def notes(self) -> list[Notice]:
        return list(self.gpus.notices)

    def __enter__(self) -> Self:
        self.install()
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def install(self) -> None:
        """It covers this thread and those started later. Install it before any other dispatch mode."""
        if Gpus.installed is not None:
            raise TorchtwinError("a fake device is already in place in this process.")
        # It builds tables of PyTorch's functions when it is imported, which every optimizer does.
        importlib.import_module("torch._dynamo")
        with Patches() as undoing:
            patches = undoing.enter_context(Patches())  # Some are made later, when a module is imported.
            patches.set(Gpus, "installed", self.gpus)
            patches.set(Memory, "in_use", True)
            answer_for_tensors(patches, self.gpus)
            answer_for_cuda(patches, self.gpus)
            table = overrides.Overrides(patches)
            choose_without_reading(table)
            if not self._real_values:
                choose_as_cuda_does(table, patches)
                cast_as_cuda_does(table, patches)
                offer_flash_attention(table, patches, self.gpus)
                run_flex_attention(patches)
                answer_for_quantizers(patches, self.gpus)
                answer_for_triton(patches)
                _answer_for_compilers(patches, self.gpus)
            table.register()
            self._start(Kernels(self.gpus, real_values=self._real_values), patches)
            self._patches = undoing.pop_all()

    def undo(self) -> None:
        self._patches.close()

    @contextmanager
    def unseen(self) -> Iterator[None]:
        """Transfers inside it are not reported."""
        callback, self.gpus.on_transfer = self.gpus.on_transfer, None
        try:
            yield
        finally:
            self.gpus.on_transfer = callback

    def _start(self, kernels: Kernels, patches: Patches) -> None:
        def enter() -> None:
            push_mode(kernels)
            overrides.switch(on=True)

        def leave() -> None:
            kernels.active = False
            overrides.switch(on=False)
            stack = [pop_mode() for _ in range(mode_count())]
            for mode in reversed(stack):
                if mode is not kernels:
                    push_mode(mode)

        def covering(bootstrap: Callable[..., None]) -> Callable[..., None]:
            def covered(thread: threading.Thread) -> None:
                enter()
                try:
                    bootstrap(thread)
                finally:
                    leave_thread()

            return covered

        def leave_thread() -> None:
            while mode_count():
                pop_mode()

        patches.wrap(threading.Thread, "_bootstrap_inner", covering)
        enter()
        patches.callback(leave)


def _answer_for_compilers(patches: Patches, gpus: Gpus) -> None:
    """They are slow to import, and so are our answers to them."""
    from torchtwin.fake_cuda.tracing import answer_for_tracing

    def answer(_: object) -> None:
        from torchtwin.fake_cuda.inductor import answer_for_inductor

        answer_for_inductor(patches)

    answer_for_tracing(patches, gpus)
    patches.when_imported("torch._inductor.compile_fx", answer)
