import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchtwin.estimator.simulator import WAKE_US, Action, Schedule, simulate_alone

LAUNCH = Action.LAUNCH


def step_us(*ops, drains=False):
    """Each op is its action, stream, host time and device time."""
    action, stream, host, device = np.array(ops, float).T
    schedule = Schedule(action.astype(int), stream.astype(int), np.zeros(len(ops), int), host, device, drains)
    return simulate_alone(schedule).step_us


def test_the_slower_of_host_and_device_sets_the_pace():
    assert step_us(*[(LAUNCH, 0, 10, 2)] * 100) == pytest.approx(1000)
    assert step_us(*[(LAUNCH, 0, 10, 50)] * 100) == pytest.approx(5000)


def test_a_sync_keeps_the_host_from_running_ahead():
    long, short = (LAUNCH, 0, 10, 1000), [(LAUNCH, 0, 10, 1)] * 50
    assert step_us(long, *short) == pytest.approx(1050)
    assert step_us(long, (Action.HOST_WAITS_FOR_STREAM, 0, 0, 0), *short) == pytest.approx(1510 + WAKE_US)


def test_streams_overlap_unless_an_event_orders_them():
    first, second = (LAUNCH, 0, 0, 100), (LAUNCH, 1, 0, 100)
    ordered = (first, (Action.RECORD_EVENT, 0, 0, 0), (Action.STREAM_WAITS_FOR_EVENT, 1, 0, 0), second)
    assert step_us(first, second, drains=True) == 100
    assert step_us(*ordered, drains=True) == 200


def test_the_launch_queue_is_not_endless():
    ops = [(LAUNCH, 0, 1, 100)] * 5000 + [(Action.NONE, 0, 400_000, 0)]
    assert 750_000 < step_us(*ops) < 820_000


@given(st.lists(st.tuples(st.booleans(), st.floats(0, 50), st.floats(0, 50)), min_size=1, max_size=40))
def test_it_agrees_with_stepping_through_each_op(ops):
    host = free = 0.0
    for waits, host_us, device_us in ops:
        host += host_us
        free = max(free, host) + device_us
        host = free + WAKE_US if waits else host
    rows = [(Action.HOST_WAITS_FOR_STREAM if waits else LAUNCH, 0, *times) for waits, *times in ops]
    assert step_us(*rows, drains=True) == pytest.approx(max(host, free))
