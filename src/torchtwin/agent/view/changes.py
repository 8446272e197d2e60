"""Making a script's changes in the shadow tree."""

import errno
import fcntl
import os
import stat
import struct
from contextlib import suppress
from functools import cached_property
from os import access, chmod, link, lstat, mkdir, readlink, rename, rmdir, statvfs, symlink, unlink, utime
from os.path import split

from torchtwin.agent.view.paths import INHERIT, WRITING, Paths, is_under, mode_of

_MOST_LISTED = 20_000
_open = open


class RefusedError(PermissionError):
    """The change could be neither held back nor let through."""


class Changes(Paths):
    """Each method takes the script's own paths, and fails as its system call would."""

    @cached_property
    def made(self) -> set[str]:
        """The real paths that the script has made."""
        return set()

    def to_list(self, name: str) -> str:
        """For native code: a folder of empty stand-ins for the entries of one that is both real and in the shadow."""
        place = self.place(name)
        if place == self.shadow(name) or not mode_of(self.shadow(name)):
            return place
        if len(entries := self.entries(name)) > _MOST_LISTED:
            return place
        os.makedirs(listing := f"{self.folder}/listings/{os.urandom(8).hex()}{name}")
        for entry, kind in entries.items():
            path = f"{listing}/{entry}"
            if kind == stat.S_IFLNK:
                symlink(entry, path)
            else:
                (mkdir if kind == stat.S_IFDIR else os.mknod)(path)
        return listing

    def to_open(self, path: str, flags: int) -> str:
        """The place to open with those flags."""
        is_new = flags & os.O_CREAT and flags & os.O_EXCL
        name = self.name(path, follow=not is_new and not flags & os.O_NOFOLLOW)
        mode = mode_of(place := self.place(name))
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            return name if self.is_real(name) else self._shadow_folder(name)
        if not mode and flags & os.O_CREAT:
            return self.to_make(path, name)
        if stat.S_ISREG(mode) and flags & WRITING & ~os.O_CREAT and not is_new:
            self._check_writable(path, name)
            return self.to_change(path, empty=bool(flags & os.O_TRUNC))
        return place

    def to_make(self, path: str, name: str = "") -> str:
        """The place for a new file, folder or link."""
        name = name or self.name(path, follow=False)
        if mode_of(self.place(name)):
            raise _error(errno.EEXIST, path)
        # The folders on the way to an allowed path must be real too.
        leads_to_allowed = any(allowed.startswith(f"{name}/") for allowed in self._allowed)
        if self.is_real(name) or (leads_to_allowed and not mode_of(name)):
            self.made.add(name)
            return name
        self._shadow_folder(split(name)[0])
        self._check_writable(path, split(name)[0])
        self._log(path, name)
        return self.shadow(name)

    def to_change(self, path: str, follow: bool = True, *, empty: bool = False) -> str:
        """The place of something that exists, after a real one has been copied into the shadow."""
        name = self.name(path, follow)
        place, shadow = self.place(name), self.shadow(name)
        if self.is_real(name) or place == shadow:
            return place
        if stat.S_ISDIR(mode_of(place)):
            return self._shadow_folder(name)
        self._shadow_folder(split(name)[0])
        draft = f"{self.folder}/copy-{os.urandom(8).hex()}"
        try:
            _copy(place, draft, empty=empty)
            with suppress(FileExistsError):  # another rank was first
                link(draft, shadow, follow_symlinks=False)
        finally:
            with suppress(FileNotFoundError):
                unlink(draft)
        self._record({name: ""})
        self._log(path, name)
        return shadow

    def remove(self, path: str, *, folder: bool = False) -> None:
        name = self.name(path, follow=False)
        place, shadow, delete = self.place(name), self.shadow(name), rmdir if folder else unlink
        if self.is_real(name):
            self.made.discard(name)
            delete(name)
            return self._announce()
        self._check_removable(path, name, folder=folder)
        self._check_writable(path, split(name)[0])
        if mode_of(shadow):
            delete(shadow)
        if place != shadow:
            self._shadow_folder(split(name)[0])
            self._record({name: ""})
            self._log(path, name)
        return None

    def move(self, source: str, target: str) -> None:
        """A real file or folder is not copied: the journal says where it now shows."""
        old, new = self.name(source, follow=False), self.name(target, follow=False)
        if not (mode := mode_of(place := self.place(old))):
            raise _error(errno.ENOENT, source)
        if old == new or (self.is_real(old) and self.is_real(new)):
            (self.made.add if old in self.made else self.made.discard)(new)
            if old != new:
                rename(old, new)
            return self._announce()
        if is_under(new, old):
            raise _error(errno.EINVAL, source)
        if mode_of(self.place(new)):
            self._check_removable(target, new, folder=stat.S_ISDIR(mode))
        if self.is_real(old) and old not in self.made:  # it would be lost with the shadow
            raise RefusedError(errno.EACCES, os.strerror(errno.EACCES), new)
        if self.is_real(old) or self.is_real(new):
            return self._move_across(old, new)
        self._shadow_folder(split(old)[0])
        self._shadow_folder(split(new)[0])
        if mode_of(self.shadow(old)):
            rename(self.shadow(old), self.shadow(new))
        elif mode_of(self.shadow(new)):
            self.remove(new, folder=stat.S_ISDIR(mode))
        entries = {}
        if stat.S_ISDIR(mode):
            inside = {name: real for name, real in self.moved.items() if name.startswith(f"{old}/")}
            entries = {name: INHERIT for name in self.moved if name.startswith((f"{old}/", f"{new}/"))}
            entries |= {new + name[len(old) :]: real for name, real in inside.items()}
        if place != self.shadow(old):
            entries |= {old: "", new: place}
            self._log(source, old)
        elif (replaced := self.real(new)) and mode_of(replaced):
            entries[new] = ""
        self._record(entries)
        return self._log(target, new)

    def hard_link(self, source: str, target: str, follow: bool = False) -> None:
        if self.is_real(self.name(source, follow)) != self.is_real(self.name(target, follow=False)):
            raise _error(errno.EXDEV, source)
        link(self.to_change(source, follow), self.to_make(target), follow_symlinks=False)

    def _move_across(self, old: str, new: str) -> None:
        """Between the shadow and an allowed path, which may be on different disks."""
        if stat.S_ISDIR(mode_of(self.place(old))):
            if not mode_of(self.place(new)):
                mkdir(self.to_make(new))
            for entry in self.entries(old):
                self.move(f"{old}/{entry}", f"{new}/{entry}")
            return self.remove(old, folder=True)
        home = split(new)[0] if self.is_real(new) else self.folder
        _copy(self.place(old), draft := f"{home}/.torchtwin-{os.urandom(8).hex()}")
        if not self.is_real(new) and mode_of(self.place(new)):
            self.remove(new)
        rename(draft, new if self.is_real(new) else self.to_make(new))
        self._announce()
        return self.remove(old)

    def _check_removable(self, path: str, name: str, *, folder: bool) -> None:
        if not (mode := mode_of(self.place(name))):
            raise _error(errno.ENOENT, path)
        if stat.S_ISDIR(mode) != folder:
            raise _error(errno.ENOTDIR if folder else errno.EISDIR, path)
        if folder and self.entries(name):
            raise _error(errno.ENOTEMPTY, path)

    def _check_writable(self, path: str, name: str) -> None:
        if not access(self.place(name), os.W_OK):
            raise _error(errno.EACCES, path)

    def _shadow_folder(self, name: str) -> str:
        if not stat.S_ISDIR(mode := mode_of(self.place(name))):
            raise _error(errno.ENOTDIR if mode else errno.ENOENT, name)
        if not mode_of(shadow := self.shadow(name)):
            self._shadow_folder(split(name)[0])
            with suppress(FileExistsError):
                mkdir(shadow)
        return shadow

    def _record(self, entries: dict[str, str]) -> None:
        with _open(f"{self.folder}/journal-size", "r+b") as size:
            fcntl.flock(size, fcntl.LOCK_EX)
            with _open(f"{self.folder}/journal", "ab") as journal:
                journal.write(os.fsencode("".join(f"{name}\0{real}\0" for name, real in entries.items())))
                end = journal.tell()
            size.write(struct.pack("Q", end))
        self._catch_up()

    def _announce(self) -> None:
        """A real path may now lead elsewhere, so every process must forget what it knew."""
        self._record({self.folder: INHERIT})

    def _log(self, path: str, name: str) -> None:
        """For the line that says what was held back. Temporary files are no news."""
        if not is_under(path, f"{self.folder}/tmp"):
            with _open(f"{self.folder}/log", "ab") as log:
                log.write(os.fsencode(f"{name}\0"))


def _copy(place: str, copy: str, *, empty: bool = False) -> None:
    status = lstat(place)
    if stat.S_ISLNK(status.st_mode):
        return symlink(readlink(place), copy)
    if not stat.S_ISREG(status.st_mode):
        raise _error(errno.EPERM, place)
    room = statvfs(split(copy)[0])
    if not empty and status.st_blocks * 512 > room.f_bavail * room.f_frsize:
        raise _error(errno.ENOSPC, place)
    with _open(place, "rb") as old, _open(copy, "xb") as new:
        while not empty and os.sendfile(new.fileno(), old.fileno(), None, 2**30):
            pass
    chmod(copy, stat.S_IMODE(status.st_mode))
    return utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
