"""Keeping Dynamo and our own hooks out of each other's way, so that a job compiles as it would without us."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from torchtwin.patches import Function, Patches
from torchtwin.torch_private.modes import dispatch_is_off, no_modes
from torchtwin.torch_private.sdpa import keep_settings_of_graphs

_OURS, _STANDARD = f"{Path(__file__).parents[2]}/", f"{Path(threading.__file__).parent}/"
_OF_CALL = "['__call__']"


class _State(threading.local):
    depth = compilations = 0


_state = _State()


def is_compiling() -> bool:
    """Dynamo is tracing this, or a compiler is running what it traced."""
    return torch.compiler.is_compiling() or _state.depth > 0


def compilations() -> int:
    """It rises whenever this thread compiles, as it does again for a new shape."""
    return _state.compilations


@contextmanager
def _at_work() -> Iterator[None]:
    _state.depth += 1
    _state.compilations += 1
    try:
        with no_modes():
            yield
    finally:
        _state.depth -= 1


def before_compiling(patches: Patches, action: Callable[[], None]) -> None:
    """Before Dynamo looks at any frame."""

    def wrap(convert: Function) -> Function:
        def converted(*args: Any, **kwargs: Any) -> Any:
            action()
            return convert(*args, **kwargs)

        return converted

    patches.when_imported(
        "torch._dynamo",
        lambda dynamo: patches.wrap(dynamo.convert_frame.CatchErrorsWrapper, "__call__", wrap),
    )


def stay_out_of_graphs(patches: Patches, calling: Callable[[Module, Function], Function]) -> None:
    """`calling(module, run)` gives what is to run a graph, whose first traced call is of that module."""
    patches.when_imported("torch._dynamo", lambda _: _stay_out(patches, calling))
    patches.when_imported(
        "torch._inductor.compile_fx", lambda module: patches.wrap(module, "_compile_fx_inner", _at_work())
    )


def _stay_out(patches: Patches, calling: Callable[[Module, Function], Function]) -> None:
    from torch._dynamo import convert_frame, trace_rules
    from torch._dynamo.output_graph import OutputGraph
    from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable

    patches.wrap(trace_rules, "check", _skipping_ours)
    patches.wrap(convert_frame, "_compile", _with_own_call)
    patches.wrap(UnspecializedNNModuleVariable, "call_function", _noting_module)
    patches.wrap(OutputGraph, "call_user_compiler", partial(_telling_of_module, calling))
    keep_settings_of_graphs(patches)


def _skipping_ours(check: Function) -> Function:
    """Dynamo would compile our hooks and what they call. It would also drop an optimizer's hooks, with the frame
    that runs them, though that computes nothing."""

    def checked(code: Any, *args: Any, **kwargs: Any) -> Any:
        file, name = getattr(code, "co_filename", ""), getattr(code, "co_qualname", "")
        is_plumbing = file.startswith(_OURS) or (file.startswith(_STANDARD) and "-packages" not in file)
        is_hook = name.startswith("Optimizer.profile_hook_step") or dispatch_is_off()
        return is_plumbing or is_hook or check(code, *args, **kwargs)

    return checked


def _with_own_call(compile_frame: Function) -> Function:
    """A graph that had traced our wrapper would be compiled again each time that we put it on or take it off."""
    from torch._dynamo.variables import nn_module
    from torch._guards import GuardsSet

    def unless_on_call(add: Function) -> Function:
        return lambda guards, guard, **how: (
            None if guard.name.endswith(_OF_CALL) else add(guards, guard, **how)
        )

    def compiled(*args: Any, **kwargs: Any) -> Any:
        with Patches() as patches, _at_work():
            call: Any = Module.__call__
            while call.__code__.co_filename.startswith(_OURS):
                call = call.__wrapped__
            patches.set(Module, "__call__", call)
            patches.set(
                nn_module, "unpatched_nn_module_call", call
            )  # It may have been imported under our wrapper.
            patches.wrap(GuardsSet, "add", unless_on_call)
            return compile_frame(*args, **kwargs)

    return compiled


def _noting_module(call: Function) -> Function:
    def called(variable: Any, tracer: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(variable.value, Module) and variable.source is not None:
            vars(tracer.output).setdefault("torchtwin_module", variable.value)
        return call(variable, tracer, *args, **kwargs)

    return called


def _telling_of_module(calling: Callable[[Module, Function], Function], compile_graph: Function) -> Function:
    def compiled(output: Any, *args: Any, **kwargs: Any) -> Any:
        run, module = compile_graph(output, *args, **kwargs), vars(output).pop("torchtwin_module", None)
        return run if module is None or output.export else calling(module, run)

    return compiled
