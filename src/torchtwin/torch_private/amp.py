"""Where PyTorch turns mixed precision off for want of a GPU."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from torchtwin.patches import Patches


def watch_disabling(patches: Patches, disabled: Callable[[object], None]) -> None:
    """`disabled` gets each CUDA autocast block and GradScaler that the script asked to have on."""

    def wrap(lacks_gpu: Callable[[], bool]) -> Callable[[], bool]:
        def watched() -> bool:
            if not torch.compiler.is_dynamo_compiling():
                disabled(sys._getframe(1).f_locals.get("self"))
            return lacks_gpu()

        return watched

    patches.wrap(torch.cuda.amp.common, "amp_definitely_not_available", wrap)


def is_enabled(block: Any) -> bool:
    return bool(block._enabled)


def restores_autocast(frame: FrameType) -> bool:
    """Whether it enters a block only to repeat the state that a forward pass had."""
    return (
        frame.f_globals.get("__name__") == "torch.utils.checkpoint" or frame.f_code.co_name == "decorate_bwd"
    )
