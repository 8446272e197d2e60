"""Activation checkpointing's work is charged to the module that runs again."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchtwin.recorder.fake.in_process import record_rank
from torchtwin.results.breakdown import Breakdown

GEMM = 2 * 64 * 32 * 32


class Block(nn.Module):
    def __init__(self, inside):
        super().__init__()
        self.up, self.down, self.inside = nn.Linear(32, 32, bias=False), nn.Linear(32, 32, bias=False), inside
        self.mix = nn.Parameter(torch.ones(32, 32))

    def body(self, x):
        return self.down(self.up(x) @ self.mix)

    def forward(self, x):
        return x + self.inside(self.body, x)


class Model(nn.Module):
    def __init__(self, around, inside):
        super().__init__()
        self.blocks, self.around = nn.ModuleList(Block(inside) for _ in range(2)), around

    def forward(self, x):
        for block in self.blocks:
            x = self.around(block, x)
        return x


def call(function, x):
    return function(x)


@pytest.mark.parametrize("whole_block", [True, False])
@pytest.mark.parametrize("reentrant", [False, True])
def test_each_module_pays_for_its_own_recomputation(whole_block, reentrant):
    def build():
        again = partial(checkpoint, use_reentrant=reentrant)
        model = Model(*((again, call) if whole_block else (call, again))).cuda()
        return lambda: model(torch.ones(64, 32, device="cuda", requires_grad=True)).sum().backward()

    twin = record_rank(build)
    found = {row.name: row.flops / GEMM for row in Breakdown(twin, twin.rank().typical_step).shares["module"]}
    down = 4 if reentrant else 3  # Recomputing stops once the last saved tensor is back.
    for block in ("Model.blocks.0", "Model.blocks.1"):
        assert (found[f"{block}.up"], found[f"{block}.down"], found[block]) == (4, down, 8 + down)
    assert found["Model"] == 2 * (8 + down)
