"""One-thread GPU kernels that note the time, wait out a transfer, and stretch compute.

They read the GPU's nanosecond timer. `torch.cuda._sleep` counts cycles instead, and the clock falls
when compute takes the GPU to its power limit. They are PTX, which the driver compiles for any NVIDIA
GPU, so no toolkit is needed.
"""

import sys
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from torchtwin.errors import first_line

if sys.platform != "darwin":  # which has neither CUDA nor its bindings
    from cuda.bindings import driver

_WHOLE_LINK = 512
_STAMPS_A_PAGE = 2**17
_TRIAL_S = 1e-3

# `demands` holds four 16-bit sums, one for each link and direction, of the shares that transfers ask for. As
# in hardware/sharing.py, a link that is asked for more than it has slows all its transfers alike.
PTX = f"""
.version 6.0
.target sm_50
.address_size 64

.visible .entry torchtwin_stamp(.param .u64 stamp_in) {{
    .reg .u64 stamp, now;
    ld.param.u64 stamp, [stamp_in];
    mov.u64 now, %globaltimer;
    st.volatile.u64 [stamp], now;
    ret;
}}

.visible .entry torchtwin_transfer(
    .param .u64 stamps_in, .param .u64 demands_in, .param .u64 left_in, .param .u64 own_in, .param .u64 mask_in
) {{
    .reg .b64 stamps, demands, left, own, mask, last, now, asked, most, done;
    .reg .u16 a, b, c, d;
    .reg .pred unfinished;
    ld.param.u64 stamps, [stamps_in];
    ld.param.u64 demands, [demands_in];
    ld.param.u64 left, [left_in];
    ld.param.u64 own, [own_in];
    ld.param.u64 mask, [mask_in];
    red.add.u64 [demands], own;
    ld.volatile.u64 last, [stamps];         // when it began
WAIT:
    ld.volatile.u64 asked, [demands];
    and.b64 asked, asked, mask;
    mov.b64 {{a, b, c, d}}, asked;
    max.u16 a, a, b;
    max.u16 a, a, c;
    max.u16 a, a, d;
    max.u16 a, a, {_WHOLE_LINK};
    cvt.u64.u16 most, a;                    // what is asked of the fullest link that it uses
    mov.u64 now, %globaltimer;
    sub.s64 done, now, last;
    mul.lo.s64 done, done, {_WHOLE_LINK};
    div.s64 done, done, most;
    sub.s64 left, left, done;
    mov.u64 last, now;
    setp.gt.s64 unfinished, left, 0;
    @unfinished bra WAIT;
    neg.s64 own, own;
    red.add.u64 [demands], own;
    add.s64 last, now, left;
    st.volatile.u64 [stamps + 8], last;     // when it was due
    st.volatile.u64 [stamps + 16], now;     // when it ended
    ret;
}}

.visible .entry torchtwin_stretch(.param .u64 stamps_in, .param .u64 since_in, .param .u64 millionths_in) {{
    .reg .b64 stamps, since, millionths, now, until;
    .reg .pred early;
    ld.param.u64 stamps, [stamps_in];
    ld.param.u64 since, [since_in];
    ld.param.u64 millionths, [millionths_in];
    ld.volatile.u64 since, [since];
    mov.u64 now, %globaltimer;
    st.volatile.u64 [stamps], now;
    setp.eq.s64 early, since, 0;            // it went into a CUDA graph, and has not been written
    @early mov.u64 since, now;
    sub.s64 until, now, since;
    mul.lo.s64 until, until, millionths;
    div.s64 until, until, 1000000;
    add.s64 until, until, now;
WAIT:
    mov.u64 now, %globaltimer;
    setp.lt.s64 early, now, until;
    @early bra WAIT;
    st.volatile.u64 [stamps + 8], now;
    ret;
}}
"""


class Stamps(NamedTuple):
    """Places in pinned host memory, each 0 until a kernel has written its time there."""

    page: NDArray[np.int64]
    place: int
    address: int

    def after(self, count: int) -> "Stamps":
        return Stamps(self.page, self.place + count, self.address + 8 * count)


class TimerKernels:
    """For one GPU, and one thread at a time. Making it raises OSError where there is no NVIDIA driver."""

    def __init__(self, device: int) -> None:
        self._demands = torch.zeros(1, dtype=torch.int64, device=device)
        self._pages: list[torch.Tensor] = []
        """None is given back, since a kernel may still be about to write to it."""
        self._free = Stamps(np.zeros(0, np.int64), 0, 0)
        self._context = _checked(driver.cuDevicePrimaryCtxRetain, _checked(driver.cuDeviceGet, device))
        module = self._call(driver.cuModuleLoadData, PTX.encode() + b"\0")
        self._kernels = {
            name: self._call(driver.cuModuleGetFunction, module, f"torchtwin_{name}".encode())
            for name in ("stamp", "transfer", "stretch")
        }
        self._arguments = np.zeros(5, np.uint64)
        self._pointers = self._arguments.ctypes.data + 8 * np.arange(5, dtype=np.uint64)
        stream = torch.cuda.current_stream(device)
        # Launching a kernel for the first time can wait for the whole GPU, so that is done now.
        trial = self.stamp(stream, room=3)
        self.transfer(stream, trial, _TRIAL_S, (1.0,))
        self.stretch(stream, self.stamp(stream), 0.0)
        torch.cuda.synchronize(device)
        origin = self.stamp(stream)
        stream.synchronize()
        self._origin_s, self._origin_ns = perf_counter(), int(origin.page[origin.place])
        began, due = self.read(trial), self.read(trial.after(1))
        if not (began and due and abs(due - began - _TRIAL_S) < _TRIAL_S / 10):
            raise OSError("the GPU's timer did not time a trial transfer")

    def stamp(self, stream: torch.cuda.Stream, room: int = 1) -> Stamps:
        """Have the stream note the time in the first of `room` new places."""
        stamps = self._reserve(room)
        self._launch("stamp", stream, stamps.address)
        return stamps

    def stretch(self, stream: torch.cuda.Stream, since: Stamps, share: float) -> Stamps:
        """Hold the stream for a share of the time since an earlier stamp of its own. Stamps both ends."""
        stamps = self._reserve(2)
        self._launch("stretch", stream, stamps.address, since.address, round(1e6 * share))
        return stamps

    def transfer(
        self, stream: torch.cuda.Stream, stamps: Stamps, seconds: float, shares: Sequence[float]
    ) -> None:
        """Hold the stream for `seconds` from the first stamp, and longer while others use the same links.

        It asks for a share of each of up to four links. The next two stamps get its due time and its end.
        """
        own = mask = 0
        for link, share in enumerate(shares):
            if units := int(share * _WHOLE_LINK):
                own, mask = own | units << 16 * link, mask | 0xFFFF << 16 * link
        demands = self._demands.data_ptr()
        self._launch("transfer", stream, stamps.address, demands, round(1e9 * seconds), own, mask)

    def read(self, stamps: Stamps) -> float | None:
        """By the host's `perf_counter`. None until the GPU has got there."""
        nanoseconds = int(stamps.page[stamps.place])
        return self._origin_s + (nanoseconds - self._origin_ns) / 1e9 if nanoseconds else None

    def _reserve(self, room: int) -> Stamps:
        if self._free.place + room > len(self._free.page):
            page = torch.zeros(_STAMPS_A_PAGE, dtype=torch.int64, device="cpu", pin_memory=True)
            self._pages.append(page)
            self._free = Stamps(page.numpy(), 0, page.data_ptr())
        stamps, self._free = self._free, self._free.after(room)
        return stamps

    def _launch(self, kernel: str, stream: torch.cuda.Stream, *arguments: int) -> None:
        self._arguments[: len(arguments)] = arguments
        one_thread, pointers = (1, 1, 1, 1, 1, 1), self._pointers.ctypes.data
        self._call(
            driver.cuLaunchKernel, self._kernels[kernel], *one_thread, 0, stream.cuda_stream, pointers, 0
        )

    def _call(self, function: Callable[..., Any], *arguments: object) -> Any:
        # Autograd's threads may have no context yet, and the script's current GPU may be another.
        _checked(driver.cuCtxPushCurrent, self._context)
        try:
            return _checked(function, *arguments)
        finally:
            driver.cuCtxPopCurrent()


def _checked(function: Callable[..., Any], *arguments: object) -> Any:
    try:
        status, *results = function(*arguments)
    except RuntimeError as error:
        raise OSError(f"there is no NVIDIA driver: {first_line(error)}") from error
    if status:
        raise OSError(f"{function.__name__} failed with {status!r}")
    return results[0] if results else None
