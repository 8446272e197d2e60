"""Dispatch modes, and the one that sees every operator below autograd and below composite operators."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode

from torchtwin.patches import replace
from torchtwin.torch_private.autograd import hide_from_compiler
from torchtwin.torch_private.operators import kernel_to_look_inside

_C: Any = torch._C
no_dispatch, no_torch_function, no_modes = (
    _C._DisableTorchDispatch,
    _C.DisableTorchFunction,
    _disable_current_modes,
)
push_mode, mode_count = _C._push_on_torch_dispatch_stack, _C._len_torch_dispatch_stack
include_key, key_named = _C._dispatch_tls_set_dispatch_key_included, _C._parse_dispatch_key
higher_order_keys = (torch._ops, "_compute_keyset")

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
openers: list[Callable[[Any, tuple[Any, ...]], Callable[..., Any] | None]] = []
"""Each may give the code to run in the place of a call, so that modes see what is inside it."""
# Compiled checkpoints put these around attention and dropout, so that both runs draw the same numbers.
_RNG_WRAPPERS = frozenset({"RunAndSaveRngState", "RunWithRngState", "GraphSafeRunWithRngState"})


class OperatorMode(TorchDispatchMode):
    """Hands each operator to `handler`, which must run it."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Importing Dynamo takes seconds. `hide_from_compiler` does the same without it.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self._handler: Handler | None = handler
        self._process = os.getpid()

    def start(self) -> None:
        _keep_keys_across_inference_mode()
        self.__enter__()

    def stop(self) -> None:
        self._handler = None
        # Under a mode that the script entered since, it has to stay; it now passes everything through.
        while isinstance(top := _get_current_dispatch_mode(), OperatorMode) and top._handler is None:
            top.__exit__(None, None, None)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._handler is None or os.getpid() != self._process:  # a loader's worker, forked mid-step
            return func(*args, **kwargs)
        if any(map(_is_wrapper, types)):
            return NotImplemented  # a DTensor or the like: we see the plain operators that it runs
        if (key := kernel_to_look_inside(func)) is not None and not any_nested(args):
            with self:
                return func._op_dk(key, *args, **kwargs)
        if inner := opened(func, args):
            with self:
                return inner(*args, **kwargs)
        return self._handler(func, args, kwargs)


def opened(operator: Any, args: tuple[Any, ...]) -> Callable[..., Any] | None:
    # Under wrap_inductor_compiled_regions, as in torchtitan, a mode is shown a whole compiled graph as one operator.
    if type(operator).__name__ == "InductorCompiledCode":
        return lambda run, inputs, **_: run(inputs)
    if type(operator).__name__ in _RNG_WRAPPERS:
        return operator.py_kernels[DispatchKey.BackendSelect]  # type: ignore[no-any-return]
    for opener in openers:
        if inner := opener(operator, args):
            return inner
    return None


hide_from_compiler(OperatorMode.__torch_dispatch__)


def any_nested(args: tuple[Any, ...]) -> bool:
    """Such tensors have kernels of their own for operators that are otherwise composite."""
    return any(isinstance(arg, torch.Tensor) and (arg.is_nested or arg.is_quantized) for arg in args)


@cache
def _is_wrapper(kind: type) -> bool:
    from torch._subclasses.fake_tensor import FakeTensor

    own = getattr(kind, "__torch_dispatch__", None)
    return own is not torch.Tensor.__torch_dispatch__ and not issubclass(kind, FakeTensor)


@cache
def _keep_keys_across_inference_mode() -> None:
    """Leaving `inference_mode` restores the dispatch keys of when it was entered.

    Steps often begin inside it. Without this, a mode started there would go blind, and one stopped there
    would crash the next operator. It stays for good, since the block may be left after we have finished.
    """

    def wrap(leave: Callable[..., None]) -> Callable[..., None]:
        def leave_and_mend(*args: Any) -> None:
            leave(*args)
            any_mode = mode_count() > 0
            for key in (DispatchKey.Python, DispatchKey.PythonTLSSnapshot):
                include_key(key, any_mode)

        return leave_and_mend

    replace(torch.inference_mode, "__exit__", wrap)


def unseen(action: Callable[[], None]) -> None:
    """Run it as a backend's own work runs: out of sight of autograd, of modes and of the profiler's ops."""
    with torch.inference_mode(), no_dispatch(), no_torch_function():
        action()


def pop_mode() -> Any:
    return _C._pop_torch_dispatch_stack(None)


def push_function_mode(mode: object) -> None:
    _C._push_on_torch_function_stack(mode)


def remove_function_mode(mode: object) -> None:
    """From under any that the script has entered since."""
    stack = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    for each in reversed(stack):
        if each is not mode:
            push_function_mode(each)


def in_fake_tensor_mode() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def dispatch_is_off() -> bool:
    """Inside `no_dispatch`."""
    return bool(_C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.Python))
