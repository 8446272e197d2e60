"""Recording CUDA events and synchronisation, which do not pass through the dispatcher."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from torchtwin.agent.patches import Undo, replace
from torchtwin.recorder.tape import View
from torchtwin.recorder.writer import TapeWriter
from torchtwin.twin import calls


def watch_streams(writer: TapeWriter) -> list[Undo]:
    """`Stream.wait_stream`, `wait_event` and `record_event` are made of the calls that are watched here."""
    recorded: dict[int, tuple[Any, View, int]] = {}

    def record_event(event: Any, stream: Any = None) -> None:
        handle = View()
        recorded[id(event)] = (weakref.ref(event), handle, len(writer.tapes))
        writer.add(calls.RECORD_EVENT, [], [handle], stream=stream)

    def wait_for(call: calls.Call) -> Callable[..., None]:
        def add(event: Any, stream: Any = None) -> None:
            reference, handle, step = recorded.get(id(event), (lambda: None, View(), 0))
            if reference() is event and step == len(writer.tapes):
                writer.add(call, [handle], [], stream=stream)

        return add

    def synchronize_stream(stream: Any) -> None:
        writer.add(calls.SYNCHRONIZE_STREAM, [], [], stream=stream)

    def synchronize_device(device: Any = None) -> None:
        writer.add(calls.SYNCHRONIZE_DEVICE, [], [])

    def noting(note: Callable[..., None]) -> Callable[[Any], Callable[..., Any]]:
        def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
            def watched(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                with writer.lock:
                    note(*args, **kwargs)
                return result

            return watched

        return wrap

    return [
        replace(torch.cuda.Event, "record", noting(record_event)),
        replace(torch.cuda.Event, "wait", noting(wait_for(calls.STREAM_WAIT_EVENT))),
        replace(torch.cuda.Event, "synchronize", noting(wait_for(calls.SYNCHRONIZE_EVENT))),
        replace(torch.cuda.Stream, "synchronize", noting(synchronize_stream)),
        replace(torch.cuda, "synchronize", noting(synchronize_device)),
        replace(torch.accelerator, "synchronize", noting(synchronize_device)),
    ]
