"""A small file can ask for gigabytes, and the system would kill us before we could say so."""

import resource

from torchtwin.errors import InputError

_ALWAYS_FITS_BYTES = 256 << 20


def check_room(needed_bytes: int, what: str) -> None:
    if needed_bytes < _ALWAYS_FITS_BYTES:
        return
    import psutil

    free, cap = psutil.virtual_memory().available, resource.getrlimit(resource.RLIMIT_AS)[0]
    if cap != resource.RLIM_INFINITY:
        free = min(free, cap)
    if needed_bytes > free:
        raise InputError(
            f"{what} needs about {needed_bytes / 2**30:.1f} GiB of memory, and {free / 2**30:.1f} GiB is free. "
            "Use a larger machine, or record a smaller step."
        )
