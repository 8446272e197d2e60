from dataclasses import replace

import pytest

from tests.planning.jobs import MODELS, pricer
from torchtwin.planning.choices import Choices
from torchtwin.planning.cuts import balanced_cuts
from torchtwin.planning.search import Search, price
from torchtwin.planning.trainers import TRAINERS


@pytest.fixture(scope="module")
def everything():
    planner = pricer(MODELS["gpt"], 4, "dgx-a100")
    given = {"batch": 16, "seq": 8192, "cp": 1, "sequence_parallel": False, "trainer": TRAINERS["nanotron"]}
    choices = Choices(MODELS["gpt"], given, 4, 8)
    splits = list(choices.splits())
    priced = [price(planner, each) for split in splits for each in choices.variants(split)]
    too_large = [each.layout for each in priced if each.needs.memory.headroom_bytes < 0]
    priced += [price(planner, replace(each, recompute="full")) for each in too_large]
    return planner, choices, splits, priced


@pytest.mark.parametrize(("objective", "figure"), [("time", "step_us"), ("energy", "energy_j")])
def test_the_search_finds_what_pricing_everything_does(everything, objective, figure):
    planner, choices, splits, priced = everything
    fitting = [each for each in priced if each.needs.memory.headroom_bytes >= 0]
    fitting.sort(key=lambda each: getattr(each.timing, figure))
    found = Search(planner, choices, objective, top=3).run(splits)
    assert [each.layout for each in found.priced[:3]] == [each.layout for each in fitting[:3]]
    assert len(found.priced) < len(fitting) < len(priced)


def test_a_heavy_head_gets_fewer_layers():
    assert balanced_cuts([0, *[1.0] * 12, 4], 4) == (4, 4, 4, 0)
    assert balanced_cuts([0, *[1.0] * 12, 0], 4) == (3, 3, 3, 3)
