"""One run of a script, with the agent in each of its Python processes."""

import os
import re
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
from typing import IO, Self

import msgspec
import psutil

from torchtwin.agent.keeper import Commands, Guards
from torchtwin.agent.link import Message, pack, unpack
from torchtwin.agent.plan import JOB_VARIABLE, Plan
from torchtwin.agent.script import Script, shown_path
from torchtwin.agent.view import setup
from torchtwin.errors import Notice, ScriptError, TorchtwinError

_POLL_S = 0.1
_LONGEST_SOCKET_FOLDER = 50  # a socket's whole path is limited to 107 bytes, and the script makes some too
_FULL_BYTES = 2**20
_OUT_OF_SPACE = re.compile("No space left on device|Disk quota exceeded")
_UNGUARDED_VARIABLE = "TORCHTWIN_UNGUARDED"
_SLOWED = Notice(
    "slowed-by-view",
    "Native code read many files, and also files that the script had written, so each of its reads took tens of "
    "microseconds longer. With --allow-writes on what it writes, it would not.",
)
# The program is not on the command line, so that `pkill -f torchtwin` spares the process that clears up.
_KEEPER = "import os; exec(os.environ['KEEPER'])"


class Job:
    """A context manager. When it is left, or this process dies, every process of the job ends and its folder goes.

    `plugin` names a subclass of `Plugin`, which reads `settings`. A program of our own needs none: it calls
    `link_of_this_job`. The command is started once for each of `ranks`, with those variables, in one view of the
    files. `streams` are its standard input, output and error. The other arguments are as in `Plan`.
    """

    def __init__(
        self,
        script: Script,
        plugin: str | None = None,
        settings: object = None,
        *,
        ranks: Sequence[Mapping[str, str]] = ({},),
        streams: Sequence[int | IO[bytes] | None] = (None, None, None),
        early: str | None = None,
        quiet: bool = False,
    ) -> None:
        self.script = script
        self.statuses: dict[int, int] = {}
        """Of the commands that have ended, by their place in `ranks`."""
        self.tracebacks: list[str] = []
        self._our_fault: str | None = None
        self._settings, self._ranks, self._streams = settings, ranks, streams
        version, library = list(sys.version_info[:2]), str(Path(msgspec.__file__).parents[1])
        answers = {prompt: list(typed) for prompt, typed in script.history.answers.items()}
        self._plan = Plan(plugin, early, script.skip, script.step_on, None, answers, quiet, version, library)
        self._hooked, self._supervised = False, True
        self._unheard = script.history.busy - script.history.needed
        self._no_room_for: str | None = None
        self._connections: list[Connection] = []
        self._senders: dict[int, Connection] = {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            short = None if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_SOCKET_FOLDER else "/tmp"
            self.folder = Path(tempfile.mkdtemp(prefix="torchtwin-", dir=short)).resolve()
            stack.callback(shutil.rmtree, self.folder, ignore_errors=True)
            self._listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            self._listener.bind(str(self.folder / "link"))
            self._listener.listen(socket.SOMAXCONN)
            self._keeper = self._start_keeper()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            try:
                self._note_held_back()
            finally:
                self._keeper.terminate()
                if self._keeper.wait():
                    self._kill_orphans()
                for connection in self._connections:
                    connection.close()

    @property
    def has_ended(self) -> bool:
        """All its commands, or one that failed."""
        return len(self.statuses) == len(self._ranks) or any(self.statuses.values())

    @property
    def was_slowed(self) -> bool:
        """Whether the private view slowed this run in a way that it will not slow another."""
        return bool(self.script.history.busy - self.script.history.needed - self._unheard)

    def receive(self, timeout_s: float | None = None) -> Message | None:
        """The plug-in's next message, or None once the job has ended. Raises TimeoutError."""
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        while True:
            ended = self.has_ended
            ready = wait([self._listener, *self._connections], 0 if ended or timeout_s == 0 else _POLL_S)
            if not ready and ended:
                return None
            if not ready and self._keeper.poll() is not None:
                raise ScriptError(f"the process that watched over {self.script} was stopped.")
            if not ready and deadline is not None and time.monotonic() >= deadline:
                raise TimeoutError
            if self._listener in ready:
                self._connections.append(Connection(self._listener.accept()[0].detach()))
            for connection in [connection for connection in self._connections if connection in ready]:
                if (message := self._read(connection)) and not self._take(message):
                    return message

    def messages(self) -> Iterator[Message]:
        return iter(self.receive, None)

    def send(self, process: int, kind: str, body: object = None) -> None:
        """To the sender of an earlier message. If it has died, `receive` and `check` will tell."""
        with suppress(OSError):
            self._senders[process].send_bytes(pack(kind, body))

    def wait(self) -> int:
        """The exit status: the first that is not 0."""
        for _ in self.messages():
            pass
        return next(filter(None, self.statuses.values()), 0)

    def check(self) -> None:
        """Once the job has ended, raise if it failed or never reached the agent."""
        status = self.wait()
        if status == -signal.SIGINT:
            raise KeyboardInterrupt
        if status and (message := self._lack_of_room()):
            raise ScriptError(message)
        if status and self._our_fault:
            raise RuntimeError(
                f"torchtwin failed inside {self.script}, which is not at fault.\n{self._our_fault.rstrip()}"
            )
        if status < 0:
            hint = " It may have run out of memory." if status == -signal.SIGKILL else ""
            raise ScriptError(f"{self.script} was killed by a signal: {signal.strsignal(-status)}.{hint}")
        if status:
            shown = self._plan.quiet and self.tracebacks
            output = f"\n{self.tracebacks[0].rstrip()}" if shown else " Its own output is above."
            raise ScriptError(f"{self.script} failed with exit status {status}.{self._clues()}{output}")
        if not self._hooked:
            raise ScriptError(
                f"{self.script} ended without importing torch where torchtwin could see it. It must start Python "
                "3.11 or newer on this machine, without -I, -E or -S, and pass PYTHONPATH on, as in "
                "PYTHONPATH=.:$PYTHONPATH"
            )

    def _start_keeper(self) -> "subprocess.Popen[bytes]":
        script, folder = self.script, self.folder
        cwd = script.cwd or Path.cwd()
        variables = {**os.environ, **script.variables, JOB_VARIABLE: str(folder)}
        search_path = [str(Path(__file__).with_name("startup")), variables.get("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
        if script.private:
            self._plan = self._plan._replace(view=setup.lay_out(folder, script.allow_writes, variables, cwd))
        self._plan.save(folder)
        commands = Commands(
            list(map(os.fsencode, script.words)),
            [
                {os.fsencode(k): os.fsencode(v) for k, v in {**variables, **own}.items()}
                for own in self._ranks
            ],
            os.fsencode(cwd),
            os.getpid(),
            _UNGUARDED_VARIABLE in os.environ,
            self._unheard,
        )
        for name, content in (("commands", commands), ("settings", self._settings)):
            (folder / name).write_bytes(msgspec.msgpack.encode(content))
        paths = [str(Path(__file__).parents[2]), *filter(os.path.isabs, sys.path)]
        program = (
            f"import pathlib, sys; sys.path += {paths!r}; from torchtwin.agent.keeper import main; "
            f"main(pathlib.Path({str(folder)!r}))"
        )
        stdin, stdout, stderr = self._streams
        return subprocess.Popen(
            [os.path.realpath(sys.executable), "-P", "-S", "-c", _KEEPER],
            env={**os.environ, "KEEPER": program},
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            close_fds=False,  # for a shell's <(...)
        )

    def _kill_orphans(self) -> None:
        """The keeper was itself killed. The job's processes are known by the variable that they inherited."""
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if process.environ().get(JOB_VARIABLE) == str(self.folder):
                    process.kill()

    def _read(self, connection: Connection) -> Message | None:
        try:
            message = unpack(connection.recv_bytes())
        except (EOFError, OSError):
            self._connections.remove(connection)
            connection.close()
            return None
        self._senders[message.sender] = connection
        return message

    def _take(self, message: Message) -> bool:
        """Whether it was the agent's own, and not a plug-in's."""
        history = self.script.history
        match message.kind:
            case "started":
                self._hooked = True
            case "exited":
                number, self.statuses[number] = message.read(tuple[int, int])
            case "raised":
                self.tracebacks.append(message.read(str))
            case "our_fault":
                self._our_fault = self._our_fault or message.read(str)
            case "answer":
                prompt, answer = message.read(tuple[str, str])
                history.answers.setdefault(prompt, []).append(answer)
            case "upload":
                history.held_back[message.read(str)] = None
            case "no_room":
                self._no_room_for = message.read(str)
            case "refused":
                history.warnings[_refusal(message.read(str))] = None
            case "busy" | "needed":
                getattr(history, message.kind).add(message.read(str))
                history.warnings |= dict.fromkeys([_SLOWED] if history.busy & history.needed else [])
            case "guards":
                self._note_guards(message.read(Guards))
            case "gave_up":
                raise ScriptError(message.read(str))
            case "unstarted":
                raise _unstarted(self.script.words, message.read(str))
            case _:
                return False
        return True

    def _note_guards(self, guards: Guards) -> None:
        self._supervised = guards.supervisor
        if guards.supervisor:
            return
        if not guards.landlock and _UNGUARDED_VARIABLE not in os.environ:
            raise TorchtwinError(
                f"{self.script} was not run, since this system could not keep it from changing your files: it has "
                f"neither seccomp notifications (Linux 5.9) nor Landlock. With {_UNGUARDED_VARIABLE}=1, what Python, "
                "torch.save, safetensors and SQLite write is held back, and all other writes are real."
            )
        others = "were refused, unless under --allow-writes PATH" if guards.landlock else "were real"
        warning = Notice(
            "no-seccomp",
            f"This system has no seccomp notifications, so writes by native code and other programs {others}.",
        )
        self.script.history.warnings[warning] = None

    def _note_held_back(self) -> list[str]:
        paths = (
            list(map(shown_path, setup.held_back(self.folder, self._plan.view))) if self._plan.view else []
        )
        self.script.history.held_back |= dict.fromkeys(paths)
        return paths

    def _lack_of_room(self) -> str | None:
        """Native code words that as it likes, so the disk is asked too."""
        is_full = shutil.disk_usage(self.folder).free < _FULL_BYTES or _OUT_OF_SPACE.search(
            "".join(self.tracebacks)
        )
        if not self._plan.view or not (self._no_room_for or is_full):
            return None
        path = shown_path(self._no_room_for or "") or next(reversed(self._note_held_back()), "its files")
        return (
            f"{self.script} failed, since there is no room for {path} in {self.folder.parent}, where its writes are "
            "held back. Point TMPDIR at a larger disk, or let the real files be written with --allow-writes PATH."
        )

    def _clues(self) -> str:
        """Where the private view may be why it failed."""
        clues = list[str](self.script.history.warnings)
        if self._plan.plugin and not self._hooked and not self.tracebacks:
            clues.append("If it sets PYTHONPATH, it must keep the old value: PYTHONPATH=.:$PYTHONPATH")
        if not self._supervised and (
            denied := re.search(r"\[Errno 13\].*: '(.*)'", "".join(self.tracebacks))
        ):
            clues.append(_refusal(denied[1]))
        missing = (
            re.search(r"No such file|CalledProcessError", "".join(self.tracebacks)) or not self.tracebacks
        )
        if missing and (paths := self._note_held_back()):
            clues.append(
                f"Its writes to {', '.join(paths[:3])} were held back, and other programs cannot enter or run "
                "what is. If it needs that, give --allow-writes PATH."
            )
        return "".join(f" {clue}" for clue in clues)


def _refusal(path: str) -> Notice:
    flag = shlex.join(["--allow-writes", shown_path(str(Path(path).parent))])
    return Notice(
        "write-refused",
        f"A write to {shown_path(path)} could not be held back, so it was refused. {flag} lets it through.",
    )


def _unstarted(words: list[str], reason: str) -> TorchtwinError:
    if words[0].endswith(".py"):
        return TorchtwinError(
            f"{words[0]} is a script, not a command. Put `python` before it: python {shlex.join(words)}"
        )
    return TorchtwinError(f"cannot start {words[0]}: {reason}.")
