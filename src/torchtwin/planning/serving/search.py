"""The layouts and clocks that serve most within the limits. Mean rounds rank them all, and the best few are run."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torchtwin import progress
from torchtwin.errors import TorchtwinError
from torchtwin.planning.serving.candidates import Answer, Candidate
from torchtwin.planning.serving.layout import Dtype
from torchtwin.planning.serving.question import Objective, Place, Question
from torchtwin.planning.serving.replica import Replica

_LOWEST_CLOCK = 6
"""Among those that are priced. Below it, idle power outweighs any saving."""


class Findings(NamedTuple):
    answers: list[Answer]
    """Best first. If nothing fits, the one that comes nearest."""
    considered: int
    too_large: int


def search(question: Question, places: Sequence[Place], objective: Objective, top: int) -> Findings:
    found = [
        Candidate(question, place, replica) for place in places for replica in _replicas(question, place)
    ]
    if not found:
        raise _nothing_divides(question, places[0])
    fitting = [each for each in found if not each.replica.missing_bytes]
    if not fitting:
        return Findings(
            [min(found, key=lambda each: each.replica.missing_bytes).answer()], len(found), len(found)
        )
    for done, each in enumerate(fitting if objective == "energy" else ()):
        progress.report("trying each layout's clocks", done, len(fitting))
        fitting[done] = min(_at_each_clock(each), key=lambda each: each.promise(objective))
    ranked = sorted(fitting, key=lambda each: each.promise(objective)) if fitting[1:] else fitting
    firsts = {each.place: each for each in reversed(ranked)}
    chosen, answers = list(dict.fromkeys([*ranked[: max(top, 3)], *firsts.values()])), []
    for done, candidate in enumerate(chosen):
        with progress.stage("running the best layouts", done, len(chosen)):
            answers.append(_at_a_clock_that_holds(candidate))
    answers.sort(key=lambda each: _rank(each, objective))
    kept = {each.candidate.place: each for each in reversed(answers)}
    shown = [each for at, each in enumerate(answers) if at < top or kept[each.candidate.place] is each]
    return Findings(shown, len(found), len(found) - len(fitting))


def would_fit(question: Question, answer: Answer) -> list[str]:
    """Flags with which a model that does not fit does."""
    place, layout = answer.candidate.place, answer.candidate.replica.layout
    free = replace(question, gpus=None, tp=None, pp=None, dp=None, ep=False, ep_size=None)
    wider = [each.layout for each in _replicas(free, place) if not each.missing_bytes]
    found = []
    if least := min(wider, key=lambda each: (each.gpus, each.pp), default=None):
        found.append(f"--gpus {least.gpus} --tp {least.tp}" + f" --pp {least.pp}" * (least.pp > 1))
    narrower: list[Dtype] = ["fp8", "nvfp4" if "fp4" in place.machine.gpu.spec.flops_per_cycle else "int4"]
    changes = {"--kv-dtype fp8": replace(layout, kv_dtype="fp8")}
    changes |= {f"--dtype {each}": replace(layout, dtype=each) for each in narrower}
    found += [
        flags for flags, each in changes.items() if not question.replica(each, place.machine).missing_bytes
    ][:1]
    return found


def _replicas(question: Question, place: Place) -> Iterator[Replica]:
    """Where links are fast, a pipeline is tried only if no layout without one has room for many requests."""
    layouts = [
        each for each in question.layouts(place.machine) if not question.clashes(each, place.machine.cluster)
    ]
    link, is_roomy = place.machine.cluster.intra_node, False
    for pp in sorted({each.pp for each in layouts}):
        if is_roomy and (pp > 4 or not (link and link.is_pcie)):
            return
        for replica in (question.replica(each, place.machine) for each in layouts if each.pp == pp):
            is_roomy |= not replica.missing_bytes and replica.room >= 32
            yield replica


def _at_each_clock(candidate: Candidate) -> Iterator[Candidate]:
    machine, clocks = candidate.place.machine, candidate.replica.rounds.prices.clocks_mhz
    yield candidate
    for clock in range(1, _LOWEST_CLOCK + 1) if machine.settings.clock_mhz is None else ():
        if clocks[clock] >= machine.gpu.spec.min_clock_mhz:
            yield Candidate(candidate.question, candidate.place, candidate.replica, clock)


def _at_a_clock_that_holds(candidate: Candidate) -> Answer:
    answer = candidate.answer()
    if answer.strain <= 1 or not candidate.clock:
        return answer
    return _at_a_clock_that_holds(
        Candidate(candidate.question, candidate.place, candidate.replica, candidate.clock - 1)
    )


def _rank(answer: Answer, objective: Objective) -> tuple[float, float, float]:
    assert answer.outcome
    each = {"gpu": 1, "cost": answer.candidate.place.price_per_hour or 0, "energy": answer.outcome.power_w}[
        objective
    ]
    served = answer.outcome.tokens_per_s
    if answer.candidate.question.arrivals and objective != "energy":
        served = 1  # All serve the same requests.
    capacity = answer.highest_rate_per_s or 0
    return max(answer.strain, 1), float(f"{answer.gpus * each / served:.6g}"), -capacity / answer.gpus


def _nothing_divides(question: Question, place: Place) -> TorchtwinError:
    nearest = min(
        (question.clashes(each, place.machine.cluster) for each in question.layouts(place.machine)), key=len
    )
    start = "the layout does not divide:" if question.is_one_layout else "no layout divides. In the nearest,"
    return TorchtwinError(f"{start} {'; '.join(nearest)}.")
