"""Where autograd and the compiler have got to."""

from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch

_C: Any = torch._C
current_node = _C._current_autograd_node
next_sequence_number = _C._autograd._get_sequence_nr

_FRAMES = {
    "_engine_run_backward": "backward",
    **dict.fromkeys(("checkpoint", "_checkpoint_impl"), "checkpoint"),
    **{
        f"_checkpoint_without_reentrant_generator{suffix}.<locals>.recompute_fn": "recompute"
        for suffix in ("", "_impl")
    },
}


def autograd_role(frame: FrameType) -> str | None:
    """Whether the frame runs a backward pass, a checkpoint, its recomputation or a `Function`'s forward."""
    code = frame.f_code
    if _is_static_forward(code):
        context = frame.f_locals.get(code.co_varnames[0])
        return "function" if isinstance(context, torch.autograd.function.FunctionCtx) else None
    role = _FRAMES.get(code.co_qualname)
    return role if role and frame.f_globals.get("__name__", "").startswith("torch.") else None


def may_have_role(code: CodeType) -> bool:
    return _is_static_forward(code) or code.co_qualname in _FRAMES


def _is_static_forward(code: CodeType) -> bool:
    return code.co_name == "forward" and code.co_argcount > 0 and code.co_varnames[0] != "self"


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def in_backward() -> bool:
    return backward_pass() != -1


def compile_error() -> type[Exception]:
    return torch._dynamo.exc.TorchDynamoException


def backward_pass() -> int:
    return int(_C._current_graph_task_id())


def around_end_of_backward(first: Callable[[], None], last: Callable[[], None]) -> None:
    """If a backward pass is running, call `first` when its compute is over, and `last` after its callbacks.

    DDP waits for its gradients in such a callback, in C++, where the wait itself cannot be seen.
    """
    if in_backward():
        queue = torch.autograd.Variable._execution_engine.queue_callback
        queue(first)
        queue(lambda: queue(last))


def hide_from_compiler(function: Callable[..., Any]) -> None:
    """torch.compile would trace into it, and into all that it calls, after a graph break."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def is_tracing() -> bool:
    """Under `torch.jit.trace`, where even reading a shape is recorded."""
    return bool(torch._C._is_tracing())
