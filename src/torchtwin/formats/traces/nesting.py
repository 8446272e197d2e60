"""Which event of a profiler trace ran inside which, and from which line of the user's code."""

import re
import sys
from collections import defaultdict
from functools import lru_cache

from msgspec import Struct

from torchtwin.formats.limits import check_depth
from torchtwin.formats.traces.events import Node
from torchtwin.formats.traces.names import Role
from torchtwin.twin import Source
from torchtwin.twin.limits import MAX_SCOPE_DEPTH

# Older traces round both the start and the duration to a microsecond.
_ROUNDING_US = 1.0
_FRAME = re.compile(r"(.+\.py)\((\d{1,9})\): ")


class Frame(Struct, gc=False):
    thread: int | str
    start: float
    end: float
    source: Source


def nest(nodes: list[Node]) -> None:
    """Give each node its parent. They come in the order in which they began."""
    stacks: defaultdict[int | str, list[Node]] = defaultdict(list)
    launch, collective = Role.LAUNCH, Role.COLLECTIVE
    for node in nodes:
        stack, start, end = stacks[node.thread], node.start, node.end
        while stack:
            top = stack[-1]
            if end <= top.end or (start < top.end and top.end - start >= end - top.end - _ROUNDING_US):
                node.parent = top
                break
            stack.pop()
        role = node.signature.role
        # Gloo's event lasts until the transfer ends, while its thread may go on to other work.
        if role < launch and not (role is collective and node.signature.name.startswith("gloo:")):
            stack.append(node)
            if len(stack) > MAX_SCOPE_DEPTH:
                check_depth(len(stack))


def attach_sources(nodes: list[Node], frames: list[Frame]) -> None:
    """Give each node the innermost frame of the user's that was running."""
    if not frames:
        return
    frames.sort(key=lambda frame: (-frame.start, frame.end))
    stacks: defaultdict[int | str, list[Frame]] = defaultdict(list)
    for node in nodes:
        while frames and frames[-1].start <= node.start:
            stacks[frames[-1].thread].append(frames[-1])
            frames.pop()
        stack = stacks[node.thread]
        while stack and stack[-1].end <= node.start:
            stack.pop()
        if stack:
            node.source = stack[-1].source


@lru_cache(maxsize=1 << 14)
def user_source(stack: str) -> Source | None:
    """The first of "file.py(12): function;..." that is neither PyTorch's nor Python's own."""
    for frame in stack.split(";"):
        if match := _FRAME.match(frame):
            path = re.split(r"(?:site|dist)-packages/|lib/python3[.\d]*/(?!\w+-packages)", match[1])[-1]
            package = path.partition("/")[0].removesuffix(".py")
            if package != "torch" and package not in sys.stdlib_module_names:
                return Source(match[1], int(match[2]))
    return None
