import pytest

import torchtwin
from tests.report.twins import LAYERS, twin_file
from torchtwin import TorchtwinError

SLOWER = [("aten::mm", "Net.first", 40), ("aten::mm", "Net.second", 67), ("aten::mul", "Net.third", 3)]


@pytest.fixture
def before(tmp_path):
    return twin_file(tmp_path / "before.twin")


@pytest.fixture
def after(tmp_path):
    return twin_file(tmp_path / "after.twin", SLOWER)


def times(changes):
    return [(each.name, each.against_time_ms, each.time_ms) for each in changes]


def test_changes_come_largest_first_with_what_came_and_went(before, after):
    result = torchtwin.show(after, against=before)
    assert result.step_change_percent == pytest.approx(10)
    assert times(result.operator_changes) == [
        ("aten::mm", 90, 107),
        ("aten::add", 10, 0),
        ("aten::mul", 0, 3),
    ]
    assert times(result.module_changes)[0] == ("Net.second", 50, 67)
    assert ("Net.third", 0, 3) in times(result.module_changes)


def test_json_keeps_all_of_shows_keys(cli, before, after):
    alone, both = cli.json("show", after), cli.json("show", after, "--against", before)
    assert alone.items() <= both.items()
    assert both["against"]["step_ms"] == 100


def test_the_threshold_sets_the_exit_status(cli, before, after):
    printed = cli("show", after, "--against", before, "--max-slowdown", "9.9%", status=1).stdout
    assert "110 ms, against 100 ms: 10.0% longer" in printed and "over the limit of 9.9%" in printed
    cli("show", after, "--against", before, "--max-slowdown", "10")
    assert not torchtwin.show(before, against=after, max_slowdown=0).threshold_missed


def test_twins_without_times_are_held_to_memory_and_not_to_time(tmp_path, before):
    larger = twin_file(tmp_path / "larger.twin", side=128, timed=False)
    result = torchtwin.show(larger, against=before, max_memory_growth=299)
    assert (result.memory_change_percent, result.flops_change_percent) == (300, 700)
    assert result.threshold_missed and result.step_change_percent is None
    assert times(result.operator_changes)[0] == ("aten::mm", 90, None)
    with pytest.raises(TorchtwinError, match="the first input has no step time"):
        torchtwin.show(larger, against=before, max_slowdown=5)


def test_a_limit_needs_something_to_compare_with(before):
    with pytest.raises(TorchtwinError, match="Give --against"):
        torchtwin.show(before, max_slowdown=5)


@pytest.mark.parametrize("root", ["DistributedDataParallel.module", "OptimizedModule._orig_mod", "Renamed"])
def test_a_wrapped_or_renamed_model_keeps_its_modules(tmp_path, before, root):
    wrapped = twin_file(
        tmp_path / "w.twin", [(op, module.replace("Net", root), ms) for op, module, ms in LAYERS]
    )
    changes = times(torchtwin.show(wrapped, against=before).module_changes)
    assert {(root, 100, 100), (f"{root}.first", 50, 50), (f"{root}.second", 50, 50)} <= set(changes)


def test_another_rank_is_taken_with_a_warning(tmp_path, before):
    result = torchtwin.show(twin_file(tmp_path / "two.twin", ranks=2), against=before, rank=1)
    assert any("no rank 1" in warning for warning in result.warnings)
