"""Which strategies nothing beats outright, and their order under the user's weights.

At each rank count, the strategies and the baseline are compared on the measures that are known for all of them. One
beats another outright if it is behind on no measure, and ahead on one by more than the intervals. Differences under
1% are ties.

With `[weights]`, each measure is marked from 0 to 1 as a ratio to the best, and the marks are averaged. Where the
best is 0, as for lines of code, the mark is 1 − value / worst. Communication and bubble are marked by the share
that they leave. The ranking also gives the nearest change of one weight that changes the winner, how often the
winner stays when all weights vary from half to double, and whether its lead is within the noise.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from torchtwin.results.compare import Comparison, Flip, Place, Ranking, Score
from torchtwin.scoring.measures import FOLLOW_STEP_TIME, MEASURES, STEP_TIME
from torchtwin.twin import Floats

_TIE = 0.01
_DRAWS = 4000


def compare_scores(scores: Sequence[Score], ranks: int, weights: Mapping[str, float]) -> Comparison:
    """`scores` all have a step time, and share their provenance and scaling."""
    known = [name for name, measure in MEASURES.items() if None not in map(measure.read, scores)]
    values = np.array([[MEASURES[name].read(score) for name in known] for score in scores], np.float64)
    worst, best = _within_noise(scores, known, values)
    signs = np.array([1 if MEASURES[name].higher_is_better else -1 for name in known])
    # Indexed by the one, the other and the measure. Only a lead beyond the noise wins, and any deficit loses.
    margin = _TIE * np.maximum(abs(values)[:, None], abs(values)[None])
    leads = (worst[:, None] - best[None]) * signs > margin
    trails = (values[:, None] - values[None]) * signs < -margin
    beats = leads.any(axis=2) & ~trails.any(axis=2)
    beaten_by = {
        score.name: scores[int(beats[:, index].argmax())].name
        for index, score in enumerate(scores)
        if beats[:, index].any()
    }
    used = [index for index, name in enumerate(known) if name in weights]
    ranking = None
    if used:
        ranking = _rank(
            [score.name for score in scores],
            {known[index]: weights[known[index]] for index in used},
            (values[:, used], worst[:, used], best[:, used]),
        )
    return Comparison(
        ranks=ranks,
        provenance=scores[0].provenance,
        scaling=scores[0].scaling,
        measures=known,
        frontier=[score.name for score in scores if score.name not in beaten_by],
        beaten_by=beaten_by,
        fastest=scores[int(values[:, known.index(STEP_TIME)].argmin())].name,
        ranking=ranking,
    )


def _within_noise(scores: Sequence[Score], names: list[str], values: Floats) -> tuple[Floats, Floats]:
    """The values at the slow and at the fast end of each step time's interval."""
    ends = [np.divide(s.step_interval_ms, s.step_ms or 1) if s.step_interval_ms else (1, 1) for s in scores]
    timed = np.array([name in (STEP_TIME, *FOLLOW_STEP_TIME) for name in names])
    powers = timed * np.array([-1 if MEASURES[name].higher_is_better else 1 for name in names])
    fast, slow = np.array(ends, np.float64).T[:, :, None]
    return values * slow**powers, values * fast**powers


def _marks(names: Sequence[str], values: Floats) -> Floats:
    """From 0 to 1, as a ratio to the best, so that a small difference stays small."""
    columns = []
    for name, column in zip(names, values.T, strict=True):
        if not column.any():
            columns.append(np.ones(len(column)))
        elif MEASURES[name].higher_is_better:
            columns.append(column / column.max())
        else:
            columns.append(column.min() / column if column.min() > 0 else 1 - column / column.max())
    return np.array(columns).T


def _rank(names: list[str], weights: dict[str, float], tables: tuple[Floats, Floats, Floats]) -> Ranking:
    values, worst, best = tables
    measures, vector = list(weights), np.array(list(weights.values()))
    marks = _marks(measures, values)
    totals = marks @ vector
    order = np.argsort(-totals, kind="stable").tolist()
    winner = order[0]
    drawn = vector * 2 ** np.random.default_rng(0).uniform(-1, 1, (_DRAWS, len(vector)))
    unlucky = np.where(np.arange(len(names))[:, None] == winner, worst, best)
    flips = []
    for index, measure in enumerate(measures):
        # Totals are linear in a weight, so each rival draws level at one value of it.
        crossings = [
            Flip(measure, float(weight), names[rival])
            for rival in order[1:]
            if abs(lead := marks[winner, index] - marks[rival, index]) > 1e-12
            and (weight := vector[index] - (totals[winner] - totals[rival]) / lead) > 1e-9 * vector[index]
        ]
        flips += sorted(crossings, key=lambda flip: _distance(flip, weights))[:1]
    return Ranking(
        places=[Place(names[index], float(totals[index] / vector.sum())) for index in order],
        weights=weights,
        flips=sorted(flips, key=lambda flip: _distance(flip, weights)),
        kept_share=float(((drawn @ marks.T).argmax(axis=1) == winner).mean()),
        within_noise=int((_marks(measures, unlucky) @ vector).argmax()) != winner,
    )


def _distance(flip: Flip, weights: Mapping[str, float]) -> float:
    return abs(math.log(flip.weight / weights[flip.measure]))
