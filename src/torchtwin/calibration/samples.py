"""A measured collective."""

from typing import NamedTuple

from torchtwin.hardware.clusters import Layout, Operation


class Sample(NamedTuple):
    operation: Operation
    layout: Layout
    nbytes: int
    """As nccl-tests counts it."""
    seconds: float
