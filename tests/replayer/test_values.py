"""Made-up values keep what decides an operator's work."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchtwin.ops import Control
from torchtwin.recorder.arguments import spec_of
from torchtwin.recorder.summarise import summarise
from torchtwin.replayer.recipes import recipe_for, recipe_for_control
from torchtwin.replayer.runtime.workspace import fill
from torchtwin.replayer.stage import Stage
from torchtwin.twin import Content
from torchtwin.twin.passes.anonymity import _content


def imitation(tensor, control=None):
    spec, summary = spec_of(tensor), summarise(tensor, control and control.kind)
    recipe = recipe_for_control(spec, summary, control) if control else recipe_for(spec, summary)
    made = torch.empty_like(tensor)
    fill(made, Stage("cpu").evaluate(recipe), 1)
    return made


@given(st.lists(st.integers(0, 999), min_size=1, max_size=300))
def test_indices_stay_in_range_and_as_varied(ids):
    made = imitation(torch.tensor(ids), Control(0, "indices", max(ids) + 1))
    assert made.min() >= 0 and made.max() <= max(ids)
    assert len(made.unique()) == len(set(ids))


def test_indices_keep_their_skew():
    def top_share(ids):
        counts = ids.unique(return_counts=True)[1]
        return float(counts.topk(len(counts) // 100).values.sum() / len(ids))

    ids = (torch.rand(50_000, generator=torch.Generator().manual_seed(0)) ** 8 * 10**6).long()
    assert top_share(imitation(ids, Control(0, "indices", 10**6))) == pytest.approx(top_share(ids), abs=0.04)


@given(st.lists(st.integers(0, 30), min_size=1, max_size=50))
def test_offsets_begin_at_zero_and_rise_to_the_total(lengths):
    bounds = torch.tensor([0, *lengths]).cumsum(0)
    made = imitation(bounds, Control(0, "bounds", sum(lengths)))
    assert (made[0], made[-1]) == (0, sum(lengths)) and (made.diff() >= 0).all()


@given(st.lists(st.booleans(), min_size=1, max_size=500))
def test_a_mask_that_decides_a_shape_keeps_its_count(flags):
    assert imitation(torch.tensor(flags), Control(0, "mask")).sum() == sum(flags)


def test_ignored_labels_keep_their_share():
    made = imitation(torch.tensor([3, 1, -100, -100] * 50), Control(0, "indices", 5, ignored=-100))
    assert (made == -100).sum() == 100 and made.max() < 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_floats_keep_scale_sign_and_sparsity(dtype):
    original = (torch.randn(300, 300, generator=torch.Generator().manual_seed(0)) * 40).relu().to(dtype).t()
    made = imitation(original).float()
    assert made.min() == 0 and made.isfinite().all()
    assert float((made == 0).float().mean()) == pytest.approx(0.5, abs=0.03)
    assert 0.5 < made.mean() / original.float().mean() < 2


def test_a_causal_mask_stays_causal():
    mask = torch.ones(9, 9, dtype=torch.bool).tril().repeat(2, 1, 1)
    assert torch.equal(imitation(mask), mask)


@pytest.mark.parametrize("value", [0.0, 1e-42])
def test_an_anonymous_twin_keeps_zeros_and_denormals_but_no_constant(value):
    state = torch.full((1024,), 3.25)
    state[:768] = value
    summary = _content(Content(values=summarise(state)), spec_of(state)).values
    made = torch.empty(1024)
    fill(made, Stage("cpu").evaluate(recipe_for(spec_of(state), summary)), 1)
    is_small = made.abs() < torch.finfo().tiny
    assert float(is_small.float().mean()) == pytest.approx(0.75, abs=0.05)
    assert bool(made[is_small].any()) == bool(value) and made.max() <= 1
