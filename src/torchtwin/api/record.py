"""`record`: capture from inside a script or a notebook."""

from collections.abc import Iterator
from contextlib import contextmanager

from torchtwin.api.arguments import at_least
from torchtwin.api.capture import saved
from torchtwin.errors import TorchtwinError
from torchtwin.files import PathLike, check_output
from torchtwin.recorder.block import BlockCapture
from torchtwin.results import CaptureResult


class Recording:
    """What `record` gives to its `with` block."""

    def __init__(self, block: BlockCapture) -> None:
        self._block = block
        self._result: CaptureResult | None = None

    def step(self) -> None:
        """Mark the end of a step. From the first call on, only these marks count."""
        self._block.mark_step()

    @property
    def result(self) -> CaptureResult:
        if self._result is None:
            raise TorchtwinError("the result is ready only after the `with` block has ended.")
        return self._result


@contextmanager
def record(
    output: PathLike,
    *,
    skip: int | None = None,
    steps: int = 1,
    step_on: str | None = None,
    force: bool = False,
) -> Iterator[Recording]:
    """Record the steps that run in a `with` block, and save them as a twin when it ends.

    Steps are found as `capture` finds them, or marked with `Recording.step`. A block with no steps in it is
    itself one. If the block raises, nothing is written.
    """
    at_least(1, steps=steps)
    at_least(0, skip=skip)
    check_output(output, force=force)
    block = BlockCapture(skip, steps, step_on)
    recording = Recording(block)
    try:
        yield recording
    except BaseException:
        block.close()
        raise
    recording._result = saved(*block.finish()[:4], output, force)
