"""Telling when a fake capture's script would have been given other answers by the GPU that is estimated."""

from collections.abc import Sequence

from torchtwin.errors import Notice
from torchtwin.hardware.gpus.identity import Identity
from torchtwin.hardware.gpus.target import Gpu, Target
from torchtwin.twin import Twin


def other_paths(twin: Twin, targets: Sequence[Target]) -> list[Notice]:
    if (seen := twin.environment.fake_gpu) is None:
        return []
    facts = {gpu.name: Identity.of(gpu).facts() for gpu in targets if isinstance(gpu, Gpu)}
    questions, differing = [], dict[str, None]()
    for answer in seen.answers:
        others = {
            name: each[answer.fact]
            for name, each in facts.items()
            if each.get(answer.fact, answer.value) != answer.value
        }
        if others:
            differing |= dict.fromkeys(others)
            there = f", not {next(iter(others.values()))}" * (len(facts) == 1)
            askers = f", in {', '.join(answer.askers)}" * bool(answer.askers)
            questions.append(f"{answer.fact} ({answer.value}{there}{askers})")
    if not questions:
        return []
    return [
        Notice(
            "other-gpu-paths",
            f"The script saw {seen.name}, and asked for its {'; '.join(questions)}. It may take other paths on "
            f"{', '.join(differing)}. To estimate those, capture with --fake --target {next(iter(differing))}.",
        )
    ]
