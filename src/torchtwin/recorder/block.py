"""Recording a block of code in this process, for scripts and notebooks that want control."""

from torchtwin.agent.eager import force_eager
from torchtwin.agent.steps import StepFinder
from torchtwin.errors import TorchtwinError
from torchtwin.recorder.protocol import capture_settings
from torchtwin.recorder.session import Session
from torchtwin.twin.model import Twin


class BlockCapture:
    """Starts when it is made, which is where the first step begins.

    With no `skip`, the first steps are recorded too, in case the block has no more than those.
    """

    def __init__(self, skip: int | None, steps: int, step_on: str | None) -> None:
        self._skip = capture_settings(skip, steps, step_on).skip
        self._lenient, self._steps, self._manual = skip is None, steps, False
        self._restore_compile = force_eager()
        self._finder = StepFinder(self, self._skip, step_on)
        self._start()

    def mark_step(self) -> None:
        if self._manual or not self._position:
            self._manual = True
            self._reach(self._position + 1)
        else:  # the steps that were found by themselves so far are not the user's
            self._manual = True
            self._sessions[-1].close()
            self._start(1)

    def boundary(self, completed: int) -> None:
        if not self._manual:
            self._reach(completed)

    def restart(self) -> None:
        if not self._manual:
            self._sessions[-1].close()
            self._start()

    def close(self) -> None:
        self._sessions[-1].close()
        self._finder.close()
        self._restore_compile()

    def finish(self) -> tuple[Twin, str]:
        """The twin, and what a step was."""
        rule = "marked by step()" if self._manual else self._finder.rule
        # A module's call is ended by the next call, so the last one is ended by the block.
        if self._position == 0 or (self._finder.counts_module_calls and not self._manual):
            self._sessions[-1].boundary(self._position + 1)
        self.close()
        for session in reversed(self._sessions):
            if session.recorded_steps >= self._steps:
                twin = session.twin()
                if all(len(step.program) for step in twin.ranks[0].steps):
                    return twin, rule if rule and self._position else "the whole block"
                raise TorchtwinError(
                    "a recorded step ran no PyTorch operator. Put the work inside the block."
                )
        raise TorchtwinError(
            f"the block ran {self._position} whole steps, but {self._skip + self._steps} are needed. "
            "Run more steps in it, or lower skip."
        )

    def _start(self, position: int = 0) -> None:
        self._position = position
        self._sessions = [self._new_session(position if self._lenient else max(self._skip, position))]
        self._sessions[-1].boundary(position)

    def _reach(self, completed: int) -> None:
        self._position = completed
        self._sessions[-1].boundary(completed, self._finder.input_shapes)
        if self._lenient and completed >= self._skip and len(self._sessions) == 1:
            self._sessions[0].close()
            self._sessions.append(self._new_session(completed))
            self._sessions[-1].boundary(completed)

    def _new_session(self, skip: int) -> Session:
        return Session(skip, self._steps, lambda: self._finder.optimizers)
