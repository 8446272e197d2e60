"""How much an input may hold, beside the limits of the twin that it becomes."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from torchtwin.errors import InputError
from torchtwin.ops.calls import MAX_DIMENSIONS
from torchtwin.twin.limits import MAX_RANKS, MAX_SCOPE_DEPTH

MAX_TRACE_BYTES = 64 << 30
"""Unpacked. JSON traces are read a piece at a time."""
MAX_OP_LIST_BYTES = 256 << 20
MAX_PACKING = 200
"""How many times its own size a gzip file may unpack to. Real traces reach about 50."""
PACKING_FREE_BYTES = 64 << 20
MAX_RECORD_BYTES = 64 << 20
MAX_FAULTS = 1000
MAX_EVENTS = 50_000_000
MAX_GROUP_MEMBERS = 4 * MAX_RANKS
"""Summed over the distinct groups of one rank."""


class MalformedTraceError(Exception):
    """Raised where the file's name is not at hand. Its text follows the name: see `blamed_on`."""


@contextmanager
def blamed_on(name: str) -> Iterator[None]:
    try:
        yield
    except MalformedTraceError as error:
        raise InputError(f"{name} {error}") from None
    except MemoryError:
        raise InputError(f"{name} needs more memory than there is. Record fewer steps.") from None
    except (msgspec.MsgspecError, RecursionError, OverflowError) as error:
        raise InputError(f"{name} holds a value that no trace should: {error}. Record it again.") from error


def check_count(count: int, limit: int, what: str, remedy: str = "Record fewer steps.") -> None:
    if count > limit:
        raise MalformedTraceError(f"has more {what} than the limit of {limit:,}. {remedy}")


def check_depth(depth: int) -> None:
    if depth > MAX_SCOPE_DEPTH:
        raise MalformedTraceError(
            f"nests its events deeper than the limit of {MAX_SCOPE_DEPTH:,}. Record it again."
        )


def check_dimensions(count: int) -> None:
    check_count(count, MAX_DIMENSIONS, "dimensions in a tensor", "Record it again.")
