"""Recording CUDA events, synchronisation and calls to the allocator, which no operator shows."""

import ctypes
import gc
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torchtwin.ops import calls
from torchtwin.patches import Undo, replace
from torchtwin.recorder.arguments import spec_of
from torchtwin.recorder.tape import View
from torchtwin.recorder.writer import TapeWriter
from torchtwin.replayer.probes.memory import dense_parts
from torchtwin.torch_private.modes import no_modes
from torchtwin.torch_private.tensors import Event, Stream

_OUR_SCRIPTS = ("torchtwin.strategies", "torchtwin.examples")


def watch_streams(writer: TapeWriter) -> list[Undo]:
    """Both `torch.cuda`'s classes and the device-generic `torch.Event` and `torch.Stream`."""
    log, nesting = _StreamLog(writer), threading.local()
    event_methods = {
        "record": log.record,
        "wait": partial(log.wait, calls.STREAM_WAIT_EVENT),
        "synchronize": partial(log.wait, calls.SYNCHRONIZE_EVENT),
    }
    stream_methods = {
        "record_event": log.record_on_stream,
        "wait_event": log.wait_event,
        "wait_stream": log.wait_stream,
        "synchronize": log.synchronize_stream,
    }
    functions = {"synchronize": log.synchronize_device, "empty_cache": log.empty_cache}
    watched: list[tuple[object, dict[str, Any]]] = [
        (torch.cuda.Event, event_methods),
        (_ExtensionType(Event), event_methods),
        (torch.cuda.Stream, stream_methods),
        (_ExtensionType(Stream), stream_methods),
        (torch.cuda, functions),
        (torch.Tensor, {"record_stream": log.record_stream}),
        (torch.accelerator, functions),
    ]

    def noting(note: Callable[..., None], original: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            if getattr(nesting, "inside", False):  # these calls are made of one another
                return original(*args, **kwargs)
            nesting.inside = True
            try:
                result = original(*args, **kwargs)
            finally:
                nesting.inside = False
            if not _is_ours(sys._getframe(1).f_globals.get("__name__", "")) and not _on_host(args):
                with writer.lock:
                    note(result, *args, **kwargs)
            return result

        return noted

    return [
        replace(owner, name, partial(noting, note))
        for owner, notes in watched
        for name, note in notes.items()
    ]


def _is_ours(module: str) -> bool:
    """We time the recorded step with events too, and those are not the script's."""
    return module.startswith("torchtwin.") and not module.startswith(_OUR_SCRIPTS)


def _on_host(args: tuple[Any, ...]) -> bool:
    return any(isinstance(each, Stream) and each.device.type == "cpu" for each in args)


class _StreamLog:
    """Each method takes what the watched call returned, and then its arguments."""

    def __init__(self, writer: TapeWriter) -> None:
        self._writer = writer
        # The event is held so that its id stays its own.
        self._recorded: dict[int, tuple[Any, View, int]] = {}

    def record(self, _: None, event: Any, stream: Any = None) -> None:
        self._recorded[id(event)] = (event, self._add_record(stream), len(self._writer.tapes))

    def wait(self, call: calls.Call, _: None, event: Any, stream: Any = None) -> None:
        _event, handle, step = self._recorded.get(id(event), (None, View(), 0))
        if step == len(self._writer.tapes):
            self._writer.add(call, [handle], [], stream=stream)

    def record_on_stream(self, recorded: Any, stream: Any, event: Any = None) -> None:
        self.record(None, recorded, stream)

    def wait_event(self, _: None, stream: Any, event: Any) -> None:
        self.wait(calls.STREAM_WAIT_EVENT, None, event, stream)

    def wait_stream(self, _: None, waiting: Any, stream: Any) -> None:
        self._writer.add(calls.STREAM_WAIT_EVENT, [self._add_record(stream)], [], stream=waiting)

    def synchronize_stream(self, _: None, stream: Any) -> None:
        self._writer.add(calls.SYNCHRONIZE_STREAM, [], [], stream=stream)

    def synchronize_device(self, _: None, device: Any = None) -> None:
        self._writer.add(calls.SYNCHRONIZE_DEVICE, [], [])

    def empty_cache(self, _: None) -> None:
        if torch.cuda.is_initialized():
            self._writer.add(calls.EMPTY_CACHE, [], [])

    def record_stream(self, _: None, tensor: torch.Tensor, s: Any) -> None:
        """The allocator will not reuse its memory until that stream has caught up."""
        with no_modes():
            for part in dense_parts(tensor):
                view = self._writer.identities.view(part, spec := spec_of(part), is_output=False)
                self._writer.add(calls.Call(calls.RECORD_STREAM, "", (spec,)), [view], [], stream=s)

    def _add_record(self, stream: Any) -> View:
        handle = View()
        self._writer.add(calls.RECORD_EVENT, [], [handle], stream=stream)
        return handle


class _ExtensionType:
    """Sets the methods of a type that is written in C, which `setattr` refuses to do.

    A subclass in its place would miss the streams that exist already, and those that C++ hands out.
    """

    def __init__(self, kind: type) -> None:
        vars(self)["_kind"] = kind

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kind, name)

    def __setattr__(self, name: str, method: Any) -> None:
        (attributes,) = gc.get_referents(vars(self._kind))
        before, attributes[name] = attributes[name], method
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(self._kind))
        del before  # only now, since the interpreter's caches point at it without owning it
