import csv
import io

from pytest import approx

from torchtwin.reporters.export import file_text
from torchtwin.reporters.spreadsheet import csv_text
from torchtwin.results import CompareResult
from torchtwin.results.compare import Score
from torchtwin.scoring.ranking import compare_scores


def score(name, step_ms, memory, **more):
    cell = {"ranks": 2, "provenance": "measured", "scaling": "strong", "command": "", "equivalent": True}
    return Score(name=name, step_ms=step_ms, peak_memory_bytes=memory, **cell | more)


FAST, LEAN, POOR = score("fast", 10, 400), score("lean", 20, 100), score("poor", 25, 200)


def test_the_frontier_holds_what_nothing_beats_outright():
    found = compare_scores([FAST, LEAN, POOR], 2, {})
    assert (found.frontier, found.beaten_by, found.fastest) == (["fast", "lean"], {"poor": "lean"}, "fast")
    assert found.ranking is None


def test_a_lead_within_noise_beats_nothing():
    one, other = score("a", 10, 100, step_interval_ms=(9, 12)), score("b", 11, 100, step_interval_ms=(10, 12))
    found = compare_scores([one, other], 2, {"step_time": 1})
    assert found.frontier == ["a", "b"]
    assert found.ranking.within_noise
    other.peak_memory_bytes = 50
    assert compare_scores([one, other], 2, {}).frontier == ["a", "b"]


def test_a_flip_is_where_the_winner_changes():
    def ranking(**weights):
        return compare_scores(
            [FAST, LEAN, POOR], 2, {"step_time": 2, "memory": 1, "energy": 9} | weights
        ).ranking

    first = ranking()
    assert [(place.name, place.score) for place in first.places[:2]] == [
        ("fast", 0.75),
        ("lean", approx(2 / 3)),
    ]
    assert list(first.weights) == ["step_time", "memory"]
    assert 0.5 < first.kept_share < 0.9
    assert not first.within_noise
    assert len(first.flips) == 2
    for flip in first.flips:
        winners = [ranking(**{flip.measure: flip.weight * by}).places[0].name for by in (0.999, 1.001)]
        assert sorted(winners) == ["fast", flip.winner]


def test_weak_scaling_compares_equal_work():
    alone, four = score("one", 10, 1, scaling="weak", ranks=1), score("four", 12, 1, scaling="weak", ranks=4)
    assert compare_scores([alone, four], 4, {}).fastest == "four"


def test_labels_stay_text_in_csv_and_markdown():
    scores = [
        score("=1+1", 10, 1, serial_fraction=-0.5),
        score("</script><b>|\n*x*", 20, 2, traits={"@a": "+1"}),
    ]
    result = CompareResult(
        suite="s",
        baseline="=1+1",
        tolerance=0.01,
        cluster=None,
        strategies=scores,
        comparisons=[compare_scores(scores, 2, {"step_time": 1})],
        code_divergence=None,
        complexipy_version="9",
    )
    first, second = csv.DictReader(io.StringIO(csv_text(result)))
    assert (first["name"], first["serial_fraction"], first["on_frontier"]) == ("'=1+1", "-0.5", "True")
    assert (second["name"], second["trait_@a"]) == (scores[1].name, "'+1")
    markdown = file_text(result, ".md")
    assert "| &lt;/script&gt;&lt;b&gt;\\| \\*x\\* |" in markdown and "<" not in markdown
