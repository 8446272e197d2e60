"""A job's end of the channel to the torchtwin process that started it."""

import gc
import io
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import NoReturn, TypeVar

import msgspec

from torchtwin.agent.plan import JOB_VARIABLE
from torchtwin.errors import Notice

T = TypeVar("T")


class Message(msgspec.Struct, array_like=True):
    kind: str
    body: msgspec.Raw
    sender: int
    """A process id."""

    def read(self, shape: type[T]) -> T:
        return decode(self.body, shape)


def encode(value: object) -> bytes:
    """For another process of ours. A warning keeps its code."""
    return msgspec.msgpack.encode(value, enc_hook=lambda notice: (notice.code, printable(notice)))


def decode(data: bytes | msgspec.Raw, shape: type[T]) -> T:
    return msgspec.msgpack.decode(data, type=shape, dec_hook=lambda _, pair: Notice(*pair))


def pack(kind: str, body: object) -> bytes:
    return encode((kind, body, os.getpid()))


def unpack(data: bytes) -> Message:
    return msgspec.msgpack.decode(data, type=Message)


def printable(text: str) -> str:
    """A path can hold bytes that are no text, which a message cannot."""
    return text.encode(errors="backslashreplace").decode()


class Link:
    def __init__(self, folder: Path, on_loss: Callable[[], object] = lambda: os._exit(1)) -> None:
        self.folder, self._on_loss = folder, on_loss
        self._connections: dict[int, tuple[Connection, threading.Lock]] = {}

    def read(self, name: str, shape: type[T]) -> T:
        """What torchtwin has left in the job's folder."""
        return decode((self.folder / name).read_bytes(), shape)

    def send(self, kind: str, body: object = None) -> None:
        try:
            connection, lock = self._connection()
            with lock:
                connection.send_bytes(pack(kind, printable(body) if type(body) is str else body))
        except OSError:
            self._on_loss()

    def receive(self) -> Message:
        try:
            return unpack(self._connection()[0].recv_bytes())
        except (OSError, EOFError):
            os._exit(1)

    def send_last(self, kind: str, body: object = None) -> NoReturn:
        """Send, and run no more of the script.

        It waits to be killed. Raising would run the script's `finally` blocks, which may save or upload a barely
        trained model, and exiting would break peers that are still finishing their step.
        """
        flush_open_files()
        self.send(kind, body)
        while True:
            self.receive()

    def _connection(self) -> tuple[Connection, threading.Lock]:
        # A forked process must not share its parent's socket.
        if os.getpid() not in self._connections:
            self._connections[os.getpid()] = Client(str(self.folder / "link"), "AF_UNIX"), threading.Lock()
        return self._connections[os.getpid()]


@cache
def link_of_this_job() -> Link:
    return Link(Path(os.environ[JOB_VARIABLE]))


def flush_open_files() -> None:
    writers = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    for file in (sys.stdout, sys.stderr, *(item for item in gc.get_objects() if type(item) in writers)):
        with suppress(OSError, ValueError, RuntimeError, AttributeError):
            file.flush()
