"""Telling a script's own errors from those that come of the GPU being fake."""

import re
import traceback
from collections.abc import Iterator

from torchtwin.fake_cuda.remarks import Unsupported, script_line

_NEEDS_A_GPU = re.compile(
    r"torch\._C.*_cud|not (compiled|linked) with.*cuda|NVIDIA driver|active drivers|cpu tensor\?|CUDA tensor"
    r"|'CUDA' backend|dummy base class|accelerator device|No CUDA GPUs",
    re.IGNORECASE,
)


def needs_a_gpu(error: BaseException) -> bool:
    return _NEEDS_A_GPU.search(str(error)) is not None


def lack_behind(error: BaseException) -> str | None:
    """If the script failed for something that the fake device lacks: the line, and what that is."""
    for each in _chain(error):
        if isinstance(each, Unsupported):
            return str(each)
        if needs_a_gpu(each):
            line = script_line(reversed(list(traceback.walk_tb(each.__traceback__))))
            cause = str(each).partition("\n")[0][:200]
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
