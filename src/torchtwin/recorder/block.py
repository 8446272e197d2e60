"""Recording a block of code in this process, for scripts and notebooks that want control."""

from torchtwin.agent.steps import Boundary, Change, StepFinder
from torchtwin.errors import TorchtwinError
from torchtwin.recorder.autocast import IdleAutocast
from torchtwin.recorder.choice import Choice, StepChooser
from torchtwin.recorder.loading import watch_loading
from torchtwin.recorder.memory_watch import MemoryWatch
from torchtwin.recorder.session import Session
from torchtwin.torch_private.compiler.marks import mark_compiled_code


class BlockCapture:
    """Starts when it is made, which is where the first step begins.

    With no `skip`, the first steps are recorded too, in case the block has no more than those.
    """

    def __init__(self, skip: int | None, steps: int, step_on: str | None) -> None:
        self._lenient, self._steps, self._manual = skip is None, steps, False
        self._pinned = skip is not None or step_on not in (None, "optimizer")
        self._unmark, self._unwatch_loading = mark_compiled_code(), watch_loading()
        self._finder, self._autocast = StepFinder(self, skip, step_on), IdleAutocast()
        self._memory = MemoryWatch(
            self._finder, lambda skip: Session(skip, 1, lambda: self._finder.optimizers)
        )
        self._start()

    def mark_step(self) -> None:
        was_manual, self._manual = self._manual, True
        if was_manual or not self._position:
            self._reach(Boundary(self._position + 1, shapes=self._finder.last.shapes))
        else:  # the steps that were found by themselves so far are not the user's
            self._memory.end_probe()
            self._choosers[-1].close()
            self._start(1)

    def boundary(self, step: Boundary) -> None:
        if not self._manual:
            self._reach(step)

    def restart(self, change: Change) -> None:
        self._memory.end_probe()
        if not self._manual and change == "training":
            self._choosers[-1].close()
            self._start()
        elif not self._manual and not self._choosers[-1].is_complete:
            self._choosers[-1].restart(change)

    def resume(self) -> None:
        if not self._manual:
            self._choosers[-1].resume()

    def give_up(self, reason: str) -> None:
        """The block may go on to other steps."""

    def close(self) -> None:
        self._memory.close()
        self._choosers[-1].close()
        self._finder.close()
        self._unmark()
        self._unwatch_loading()
        self._autocast.close()

    def finish(self) -> Choice:
        # A module's call is ended by the next call, so the last one is ended by the block.
        is_open = self._finder.counts_module_calls and not self._manual and not self._finder.cycle.lead
        if self._position == 0 or is_open:
            self._take(Boundary(self._position + 1))
        self.close()
        rule = "marked by step()" if self._manual else None if self._position else "the whole block"
        for choice in filter(None, (chooser.choice(rule) for chooser in reversed(self._choosers))):
            if all(len(step.program) for step in choice.twin.ranks[0].steps):
                return choice._replace(
                    twin=self._memory.added_to(choice.twin, choice.session, has_ended=True)
                )
            raise TorchtwinError("a recorded step ran no PyTorch operator. Put the work inside the block.")
        raise TorchtwinError(
            f"the block ran {self._position} whole steps, but {self._finder.skip + self._steps} are needed. "
            "Run more steps in it, or lower skip."
        )

    def _start(self, position: int = 0) -> None:
        self._position, self._choosers = position, list[StepChooser]()
        self._add_chooser(position if self._lenient else max(self._finder.skip, position))

    def _reach(self, step: Boundary) -> None:
        self._position = step.completed
        self._take(step)
        if self._choosers[-1].is_complete:
            self._choosers[-1].close()
        if self._lenient and step.completed >= self._finder.skip and len(self._choosers) == 1:
            self._choosers[0].close()
            self._add_chooser(step.completed)

    def _take(self, step: Boundary) -> None:
        self._choosers[-1].boundary(self._memory.before(step, self._choosers[-1].session))
        self._memory.after()

    def _add_chooser(self, skip: int) -> None:
        pinned, steps = self._pinned or self._manual, self._steps

        def new_session(skip: int) -> Session:
            return Session(
                skip, steps, lambda: self._finder.optimizers, usual_shapes=steps == 1 and not pinned
            )

        self._choosers.append(StepChooser(self._finder, new_session, steps, skip=skip, pinned=pinned))
        self._choosers[-1].boundary(Boundary(self._position))
