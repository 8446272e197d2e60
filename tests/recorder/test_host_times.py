"""The arithmetic that turns profiled steps into the times of an unprofiled one. Every figure is worked by hand."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.recorder.test_profiled import entry, measured
from torchtwin.recorder.host_times import Slowdown, host_times
from torchtwin.recorder.twin_maker import _slowdown
from torchtwin.replayer.probes.overheads import USUAL_EVENT_COST, Overheads

OPS = ["aten::mm", "aten::relu", "aten::sum"]


def profile(gaps=(100, 50, 20), durations=(1000, 300, 200), tail=30):
    events, now = [], 0
    for name, gap, duration in zip(OPS, gaps, durations, strict=True):
        events += [(name, now + gap, now + gap + duration)] * bool(duration)
        now += gap + duration
    return measured(OPS, *events, end_us=now + tail)


def times(*profiles, event_us=0.0, released=(0, 0, 0, 0), rough=(7, 8, 9), **options):
    entries = list(map(entry, OPS))
    for each, elapsed_us in zip(entries, rough, strict=True):
        each.elapsed_us = float(elapsed_us)
    overheads = Overheads(event_us / USUAL_EVENT_COST, release_us_per_byte=1e-4)
    options = {"slowdown": None, "same_shapes": True, "step_ms": None, **options}
    found = host_times(entries, profiles, np.array(released, float), overheads, **options)
    return [*found.gap_us, found.tail_us], list(found.duration_us)


def test_a_free_profiler_changes_nothing():
    assert times(profile()) == ([100, 50, 20, 30], [1000, 300, 200])


def test_each_events_cost_is_taken_half_from_its_op_and_half_from_the_gap_before():
    gaps, durations = times(profile(), event_us=10)
    assert durations == pytest.approx([995, 295, 195])
    assert gaps[:3] == pytest.approx([95, 45, 15])


def test_a_gap_shorter_than_the_overhead_is_paid_for_by_the_next():
    gaps, _ = times(profile(gaps=(100, 2, 20)), event_us=10)
    assert gaps[:3] == pytest.approx([95, 0, 12])


def test_an_op_keeps_a_tenth_of_its_time_whatever_the_overhead():
    assert times(profile(durations=(1000, 300, 4)), event_us=10)[1][2] == pytest.approx(0.4)


def test_one_interrupted_step_is_outvoted():
    assert times(profile(), profile(gaps=(100, 5000, 20)), profile()) == times(profile())


def test_delays_that_strike_every_step_somewhere_are_kept():
    struck = [profile(gaps) for gaps in ((300, 50, 20), (100, 250, 20), (100, 50, 220))]
    assert times(*struck)[0] == pytest.approx([200, 100, 40, 60])


@pytest.mark.parametrize(("error_us", "event_us"), [(0, 20), (16.25, 15), (1e9, 10)])
def test_a_measured_slowdown_sets_the_events_cost_as_far_as_it_can_be_trusted(error_us, event_us):
    step = profile()
    events = step.events_inside.sum() + step.events_before.sum()
    slowdown = Slowdown(20 * events, error_us / 6.5 * events)
    assert times(step, event_us=10, slowdown=slowdown)[1][0] == pytest.approx(1000 - event_us / 2)


def test_returning_pages_to_the_system_is_not_the_scripts_work():
    step = profile(gaps=(100, 100, 1100), tail=100)
    assert times(step, released=(0, 0, 1e6, 0))[0] == pytest.approx([100, 100, 1000, 100])
    assert times(step, released=(0, 0, 1e5, 0))[0][2] == 1100


def test_a_step_of_few_ops_shows_what_its_own_releases_cost():
    step = profile(gaps=(50_500, 550, 450), tail=50)
    assert times(step, released=(1e6, 1e6, 1e6, 0))[0] == pytest.approx([50_000, 50, 50, 50])


def test_gaps_longer_than_a_plain_step_shrink_with_the_whole_profile():
    gaps, durations = times(profile(gaps=(4000, 2000, 2000), tail=500), step_ms=2.0)
    assert gaps == pytest.approx([800, 400, 400, 100]) and durations == [1000, 300, 200]


def test_the_recorders_own_times_stand_in_for_what_no_profile_shows():
    assert times(profile(durations=(1000, 0, 200)))[1] == [1000, 8, 200]
    assert times(profile(), rough=(900, 8, 9), same_shapes=False)[1] == [900, 300, 200]
    gaps, durations = times()
    assert durations == [7, 8, 9] and np.isnan(gaps[:3]).all()


def test_a_host_that_slowed_down_meanwhile_is_not_taken_for_the_profiler():
    def steps(step_ms, unit_us):
        return [SimpleNamespace(step_ms=step_ms, host_unit_us=unit_us)] * 4

    assert _slowdown(steps(10, 1.0), steps(17, 1.5)) == pytest.approx((2000, 300))


def test_the_profile_gives_the_shares_of_a_plain_step():
    gaps, durations = times(profile(), step_ms=3.4, slowdown=Slowdown(0, 1))
    assert (gaps, durations) == (pytest.approx([200, 100, 40, 60]), pytest.approx([2000, 600, 400]))


def test_a_heap_that_shrinks_by_more_than_the_block_freed_is_not_the_scripts_work():
    step = profile(gaps=(100, 100, 1100), tail=100)
    assert times(step, released=(0, 0, 1e6, 0), fresh_bytes=6e6)[0] == pytest.approx([100, 100, 500, 100])
