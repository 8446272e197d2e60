"""What PyTorch's errors mean. They have no codes, so this is the one place that reads their words."""

import errno
import re

_NEEDS_A_GPU = re.compile(
    r"torch\._C.*_cud|not (compiled|linked) with.*cuda|NVIDIA driver|active drivers|cpu tensor\?|CUDA tensor"
    r"|'CUDA' backend|dummy base class|accelerator device|No CUDA GPUs|libcuda",
    re.IGNORECASE,
)

_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|bad_alloc|can't start new thread")


def needs_a_gpu(error: BaseException) -> bool:
    return _NEEDS_A_GPU.search(str(error)) is not None


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):
        return _OUT_OF_MEMORY.search(str(error)) is not None
    return isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM


def lacks_meta_kernel(error: BaseException) -> bool:
    return isinstance(error, NotImplementedError) or "meta" in str(error).lower()
