"""Keeping `torch.compile` switched off, where a job must be seen as its eager operators."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from torchtwin.patches import Undo, replace
from torchtwin.torch_private.autograd import hide_from_compiler

_forcing: list[ExitStack] = []


def is_forced_eager() -> bool:
    return bool(_forcing)


def force_eager() -> Undo:
    _forcing.append(stack := ExitStack())
    stack.callback(_forcing.remove, stack)

    def switch_off() -> None:
        # The call itself sets the stance; its `__exit__` restores the one before.
        stack.push(torch.compiler.set_stance("force_eager"))

    hide_from_compiler(switch_off)  # PyTorch refuses it inside a compiled region.

    def wrap(compile: Callable[..., Any]) -> Callable[..., Any]:
        def compile_later(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                switch_off()
            return compile(*args, **kwargs)

        return compile_later

    if "torch._dynamo" in sys.modules:
        switch_off()
    else:  # importing it takes seconds, which a job that never compiles need not pay
        stack.callback(replace(torch, "compile", wrap))
    return stack.close
