"""Running the reference transformer on the fake GPU: one layer, one micro-batch, one tensor-parallel rank."""

from dataclasses import replace

import torch
from torch.profiler import record_function

from torchtwin.fake_cuda.rank_setup import RankSetup
from torchtwin.planning.template import UNITS_LABEL, Template, template_of
from torchtwin.recorder.fake.in_process import fake_job
from torchtwin.strategies.config import ModelConfig
from torchtwin.strategies.groups import join_groups
from torchtwin.strategies.layout import Layout
from torchtwin.strategies.pieces import MicroBatch, Setting
from torchtwin.strategies.stage import Stage


def trace(config: ModelConfig, layout: Layout) -> Template:
    """`layout` has one stage, one replica and one micro-batch."""
    config = replace(config, layers=1)
    with fake_job(RankSetup(rank=0, world_size=layout.tp)) as job:
        device = torch.device("cuda")
        stage = Stage(Setting(config, layout, join_groups(layout, config.tied), device))
        text = torch.zeros(layout.seq + 1, layout.micro_batch, dtype=torch.int64, device=device)
        batch, pieces = MicroBatch(text[:-1], text[1:]), stage.chunks[0]

        def step() -> None:
            # Touching each unit's buffers in turn tells which storage is which.
            with record_function(UNITS_LABEL):
                for unit in (unit for piece in pieces for unit in piece.units):
                    unit.owned.zero_()
                    unit.owned_gradient.zero_()
            _, kept = stage.forward(0, None, batch)
            stage.backward(0, None, batch, kept)

        twin = job.record(step)
    return template_of(twin.ranks[0].typical_step.program, [len(piece.units) for piece in pieces])
