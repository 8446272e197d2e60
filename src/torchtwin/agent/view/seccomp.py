"""Linux's seccomp notifications: chosen system calls of a job wait until another process has answered them."""

import ctypes
import errno
import fcntl
import os
import platform
import re
import select
import struct
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from torchtwin.agent.view.paths import DIRECT, WRITING

AT_EMPTY_PATH = 0x1000


class SystemCall(NamedTuple):
    action: str
    parameters: list[str]
    """`at` is the folder of the `path` after it, and `nofollow` a path whose last link is not followed."""


# The numbers on x86-64 and on Arm, the action, and the parameters.
_CALLS = """
  2    -   open     path flags mode
257   56   open     at path flags mode
 85    -   create   path mode
  4    -   look     path stat
  6    -   look     nofollow stat
262   79   look     at path stat options
332  291   look     at path options mask statx
 21    -   look     path how
269   48   look     at path how
439  439   look     at path how options
 89    -   look     nofollow text size
267   78   look     at nofollow text size
 83    -   make     nofollow mode
258   34   make     at nofollow mode
133    -   make     nofollow mode device
259   33   make     at nofollow mode device
 88    -   make     target nofollow
266   36   make     target at nofollow
 87    -   remove   nofollow
263   35   remove   at nofollow options
 84    -   rmdir    nofollow
 82    -   move     nofollow nofollow
264   38   move     at nofollow at nofollow
316  276   move     at nofollow at nofollow how
 86    -   link     nofollow nofollow
265   37   link     at nofollow at nofollow options
 76   45   change   path length
 90    -   change   path mode
268   53   change   at path mode
452  452   change   at path mode options
 91   52   change   descriptor mode
 92    -   change   path user group
 94    -   change   nofollow user group
260   54   change   at path user group options
 93   55   change   descriptor user group
132    -   change   path times
235    -   change   path times
261    -   change   at path times
280   88   change   at path times options
188    5   label    path
189    6   label    nofollow
190    7   label    descriptor
197   14   label    path
198   15   label    nofollow
199   16   label    descriptor
191    8   labels   path
192    9   labels   nofollow
194   11   labels   path
195   12   labels   nofollow
 49  200   bind     socket address size
437  437   absent
463  463   absent
466  466   absent
"""
_MACHINES = {"x86_64": (0, 0xC000003E, 317), "aarch64": (1, 0xC00000B7, 277)}
"""The column above, the kernel's name for the machine, and the number of seccomp itself."""
_LOAD, _IF_EQUAL, _IF_ANY, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_RECEIVE, _SEND, _ADD_DESCRIPTOR, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
# Without the first, older kernels slow the whole job against Spectre. The last came with Linux 5.19.
_SPEC_ALLOW, _NEW_LISTENER, _WAIT_KILLABLE = 4, 8, 32

libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long


def system_calls() -> dict[int, SystemCall]:
    column = _MACHINES[platform.machine()][0]
    rows = (row.split() for row in _CALLS.strip().splitlines())
    return {int(row[column]): SystemCall(row[2], row[3:]) for row in rows if row[column] != "-"}


def syscall(*arguments: object) -> int:
    result: int = libc.syscall(*(ctypes.c_ulong(a) if isinstance(a, int) else a for a in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def forbid_new_privileges() -> None:
    """The kernel asks this of a thread that confines itself."""
    libc.prctl(38, *map(ctypes.c_ulong, (1, 0, 0, 0)))


class Notification(NamedTuple):
    id: int
    thread: int
    number: int
    arguments: tuple[int, ...]


class Listener:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        with suppress(OSError):  # from Linux 6.6: answer on the caller's own core, which is quicker
            fcntl.ioctl(descriptor, _SET_FLAGS, 1)

    def __iter__(self) -> Iterator[Notification]:
        """Until the last of the processes has ended."""
        poll = select.poll()
        poll.register(self._descriptor, select.POLLHUP)
        while True:
            try:
                fcntl.ioctl(self._descriptor, _RECEIVE, data := bytearray(80))
            except (FileNotFoundError, InterruptedError):  # the caller died first
                if poll.poll(0):
                    return
            else:
                identity, thread, number, *arguments = struct.unpack("QI4xi12x6Q", data)
                yield Notification(identity, thread, number, tuple(arguments))

    def answer(self, call: Notification, result: int | None, error: int = 0) -> None:
        """With neither a result nor an error, the kernel carries the call out."""
        answer = struct.pack("QqiI", call.id, result or 0, -error, result is None and not error)
        with suppress(FileNotFoundError):
            fcntl.ioctl(self._descriptor, _SEND, answer)

    def hand_over(self, call: Notification, descriptor: int, flags: int) -> int:
        """The number that an open file of ours gets in the caller."""
        request = bytearray(struct.pack("QIIII", call.id, 0, descriptor, 0, flags & os.O_CLOEXEC))
        return int(fcntl.ioctl(self._descriptor, _ADD_DESCRIPTOR, request))


def listen_to_this_thread(unheard: Collection[str]) -> Listener | None:
    """For good, and to every process that it starts. None where that cannot be done, or not answered.

    `unheard` are the actions, of "open" and "look", that go to the kernel unless they would change something.
    """
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    if (
        platform.machine() not in _MACHINES
        or [int(part) for part in re.findall(r"\d+", platform.release())[:2]] < [5, 9]
        or (scope.exists() and int(scope.read_text()) > 1)  # the caller's memory could not be read
    ):
        return None
    _, machine, seccomp = _MACHINES[platform.machine()]
    code = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, machine), (_RETURN, 0, 0, _ALLOW), (_LOAD, 0, 0, 0)]
    for number, call in system_calls().items():
        body = list(_decide(call, heard=call.action not in unheard))
        code += [(_IF_EQUAL, 0, len(body), number), *body]
    code.append((_RETURN, 0, 0, _ALLOW))
    instructions = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in code))
    program = struct.pack("HP", len(code), ctypes.addressof(instructions))
    forbid_new_privileges()
    for flags in (_SPEC_ALLOW | _NEW_LISTENER | _WAIT_KILLABLE, _SPEC_ALLOW | _NEW_LISTENER):
        with suppress(OSError):  # there can be only one listener, and WSL and some containers have theirs
            return Listener(syscall(seccomp, 1, flags, program))
    return None


def _decide(call: SystemCall, *, heard: bool) -> Iterator[tuple[int, int, int, int]]:
    def rule(parameter: str, test: int, value: int, verdict: int) -> list[tuple[int, int, int, int]]:
        if parameter not in call.parameters:
            return []
        offset = 16 + 8 * call.parameters.index(parameter)
        return [(_LOAD, 0, 0, offset), (test, 0, 1, value), (_RETURN, 0, 0, verdict)]

    if call.action == "open":
        yield from rule("flags", _IF_ANY, WRITING, _NOTIFY)
        yield from rule("at", _IF_EQUAL, DIRECT, _ALLOW)
        yield from rule("flags", _IF_ANY, os.O_DIRECTORY | os.O_NOCTTY, _NOTIFY)
        yield from rule("flags", _IF_ANY, os.O_CLOEXEC, _ALLOW)  # Python's reads, which need no help
    elif call.action == "look":
        yield from rule("at", _IF_EQUAL, DIRECT, _ALLOW)
        yield from rule("options", _IF_ANY, AT_EMPTY_PATH, _ALLOW)  # fstat
    # Callers of the newest calls fall back on older ones.
    yield _RETURN, 0, 0, _FAIL | errno.ENOSYS if call.action == "absent" else _NOTIFY if heard else _ALLOW
