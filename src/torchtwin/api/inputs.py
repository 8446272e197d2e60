"""Keeping a ledger of each function's inputs, so that none of its outputs replaces one."""

import os
import shlex
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from inspect import signature
from typing import ParamSpec, TypeVar

from torchtwin.files.ledger import note_command, using_ledger
from torchtwin.results import Result

P = ParamSpec("P")
R = TypeVar("R", bound=Result)


def protects_inputs(function: Callable[P, R]) -> Callable[P, R]:
    """The result keeps the ledger, for what is saved from it later. `command` is taken to be the user's script."""

    @wraps(function)
    def protected(*args: P.args, **kwargs: P.kwargs) -> R:
        with using_ledger() as ledger:
            with suppress(TypeError, ValueError):  # Bad arguments are for the function itself to explain.
                command = signature(function).bind(*args, **kwargs).arguments.get("command")
                if isinstance(command, str | list | tuple):
                    note_command(
                        shlex.split(command) if isinstance(command, str) else list(map(os.fspath, command))
                    )
            result = function(*args, **kwargs)
        result.context.ledger = ledger
        return result

    return protected
