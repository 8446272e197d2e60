"""Carrying a job's system calls out in the private view, for Python, native code and other programs alike."""

import ctypes
import errno
import functools
import os
import re
import socket
import stat
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import ExitStack

from torchtwin.agent.view import seccomp
from torchtwin.agent.view.changes import Changes, RefusedError
from torchtwin.agent.view.paths import WRITING, is_under, mode_of

_CWD, _NOFOLLOW, _REMOVE_FOLDER, _FOLLOW, _NO_REPLACE = -100, 0x100, 0x200, 0x400, 1
_BUSY_READS, _BUSY_S = 1000, 5
_CODE = re.compile(r"^/(usr|etc)/|-packages/|/(lib|include|bin)(/|$)")
"""What a starting program or a compiler reads, which is no part of a step."""
_COMPILERS = re.compile(r"cc1(plus)?|clang.*|(.*-)?ld(\.\w+)?")
_RESULT_BYTES = {"stat": 144 if os.uname().machine == "x86_64" else 128, "statx": 256, "text": 4096}


def supervise(listener: seccomp.Listener, view: Changes, send: Callable[[str, str], None]) -> None:
    """It sends word of a path that was "refused", or for which there was "no_room"; and as `_Reads` does."""
    calls, reads = seccomp.system_calls(), _Reads(send)
    for notification in listener:
        _Call(listener, notification, calls[notification.number], view, reads).answer()


class _Reads:
    """A read by native code takes tens of microseconds longer here. A data set is better read without us.

    It tells once of each action that is "busy" with real files, and of each that was "needed" for a changed one.
    """

    def __init__(self, send: Callable[[str, str], None]) -> None:
        self.send, self._send_once = send, functools.cache(send)
        self._times = defaultdict[str, deque[float]](lambda: deque(maxlen=_BUSY_READS))

    def passed(self, action: str, process: str) -> None:
        (times := self._times[action]).append(time.monotonic())
        if len(times) == _BUSY_READS and times[-1] - times[0] < _BUSY_S:
            if _COMPILERS.fullmatch(os.path.basename(os.path.realpath(f"{process}/exe"))):
                times.clear()
            else:
                self._send_once("busy", action)

    def needed(self, action: str) -> None:
        self._send_once("needed", action)


class _Call:
    """An action gives the call's result, or None to let the kernel carry it out as it is."""

    def __init__(
        self,
        listener: seccomp.Listener,
        notification: seccomp.Notification,
        kind: seccomp.SystemCall,
        view: Changes,
        reads: _Reads,
    ) -> None:
        self._listener, self._notification, self._kind = listener, notification, kind
        self._view, self._reads = view, reads
        self._values = dict(zip(kind.parameters, notification.arguments, strict=False))
        self._process = f"/proc/{notification.thread}"
        self._paths: list[str] = []
        self._follow = (
            not {"nofollow"} & set(kind.parameters) and not self._values.get("options", 0) & _NOFOLLOW
        )
        self._may_block, self._starts_for_real = False, True

    def answer(self) -> None:
        try:
            self._paths = self._read_paths()
            is_systems = self._paths and all(map(self._view.is_system, self._paths))
            result = None if is_systems else getattr(self, f"_{self._kind.action}")(*self._paths)
        except BlockingIOError:
            if self._may_block:
                return self._listener.answer(self._notification, None, errno.EAGAIN)
            self._may_block = True
            return threading.Thread(target=self.answer, daemon=True).start()
        except Exception as error:  # the caller would wait for ever
            number = getattr(error, "errno", None) or errno.EIO
            if isinstance(error, RefusedError):
                self._reads.send("refused", error.filename)
            if number in (errno.ENOSPC, errno.EDQUOT) and self._paths:
                self._reads.send("no_room", self._paths[-1])
            return self._listener.answer(self._notification, None, number)
        return self._listener.answer(self._notification, result)

    def _open(self, path: str) -> int | None:
        view, flags = self._view, self._values.get("flags", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        if flags & os.O_NOFOLLOW and self._is_shared_memory(path):
            view.made.update([path] if flags & os.O_CREAT else [])
            return None
        if not flags & (WRITING | os.O_DIRECTORY | os.O_NOCTTY):
            self._note_read(path)
        is_listing = flags & (os.O_NONBLOCK | os.O_PATH | WRITING) == os.O_NONBLOCK  # as opendir and tar ask
        place = view.to_open(path, flags) if flags & WRITING or not self._is_direct(path) else None
        if is_listing and stat.S_ISDIR(mode_of(place or view.find(path))):
            listing = view.to_list(view.name(path))
            place = place if listing == view.find(path) else listing
        if place is None or view.is_system(place):
            return None
        if not self._may_block and stat.S_ISFIFO(mode_of(place)):
            raise BlockingIOError
        self._take_umask()
        # A descriptor opened with O_PATH cannot be handed over.
        descriptor = os.open(place, flags & ~os.O_PATH, self._values["mode"] & 0o7777)
        try:
            return self._listener.hand_over(self._notification, descriptor, flags)
        finally:
            os.close(descriptor)

    _create = _open

    def _note_read(self, path: str) -> None:
        if real := self._view.untouched(path):
            if not _CODE.search(real):
                self._reads.passed(self._kind.action, self._process)
        elif (place := self._view.find(path)) != path and (mode_of(place) or mode_of(path)):
            self._reads.needed(self._kind.action)

    def _look(self, path: str) -> int | None:
        self._note_read(path)
        if self._is_direct(path):
            return None
        place = self._view.find(path, self._follow)
        return None if self._view.is_system(place) else self._repeat_at(place)

    def _make(self, path: str) -> int:
        self._take_umask()
        return self._repeat_at(self._view.to_make(path))

    def _remove(self, path: str) -> int | None:
        if self._is_shared_memory(path):
            self._view.made.discard(path)
            return None
        self._view.remove(path, folder=bool(self._values.get("options", 0) & _REMOVE_FOLDER))
        return 0

    def _rmdir(self, path: str) -> int:
        self._view.remove(path, folder=True)
        return 0

    def _move(self, source: str, target: str) -> int:
        if how := self._values["how"] & 0xFFFFFFFF if "how" in self._values else 0:
            if how != _NO_REPLACE:
                raise OSError(errno.EINVAL, "as on a file system that cannot exchange")
            if mode_of(self._view.find(target, follow=False)):
                raise OSError(errno.EEXIST, target)
        self._view.move(source, target)
        return 0

    def _link(self, source: str, target: str) -> int:
        own = source.replace("/proc/self", self._process, 1)
        if (
            source.startswith("/proc/") and not os.stat(own).st_nlink
        ):  # a file made with O_TMPFILE gets its name
            seccomp.libc.linkat(
                _CWD, os.fsencode(own), _CWD, os.fsencode(self._view.to_make(target)), _FOLLOW
            )
            if not mode_of(self._view.find(target)):
                raise OSError(ctypes.get_errno(), target)
        else:
            self._view.hard_link(
                os.readlink(own) if source.startswith("/proc/") else source,
                target,
                bool(self._values.get("options", 0) & _FOLLOW),
            )
        return 0

    def _change(self, path: str) -> int | None:
        if self._needs_no_shadow(path):
            return None
        return self._repeat_at(
            self._view.to_change(path, self._follow, empty=self._values.get("length") == 0)
        )

    def _label(self, path: str) -> None:
        if not self._needs_no_shadow(path):
            raise OSError(errno.ENOTSUP, "programs that copy files expect this of some file systems")

    def _labels(self, path: str) -> None:
        if not self._is_direct(path):
            self._label(path)

    def _bind(self) -> None:
        address = self._read(self._values["address"], self._values["size"] & 0xFF)
        path = os.fsdecode(address[2:].partition(b"\0")[0])
        if address[:2] == bytes(ctypes.c_ushort(socket.AF_UNIX)) and path:
            path = os.path.join(os.readlink(f"{self._process}/cwd"), path)
            if not self._view.is_real(path):
                raise RefusedError(errno.EACCES, os.strerror(errno.EACCES), path)

    def _is_direct(self, path: str) -> str | None:
        """The real path, if the kernel would come to it by itself."""
        return self._view.untouched(path) if self._starts_for_real else None

    def _is_shared_memory(self, path: str) -> bool:
        """A loader makes some for every batch, so it is spared our time."""
        return os.path.dirname(path) == "/dev/shm" and self._view.is_real(path)

    def _needs_no_shadow(self, path: str) -> bool:
        real = self._is_direct(path) if self._follow else None
        return bool(real and self._view.is_real(real))

    def _repeat_at(self, place: str) -> int:
        """Make the same call here, on another path."""
        arguments: list[object] = []
        with ExitStack() as stack:
            for parameter, value in zip(self._kind.parameters, self._notification.arguments, strict=False):
                if parameter in ("path", "nofollow"):
                    arguments.append(os.fsencode(place))
                elif parameter == "descriptor":
                    arguments.append(descriptor := os.open(place, os.O_RDONLY))
                    stack.callback(os.close, descriptor)
                elif parameter in ("target", "times") and value:
                    arguments.append(self._read(value, 4096))
                elif parameter in _RESULT_BYTES:
                    arguments.append(out := ctypes.create_string_buffer(_RESULT_BYTES[parameter]))
                else:
                    arguments.append({"at": _CWD, "size": min(value, 4096)}.get(parameter, value))
            result = seccomp.syscall(self._notification.number, *arguments)
        for parameter in _RESULT_BYTES.keys() & self._values.keys():
            memory = os.open(f"{self._process}/mem", os.O_WRONLY)
            os.pwrite(memory, out.raw[: result or None], self._values[parameter])
            os.close(memory)
        return result

    def _read_paths(self) -> list[str]:
        paths, at = [], _CWD
        for parameter, value in zip(self._kind.parameters, self._notification.arguments, strict=False):
            if parameter in ("at", "descriptor"):
                at = ctypes.c_int(value).value
            if parameter in ("path", "nofollow", "descriptor"):
                is_given = value and parameter != "descriptor"
                path = os.fsdecode(self._read(value, 4096).partition(b"\0")[0]) if is_given else ""
                if is_given and not path and not self._values.get("options", 0) & seccomp.AT_EMPTY_PATH:
                    raise OSError(errno.ENOENT, path)
                if self._kind.action in ("change", "label") and path.startswith("/proc/self/fd/"):
                    at, path = int(path.rpartition("/")[2]), ""
                paths.append(path if path.startswith("/") else self._beside(at, path))
        return paths

    def _beside(self, at: int, path: str) -> str:
        opened = f"{self._process}/{'cwd' if at == _CWD else f'fd/{at}'}"
        place = os.readlink(opened)
        if not path and (not place.startswith("/") or is_under(place, self._view.folder)):
            return opened  # a pipe, or a file in the shadow
        name = self._view.name_of(place)
        self._starts_for_real &= name == place
        return os.path.join(name, path) if path else name

    def _read(self, address: int, size: int) -> bytes:
        memory = os.open(f"{self._process}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        finally:
            os.close(memory)

    def _take_umask(self) -> None:
        with open(f"{self._process}/status", "rb") as status:
            os.umask(int(status.read().partition(b"Umask:")[2].split()[0], 8))
