"""Where a path of the script's really leads.

A *name* is an absolute path with no links, as the script sees it. A *place* is where that is on the disk.
"""

import errno
import mmap
from contextlib import suppress
from os import (
    O_CREAT,
    O_DIRECTORY,
    O_RDONLY,
    O_RDWR,
    O_TRUNC,
    O_WRONLY,
    close,
    fsdecode,
    getcwd,
    lstat,
    readlink,
    scandir,
    strerror,
)
from os import open as open_descriptor
from os.path import join, normpath, split
from stat import S_IFDIR, S_IFLNK, S_IFMT, S_IFREG

DIRECT = 0x7FFF_0000
"""As a `dir_fd`, which an absolute path does not use, it tells the supervisor that the path is a place."""
WRITING = O_WRONLY | O_RDWR | O_CREAT | O_TRUNC
INHERIT = "-"
"""In the journal, it takes an entry back."""

_MOST_REMEMBERED = 200_000
_MOST_LINKS = 40
_open = open


class Paths:
    def __init__(self, folder: str, temporary: str, allowed: list[str], shared_memory: list[str]) -> None:
        """Writes under `allowed` are real. `shared_memory` is what /dev/shm held before the run."""
        self.folder, self.temporary = folder, temporary
        self.moved: dict[str, str] = {}
        """By name: the real path that is seen there, or "" if none is."""
        self._real = tuple(f"{path.rstrip('/')}/" for path in (folder, "/dev", "/proc", "/sys", *allowed))
        self._allowed, self._shared_memory = self._real[4:], set(shared_memory)
        # The temporary folder has a short shadow of its own, since a socket's path is limited to 107 bytes.
        self._shadows = {f"{folder}/tmp": temporary, f"{folder}/files": ""}
        self._untouched: dict[str, str] = {}
        self.data_sets: dict[str, str] = {}
        """By folder as it is written: the suffix of files there that may be opened as they are."""
        self.journal_read = 0
        with _open(f"{folder}/journal-size", "rb") as size:
            self.journal_size = memoryview(mmap.mmap(size.fileno(), 8, prot=mmap.PROT_READ)).cast("Q")

    def find(self, path: str, follow: bool = True) -> str:
        return (follow and self.untouched(path)) or self.place(self.name(path, follow))

    def untouched(self, path: str, links: int = 0) -> str | None:
        """The real path, if it exists and the script has changed nothing on the way to it."""
        if self.journal_size[0] > self.journal_read:
            self._catch_up()
        if real := self._untouched.get(path):
            return real
        with suppress(OSError):
            if links <= _MOST_LINKS and (real := self._follow_real(path, links)):
                if len(self._untouched) > _MOST_REMEMBERED:
                    self.forget()
                self._untouched[path] = real
        return real

    def forget(self) -> None:
        self._untouched.clear()
        self.data_sets.clear()

    def name(self, path: str, follow: bool = True, links: int = 0) -> str:
        if not path.startswith("/"):
            path = join(self.name_of(getcwd()), path)
        head, tail = split(self._unshadowed(path).rstrip("/") or "/")
        name = normpath(join(self.untouched(head) or self.name(head, True, links), tail))
        if links > _MOST_LINKS:
            raise OSError(errno.ELOOP, strerror(errno.ELOOP), path)
        try:
            target = follow and not self.is_system(name) and readlink(self.place(name), dir_fd=DIRECT)
        except OSError:
            return name
        return self.name(join(split(name)[0], target), True, links + 1) if target else name

    def place(self, name: str) -> str:
        """A folder that is both real and in the shadow counts as real."""
        if self.is_real(name):
            return name
        real = self.real(name)
        return real if real and mode_of(real) else self.shadow(name)

    def real(self, name: str) -> str:
        """The real path that would show there, or "" if none can."""
        above = name
        while above and above not in self.moved:
            above = above.rpartition("/")[0]
        return self.moved[above] and self.moved[above] + name[len(above) :] if above else name

    def shadow(self, name: str) -> str:
        return next(root + name[len(top) :] for root, top in self._shadows.items() if is_under(name, top))

    def name_of(self, place: str) -> str:
        """Of a working directory or an open file."""
        for name, real in list(self.moved.items()):
            if real and is_under(place, real):
                return name + place[len(real) :]
        return self._unshadowed(place)

    def entries(self, name: str) -> dict[str, int]:
        """A folder's, with their types as in `st_mode`."""
        place, shadow = self.place(name), self.shadow(name)
        found = (_list(shadow) if place != shadow and mode_of(shadow) else {}) | _list(place)
        for each in (*self.moved, *(path.rstrip("/") for path in self._allowed)):
            if split(each)[0] == name:
                found[split(each)[1]] = S_IFMT(mode_of(self.place(each)))
        return {entry: kind for entry, kind in found.items() if kind}

    def is_real(self, name: str) -> bool:
        if name.startswith("/dev/shm/") and name.split("/")[3] in self._shared_memory:
            return self.is_allowed(name)
        return f"{name}/".startswith(self._real)

    def is_allowed(self, name: str) -> bool:
        return f"{name}/".startswith(self._allowed)

    def is_system(self, name: str) -> bool:
        """What these lead to depends on the process that asks."""
        return name.startswith(("/dev/", "/proc/", "/sys/")) and not is_under(name, "/dev/shm")

    def _unshadowed(self, path: str) -> str:
        if path.startswith(listings := f"{self.folder}/listings/"):
            return "/" + path.removeprefix(listings).partition("/")[2]
        return next((top + path[len(at) :] for at, top in self._shadows.items() if is_under(path, at)), path)

    def _follow_real(self, path: str, links: int) -> str | None:
        head, tail = split(path.rstrip("/"))
        if not tail:
            return "/" if path else self.untouched(getcwd())
        if not (parent := self.untouched(head, links)):
            return None
        real = normpath(join(parent, tail))
        if real in self.moved or real == self.folder:
            return None
        try:
            return (
                real
                if self.is_system(real)
                else self.untouched(join(parent, readlink(real, dir_fd=DIRECT)), links + 1)
            )
        except OSError as error:
            return real if error.errno == errno.EINVAL else None

    def _catch_up(self) -> None:
        start, end = self.journal_read, self.journal_size[0]
        with _open(f"{self.folder}/journal", "rb") as journal:
            journal.seek(start)
            words = fsdecode(journal.read(end - start)).split("\0")
        for name, real in zip(words[::2], words[1::2], strict=False):
            self.moved[name] = real
            if real == INHERIT:
                del self.moved[name]
        self.journal_read = end
        self.forget()


def is_under(path: str, top: str) -> bool:
    return f"{path}/".startswith(f"{top}/")


def mode_of(place: str) -> int:
    """0 if nothing is there."""
    try:
        return lstat(place, dir_fd=DIRECT).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _list(place: str) -> dict[str, int]:
    descriptor = open_descriptor(place, O_RDONLY | O_DIRECTORY, dir_fd=DIRECT)
    try:
        with scandir(descriptor) as entries:
            return {
                e.name: S_IFLNK if e.is_symlink() else S_IFDIR if e.is_dir() else S_IFREG for e in entries
            }
    finally:
        close(descriptor)
