"""A user's command, running with a hook in each of its Python processes."""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Self

import msgspec
import psutil

from torchtwin.agent.link import JOB_VARIABLE, SETTINGS_NAME, SOCKET_NAME, Message, pack, unpack
from torchtwin.errors import ScriptError, TorchtwinError

Command = str | Sequence[str | os.PathLike[str]]

_POLL_S = 0.1
_LONGEST_SOCKET_FOLDER = 70  # a socket's whole path is limited to about 100 bytes


def command_words(command: Command) -> list[str]:
    words = shlex.split(command) if isinstance(command, str) else [os.fspath(word) for word in command]
    if not words:
        raise TorchtwinError("the command is empty. Give one such as: python train.py")
    return words


class Job:
    """A context manager. On leaving it, however that happens, every process of the job is gone.

    `hook` names a function, as "module:function", that each process calls with a `Link` once it has
    imported torch. That includes launchers and loader workers, so a hook should wait for steps. A program of
    our own needs no hook: it calls `Link.of_this_job`. `early_hook` is called with nothing as Python starts, and
    the process ends if it fails.
    """

    def __init__(
        self,
        command: Command,
        hook: str | None,
        settings: object = None,
        *,
        environment: Mapping[str, str] | None = None,
        stdout: int | None = None,
        stderr: int | None = None,
        early_hook: str | None = None,
    ) -> None:
        self.command = command_words(command)
        self.hooked = False
        """Whether any process has imported torch."""
        self._hook, self._early_hook, self._settings = hook, early_hook, settings
        self._environment, self._stdout, self._stderr = dict(environment or {}), stdout, stderr
        self._connections: list[Connection] = []
        self._senders: dict[int, Connection] = {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            short = None if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_SOCKET_FOLDER else "/tmp"
            self.folder = folder = Path(tempfile.mkdtemp(prefix="torchtwin-", dir=short))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            (folder / SETTINGS_NAME).write_bytes(msgspec.msgpack.encode(self._settings))
            self._listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            self._listener.bind(str(folder / SOCKET_NAME))
            self._listener.listen(socket.SOMAXCONN)
            self._plan = json.dumps({"hook": self._hook, "early_hook": self._early_hook, **_plan(folder)})
            self._process = self._start()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            self._kill_all()
            for connection in self._connections:
                connection.close()

    def receive(self, timeout_s: float | None = None) -> Message | None:
        """The next message, or None once the command has ended. Raises TimeoutError."""
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        while True:
            ended = self._process.poll() is not None
            ready = wait([self._listener, *self._connections], 0 if ended else _POLL_S)
            if not ready and ended:
                return None
            if not ready and deadline is not None and time.monotonic() > deadline:
                raise TimeoutError
            if self._listener in ready:
                self._connections.append(Connection(self._listener.accept()[0].detach()))
            for connection in [connection for connection in self._connections if connection in ready]:
                if message := self._read(connection):
                    return message

    def messages(self) -> Iterator[Message]:
        return iter(self.receive, None)

    def send(self, process: int, kind: str, body: object = None) -> None:
        """To the sender of an earlier message. If it has died, `receive` and `check` will tell."""
        with suppress(OSError):
            self._senders[process].send_bytes(pack(kind, body))

    def wait(self) -> int:
        """The command's exit status."""
        return self._process.wait()

    def check(self) -> None:
        """Once the command has ended, raise if it failed or never reached our hook."""
        status, shown = self.wait(), shlex.join(self.command)
        if status == -signal.SIGINT:
            raise KeyboardInterrupt
        if status < 0:
            hint = " It may have run out of memory." if status == -signal.SIGKILL else ""
            raise ScriptError(f"`{shown}` was killed by a signal: {signal.strsignal(-status)}.{hint}")
        if status:
            raise ScriptError(f"`{shown}` failed with exit status {status}. Its own output is above.")
        if not self.hooked:
            raise ScriptError(
                f"`{shown}` ended without importing torch where torchtwin could see it. It must start Python "
                "on this machine, without -I, -E or -S, and pass PYTHONPATH on."
            )

    def _start(self) -> "subprocess.Popen[bytes]":
        environment = {**os.environ, **self._environment, JOB_VARIABLE: self._plan}
        search_path = [str(Path(__file__).with_name("startup")), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
        try:
            return subprocess.Popen(self.command, env=environment, stdout=self._stdout, stderr=self._stderr)
        except OSError as error:
            program = self.command[0]
            if program.endswith(".py"):
                raise TorchtwinError(
                    f"{program} is a script, not a command. Put `python` before it: python {shlex.join(self.command)}"
                ) from error
            raise TorchtwinError(f"cannot start {program}: {error.strerror}.") from error

    def _read(self, connection: Connection) -> Message | None:
        try:
            message = unpack(connection.recv_bytes())
        except (EOFError, OSError):
            self._connections.remove(connection)
            connection.close()
            return None
        self._senders[message.sender] = connection
        self.hooked = True
        if message.kind == "gave_up":
            raise ScriptError(message.read(str))
        return None if message.kind == "started" else message

    def _kill_all(self) -> None:
        # The job shares our process group, to keep the terminal, so its processes are found one by one.
        for _ in range(100):
            members = self._living_members()
            if not members:
                break
            # Frozen first, so that none sees another die and prints a traceback about it.
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for member in members:
                    with suppress(psutil.Error):
                        member.send_signal(number)
            time.sleep(0.02)
        self._process.wait()

    def _living_members(self) -> set[psutil.Process]:
        members = set()
        with suppress(psutil.Error):
            if self._process.poll() is None:
                first = psutil.Process(self._process.pid)
                members = {first, *first.children(recursive=True)}
        # Orphans are known by the variable that they inherited, which names this job's own folder.
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if process.environ().get(JOB_VARIABLE) == self._plan:
                    members.add(process)
        return set(filter(_is_alive, members))


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _plan(folder: Path) -> dict[str, object]:
    """What `startup/sitecustomize.py` is told. The paths let another environment borrow our packages."""
    paths = [str(Path(__file__).parents[2]), str(Path(msgspec.__file__).parents[1])]
    return {"folder": str(folder), "python": sys.version_info[:2], "paths": paths}
