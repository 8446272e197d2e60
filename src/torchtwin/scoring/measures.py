"""The measures on which strategies are compared, under the names that a suite's weights use."""

from collections.abc import Callable
from typing import NamedTuple

from torchtwin.results.compare import Score


class Measure(NamedTuple):
    read: Callable[[Score], float | None]
    higher_is_better: bool
    aliases: tuple[str, ...] = ()


def batches_in_step(score: Score) -> int:
    """Under weak scaling a step grows with the ranks, so its costs are compared for equal work."""
    return score.ranks if score.scaling == "weak" else 1


def _for_equal_work(value: float | None, score: Score) -> float | None:
    return None if value is None else value / batches_in_step(score)


def _rest(share: float | None) -> float | None:
    return None if share is None else 1 - share


def _lines_changed(score: Score) -> int | None:
    return None if score.lines_added is None else score.lines_added + (score.lines_removed or 0)


STEP_TIME = "step_time"
MEASURES = {
    STEP_TIME: Measure(
        lambda score: _for_equal_work(score.step_ms, score),
        False,
        ("time", "speed", "speedup", "throughput", "step_ms"),
    ),
    "efficiency": Measure(lambda score: score.efficiency, True),
    "flop_utilization": Measure(
        lambda score: score.model_flop_utilization,
        True,
        ("mfu", "flop_utilisation", "model_flop_utilization"),
    ),
    "memory": Measure(lambda score: score.peak_memory_bytes, False, ("peak_memory", "peak_memory_bytes")),
    "communication": Measure(
        lambda score: _rest(score.exposed_communication_share),
        True,
        ("exposed_communication", "exposed_communication_share"),
    ),
    "bytes_sent": Measure(lambda score: score.sent_bytes, False, ("sent_bytes",)),
    "bubble": Measure(
        lambda score: _rest(score.pipeline_bubble_share), True, ("pipeline_bubble", "pipeline_bubble_share")
    ),
    "load_balance": Measure(lambda score: score.load_balance, True),
    "energy": Measure(lambda score: _for_equal_work(score.energy_j, score), False, ("energy_j",)),
    "cost": Measure(lambda score: _for_equal_work(score.cost_per_step, score), False),
    "portability": Measure(lambda score: score.portability, True),
    "effort": Measure(_lines_changed, False, ("programming_effort", "lines", "lines_changed")),
    "divergence": Measure(lambda score: score.code_divergence, False, ("code_divergence",)),
    "complexity": Measure(lambda score: score.cognitive_complexity, False, ("cognitive_complexity",)),
}
# These restate the step time, so they follow it within its noise.
FOLLOW_STEP_TIME = ("efficiency", "flop_utilization", "cost")


def measure_named(word: str) -> str | None:
    return next((name for name, measure in MEASURES.items() if word in (name, *measure.aliases)), None)
