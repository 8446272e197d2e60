"""What the step finder saw, in words."""

from collections import Counter
from collections.abc import Iterator

from msgspec import Struct

from torchtwin.agent import ON_OPTIMIZER
from torchtwin.agent.kinds import BACKWARD, Call, Kind


class Census(Struct):
    skip: int
    step_on: str | None
    anchor: str | None
    """The class of the module whose calls are the steps."""
    optimizers: int
    """Those that step."""
    completed: int
    period: int
    has_rollout: bool
    usual: Kind | None
    kinds: list[tuple[Kind, int]]
    calls: list[tuple[Call, int]]
    modules: list[tuple[str, int]]
    """The outermost modules that were called most before a step was found."""

    @property
    def saw_anything(self) -> bool:
        return bool(self.modules or self.rule)

    @property
    def rule(self) -> str | None:
        """What a step is in this script. None until that is known."""
        if self.period > 1 and self.anchor:
            return f"a cycle of {self.period} calls of {self.anchor}"
        if self.period > 1:
            updates = (
                f"{self.period} {'optimizer steps' if self.optimizers == 1 else 'rounds of the optimizers'}"
            )
            return f"a rollout and its {updates}" if self.has_rollout else f"a cycle of {updates}"
        if self.optimizers:
            return "an optimizer step" if self.optimizers == 1 else "a round of all the optimizers"
        return self.anchor and f"a call of {self.anchor}"

    def choice(self, recorded: int, *, slow_start: bool = False) -> str:
        """In one line: which step was recorded, and what else was seen."""
        calls = self.usual.calls if self.usual else frozenset()
        passes = sum(call.model == BACKWARD for call in calls)
        what = f"{self.rule}"
        if passes > 1 and self.period == self.optimizers == 1:
            what += f" with {passes} backward passes"
        elif calls and not passes:
            what += ", with no backward pass"
        if (
            passes
            and not self.has_rollout
            and (idle := sorted({call.model for call in calls if not call.trains}))
        ):
            what += f", in which {' and '.join(idle)} also runs without gradients or in evaluation mode"
        others = [*self.others(), *["a slow start"] * slow_start]
        rest = f"Also seen, and left out: {'; '.join(others)}." if others else "No other kind was seen."
        which = f"step {recorded:,} of the {max(self.completed, recorded):,} watched, " * (self.period == 1)
        return f"Recorded {which}{what}. {rest}"

    def others(self) -> Iterator[str]:
        if (usual := self.usual) is None:
            return
        models = {(call.model, call.size) for call in usual.calls}
        trains = self.optimizers or any(call.model == BACKWARD for call in usual.calls)
        left_out = Counter[tuple[str, bool]]()
        for call, count in self.calls:
            if call not in usual.calls and not (trains and call.trains):
                left_out[call.model, (call.model, call.size) in models] += count
        for (model, is_in_step), count in left_out.most_common(3):
            calls = f"{_counted(count, 'call')} of {model}"
            if trains:
                yield f"evaluation or other work without gradients ({calls})"
            elif is_in_step:
                decodes = any(call.detail[:1] == (1,) for call in usual.calls)
                yield f"prefill ({calls})" if decodes else f"{calls} with other inputs"
            else:
                yield f"{calls} (if there is one for each request, --step-on {model} records a whole one)"
        if steps := sum(count for kind, count in self.kinds if kind.trained != usual.trained):
            yield f"{_counted(steps, 'step')} that trained another set of parameters"
        alike = ((kind, count) for kind, count in self.kinds if kind.trained == usual.trained)
        if self.optimizers and (
            steps := sum(count for kind, count in alike if _training(kind) != _training(usual))
        ):
            yield f"{_counted(steps, 'step')} with other models or backward passes"

    def shortage(self, needed: int, skip_is: str = "--skip") -> str:
        """Why fewer than `needed` steps were found, and what to do."""
        if self.rule:
            advice = "Let it run longer" + (f", or lower {skip_is}." if self.skip else ".")
            found = _counted(self.completed, "whole step")
            if self.completed >= needed:
                return f"the script ended after {found} (each {self.rule}), too few of which were alike. {advice}"
            return f"the script ended after {found} (each {self.rule}), but {needed} are needed. {advice}"
        seen = ", ".join(f"{name} ({count}×)" for name, count in self.modules)
        called = f"The outermost modules called were: {seen}." if seen else "It called no module."
        if self.step_on not in (None, ON_OPTIMIZER):
            return (
                f"no module named {self.step_on!r} was called. {called} "
                "Give --step-on a class name, or a dotted path inside an outermost module. "
                "A module whose forward() is called directly is not seen."
            )
        return (
            f"no step was found: no optimizer stepped, and no module with parameters was called over "
            f"{self.skip} times. {called} Let the script run longer, lower --skip, name a module with "
            "--step-on, or mark the steps yourself with torchtwin.record()."
        )


def _training(kind: Kind) -> set[Call]:
    return {call for call in kind.calls if call.trains}


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
