"""The one table of operators that only some device or library has, and what runs in their place."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

Home = Literal["cpu", "cuda", "rocm", "gpu", "fbgemm"]


class Equivalent(NamedTuple):
    function: Callable[..., Any]
    """It takes the operator's own arguments and gives its results, with None for those that it lacks."""
    runs_as: str
    home: Home | None
    """Where the operator itself runs. None: wherever it does not fail."""


TABLE: dict[str, Equivalent] = {}


def stands_for(
    runs_as: str, home: Home | None, *names: str
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        TABLE.update(dict.fromkeys(names, Equivalent(function, runs_as, home)))
        return function

    return register
