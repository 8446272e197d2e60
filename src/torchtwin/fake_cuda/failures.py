"""Telling a script's own errors from those that come of the GPU being fake."""

import traceback
from collections.abc import Iterator

from torchtwin.errors import first_line
from torchtwin.fake_cuda.notices import Unsupported, script_line
from torchtwin.torch_private.failures import needs_a_gpu


def lack_behind(error: BaseException) -> str | None:
    """If the script failed for something that the fake device lacks: the line, and what that is."""
    for each in _chain(error):
        if isinstance(each, Unsupported):
            return str(each)
        if isinstance(each, ModuleNotFoundError) and (each.name or "").startswith("flash_attn."):
            return (
                f"{first_line(each)}. The stand-in for FlashAttention has its attention, padding and rotary "
                "functions. For the rest, install the package's Python code, which needs no compiler: "
                "FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE pip install --no-build-isolation flash-attn"
            )
        if needs_a_gpu(each):
            line = script_line(reversed(list(traceback.walk_tb(each.__traceback__))))
            cause = first_line(each)
            return (
                f"{line}: this needs a real GPU or its driver, which the fake device lacks ({cause}). For the "
                "capture, use PyTorch's own operators there, or a torch.library operator with register_fake."
            )
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
