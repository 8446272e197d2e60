"""The process between torchtwin and a job. It outlives both, however they end, and clears up after them.

It starts the job's commands, confined to the private view, and answers their system calls.
"""

import os
import queue
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from msgspec import Struct

from torchtwin.agent.link import Link
from torchtwin.agent.plan import UNSUPERVISED_VARIABLE, Plan, View
from torchtwin.agent.view import landlock, seccomp
from torchtwin.agent.view.changes import Changes
from torchtwin.agent.view.supervisor import supervise

_SIGNAL_WHEN_ORPHANED, _ADOPT_ORPHANS = 1, 36


class Commands(Struct):
    words: list[bytes]
    environments: list[dict[bytes, bytes]]
    """The command is started once with each."""
    cwd: bytes
    parent: int
    may_go_unguarded: bool
    unheard: set[str]
    """As for `seccomp.listen_to_this_thread`."""


class Guards(Struct):
    supervisor: bool
    landlock: bool


def main(folder: Path) -> None:
    signals, noted = os.pipe()
    os.set_blocking(noted, False)
    signal.set_wakeup_fd(noted)
    for number in (signal.SIGTERM, signal.SIGCHLD, signal.SIGINT, signal.SIGHUP):
        # The job inherits SIG_IGN, as from nohup, but not a handler.
        if number in (signal.SIGTERM, signal.SIGCHLD) or signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    seccomp.libc.prctl(_SIGNAL_WHEN_ORPHANED, signal.SIGTERM, 0, 0, 0)
    seccomp.libc.prctl(_ADOPT_ORPHANS, 1, 0, 0, 0)
    cleanup = ExitStack()
    try:
        link = Link(folder, on_loss=lambda: os.kill(os.getpid(), signal.SIGTERM))
        commands = link.read("commands", Commands)
        if os.getppid() == commands.parent:
            _keep(link, commands, Plan.load(folder).view, signals, cleanup)
    finally:
        _kill_descendants()
        cleanup.close()
        _remove(folder)
    os._exit(0)


def _keep(link: Link, commands: Commands, view: View | None, signals: int, cleanup: ExitStack) -> None:
    """Until SIGTERM."""
    listeners = queue.Queue[seccomp.Listener]()

    def answer_calls() -> None:
        supervise(listeners.get(), changes, link.send)

    if view:
        changes = Changes(str(link.folder), *view)
        cleanup.callback(_remove_shared_memory, changes)
        threading.Thread(target=answer_calls, daemon=True).start()
    # Confinement binds a thread and what it starts, so a thread is spent on it.
    with ThreadPoolExecutor(1) as pool:
        started = pool.submit(_start, link, commands, view, listeners).result()
    # The job stays in the terminal's process group. We leave it, to outlive a signal to the whole group.
    os.setpgid(0, 0)
    numbers = {process.pid: number for number, process in enumerate(started)}
    while signal.SIGTERM not in os.read(signals, 256):
        for process, status in _reap():
            if process in numbers:
                link.send("exited", (numbers.pop(process), os.waitstatus_to_exitcode(status)))


def _reap() -> Iterator[tuple[int, int]]:
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended


def _start(
    link: Link, commands: Commands, view: View | None, listeners: queue.Queue[seccomp.Listener]
) -> list["subprocess.Popen[bytes]"]:
    added = {}
    if view:
        if listener := seccomp.listen_to_this_thread(commands.unheard):
            listeners.put(listener)
        else:
            added[UNSUPERVISED_VARIABLE.encode()] = b"1"
        writable = [str(link.folder), "/dev", "/proc", "/dev/stdout", "/dev/stderr"]
        writable += view.allowed if listener else map(_existing, view.allowed)
        guards = Guards(listener is not None, landlock.confine_this_thread(writable, truncating=not listener))
        link.send("guards", guards)
        if not (guards.supervisor or guards.landlock or commands.may_go_unguarded):
            return []
    try:
        return [
            subprocess.Popen(commands.words, cwd=commands.cwd, env=each | added, close_fds=False)
            for each in commands.environments
        ]
    except OSError as error:
        link.send("unstarted", error.strerror)
        return []


def _existing(path: str) -> str:
    """Landlock can allow only what exists. A name with no suffix is taken for a folder's."""
    with suppress(OSError):
        Path(path).touch(exist_ok=False) if Path(path).suffix else Path(path).mkdir(parents=True)
    return path


def _kill_descendants() -> None:
    while members := psutil.Process().children(recursive=True):
        # Frozen first, so that none sees another die and prints a traceback about it.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for member in members:
                with suppress(psutil.Error):
                    member.send_signal(number)
        if not list(_reap()):
            time.sleep(0.005)


def _remove_shared_memory(changes: Changes) -> None:
    """Python's own tracker of it is killed with the rest."""
    for path in map(Path, list(changes.made)):
        if path.parent == Path("/dev/shm") and not changes.is_allowed(str(path)):
            shutil.rmtree(path, ignore_errors=True)
            path.unlink(missing_ok=True)


def _remove(folder: Path) -> None:
    for parent, inner, _ in os.walk(folder):
        for path in (Path(parent, name) for name in inner):
            if not path.is_symlink():  # the script may have made a folder read-only
                path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
