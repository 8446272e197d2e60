"""A replay takes the page faults that runs of the script do on average, whatever the captured run's luck was."""

from dataclasses import replace

import pytest
import torch

from tests.support import recorded
from torchtwin.replayer.runtime.pages import FreshPages, page_faults, steady_allocator
from torchtwin.twin import Environment, file, lifetimes
from torchtwin.twin.page_faults import usual_page_faults


def step_that_holds(tmp_path, count, mebibytes):
    def step():
        held = [torch.empty(mebibytes << 20, dtype=torch.uint8) for _ in range(count)]
        del held

    return file.load(recorded(tmp_path, step)).ranks[0].typical_step


def faults(step, **environment):
    return usual_page_faults(step, Environment(**environment), lifetimes(step.program))


def test_the_recorded_count_matters_only_under_another_allocator(tmp_path):
    step = step_that_holds(tmp_path, 8, 1)
    lucky, unlucky = replace(step, page_faults=0), replace(step, page_faults=9000)
    assert 0 < faults(lucky) == faults(unlucky) < 8 * 256
    assert faults(unlucky, own_malloc=True) == 9000


@pytest.mark.parametrize(("mebibytes", "expected"), [(4, 0), (40, 40 * 256)])
def test_glibc_keeps_one_block_unless_it_is_large(tmp_path, mebibytes, expected):
    assert faults(step_that_holds(tmp_path, 1, mebibytes)) == pytest.approx(expected, abs=300)


def test_a_step_takes_the_faults_that_it_is_given():
    pages = FreshPages()
    pages.count = 3000
    with steady_allocator():
        for _ in range(3):
            before = page_faults()
            pages.before_step()
            torch.ones(1 << 20)
            pages.after_step()
    assert page_faults() - before == pytest.approx(3000, abs=300)
