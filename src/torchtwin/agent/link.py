"""The hook's end of the line to the torchtwin process that started the job."""

import gc
import io
import json
import os
import sys
from contextlib import suppress
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import NoReturn, TypeVar

import msgspec

T = TypeVar("T")

JOB_VARIABLE = "TORCHTWIN_JOB"
SOCKET_NAME = "link"
SETTINGS_NAME = "settings"


class Message(msgspec.Struct, array_like=True):
    kind: str
    body: msgspec.Raw
    sender: int
    """A process id."""

    def read(self, shape: type[T]) -> T:
        return msgspec.msgpack.decode(self.body, type=shape)


def pack(kind: str, body: object) -> bytes:
    return msgspec.msgpack.encode((kind, body, os.getpid()))


def unpack(data: bytes) -> Message:
    return msgspec.msgpack.decode(data, type=Message)


class Link:
    """If torchtwin has gone away, using the link ends this process, so that nothing is left running."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._connections: dict[int, Connection] = {}

    @classmethod
    def of_this_job(cls) -> "Link":
        return cls(Path(json.loads(os.environ[JOB_VARIABLE])["folder"]))

    def settings(self, shape: type[T]) -> T:
        return msgspec.msgpack.decode((self.folder / SETTINGS_NAME).read_bytes(), type=shape)

    def send(self, kind: str, body: object = None) -> None:
        try:
            self._connection().send_bytes(pack(kind, body))
        except OSError:
            _leave()

    def receive(self) -> Message:
        try:
            return unpack(self._connection().recv_bytes())
        except (OSError, EOFError):
            _leave()

    def send_last(self, kind: str, body: object = None) -> NoReturn:
        """Send, and run no more of the script.

        It waits to be killed. Raising would run the script's `finally` blocks, which may save a barely
        trained model over a good one, and exiting would break peers that are still finishing their step.
        """
        _flush_open_files()
        self.send(kind, body)
        while True:
            self.receive()

    def _connection(self) -> Connection:
        # A forked process must not share its parent's socket.
        if os.getpid() not in self._connections:
            self._connections[os.getpid()] = Client(str(self.folder / SOCKET_NAME), "AF_UNIX")
        return self._connections[os.getpid()]


def _leave() -> NoReturn:
    _flush_open_files()
    os._exit(1)


def _flush_open_files() -> None:
    writers = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    for file in (sys.stdout, sys.stderr, *(item for item in gc.get_objects() if type(item) in writers)):
        with suppress(OSError, ValueError, RuntimeError, AttributeError):
            file.flush()
