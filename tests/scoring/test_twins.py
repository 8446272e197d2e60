"""What is read from twins of the reference strategies, whose figures theory gives."""

from collections import defaultdict

import pytest
import torch
from pytest import approx

from torchtwin.recorder.fake.in_process import record_world
from torchtwin.scoring.work import work_of
from torchtwin.strategies.config import ModelConfig
from torchtwin.strategies.layout import Layout
from torchtwin.strategies.trainer import Trainer
from torchtwin.twin import Phase

MODEL = ModelConfig(layers=4, hidden=64, heads=2, kv_heads=2, head_size=32, feed_forward=64, vocabulary=128)


def work(**options):
    layout = Layout(**{"batch": 2, "seq": 16, "micro_batch": 2} | options)
    twin = record_world(
        lambda: Trainer(MODEL, layout, torch.device("cuda")).step, world_size=layout.world_size
    )
    return work_of(twin)


@pytest.mark.parametrize(("interleave", "bubble"), [(1, 1 / 3), (2, 1 / 5)])
def test_a_pipelines_bubble_and_recomputation_are_found(interleave, bubble):
    plain, piped = work(), work(pp=2, micro_batch=1, interleave=interleave, recompute="full")
    assert (plain.pipeline_bubble_share, plain.recomputed_flops, plain.dtype) == (0, 0, "bfloat16")
    assert piped.pipeline_bubble_share == approx(bubble)
    assert piped.flops - piped.recomputed_flops == plain.flops < piped.flops


def test_the_trainers_own_reductions_and_clipping_are_not_taken_for_the_forward_pass():
    layout = Layout(batch=2, seq=16, micro_batch=1, dp=2)
    twin = record_world(lambda: Trainer(MODEL, layout, torch.device("cuda")).step, world_size=2)
    phases = defaultdict(set)
    for op in twin.rank().typical_step.program:
        phases["collective" if op.call.collective else op.call.name].add(op.phase)
    assert phases["collective"] == {Phase.BACKWARD, Phase.OPTIMIZER}
    assert phases["aten::_foreach_norm"] == {Phase.OPTIMIZER}
