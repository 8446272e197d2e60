"""Twins that are put together from one traced layer, against recordings of the whole reference trainer."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from torchtwin.estimator import Machine, gpu_of
from torchtwin.hardware.cluster_files import load_cluster
from torchtwin.ops import WAIT, flops
from torchtwin.planning.pricing import Pricer, model_flops
from torchtwin.recorder.fake.in_process import record_rank
from torchtwin.strategies.config import parse_config
from torchtwin.strategies.layout import Layout
from torchtwin.strategies.trainer import Trainer
from torchtwin.twin import lifetimes
from torchtwin.twin.validation import check_program, check_twin

GPT = parse_config({"n_embd": 512, "n_head": 8, "n_layer": 4, "n_positions": 256, "vocab_size": 2048})
LLAMA = parse_config(
    {
        "model_type": "llama",
        **{"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2},
        **{"num_hidden_layers": 4, "intermediate_size": 1024, "vocab_size": 2048},
    }
)
SMALL = 16384  # Bytes. The gradients of norms are summed across the sequence's ranks, which plans leave out.


def layout(**choices):
    return Layout(**{"batch": 8, "seq": 256, "micro_batch": 2, **choices})


def pricer(config):
    cluster = load_cluster("dgx-a100")
    return Pricer(config, Machine(cluster, gpu_of(cluster, None)))


def transfers(rank):
    program, found = rank.typical_step.program, Counter()
    for call, count in zip(program.calls, program.call_counts.tolist(), strict=True):
        if (each := call.collective) and each.message_bytes > SMALL:
            found[each.kind, rank.groups[each.group].ranks, each.peer] += count * each.message_bytes
    return found


@pytest.mark.parametrize(
    ("config", "chosen", "rank"),
    [
        (GPT, layout(dp=2, tp=2, attention="eager", dtype="float16", recompute="full"), 0),
        (GPT, layout(dp=2, shard="full"), 0),
        (GPT, layout(dp=2, pp=2, tp=2, shard="optimizer", schedule="gpipe"), 4),
        (LLAMA, layout(pp=2, tp=2, interleave=2, sequence_parallel=True, recompute="selective"), 0),
        (LLAMA, layout(pp=2, dp=2, shard="full", dtype="float32"), 2),
    ],
)
def test_a_planned_twin_does_what_the_trainer_does(config, chosen, rank):
    def build():
        return Trainer(config, chosen, torch.device("cuda")).step

    recorded = record_rank(build, world_size=chosen.world_size, rank=rank).ranks[0]
    twin = pricer(config).twin(chosen)
    check_twin(twin)
    ours, theirs = twin.rank(rank).typical_step.program, recorded.typical_step.program
    check_program(ours)
    assert sum(flops(op.call) for op in ours) == sum(flops(op.call) for op in theirs)
    assert dict(transfers(twin.rank(rank))) == pytest.approx(dict(transfers(recorded)), rel=0.002)
    assert lifetimes(ours).peak_bytes("cuda") == pytest.approx(lifetimes(theirs).peak_bytes("cuda"), rel=0.05)


@pytest.mark.parametrize("shard", ["none", "optimizer", "full"])
@pytest.mark.parametrize(("pp", "interleave"), [(1, 1), (4, 1), (2, 2)])
def test_every_transfer_is_waited_for_once_and_after_it_began(shard, pp, interleave):
    config = replace(GPT, layers=16)
    twin = pricer(config).twin(layout(batch=48, dp=2, pp=pp, interleave=interleave, shard=shard))
    for rank in twin.ranks[::2]:
        under_way = set()
        for op in rank.typical_step.program:
            if op.call == WAIT:
                under_way.remove(op.inputs[0].tensor)
            elif op.call.collective and not op.call.collective.blocking:
                assert op.outputs[0].tensor not in under_way
                under_way.add(op.outputs[0].tensor)
        assert not under_way


@pytest.mark.parametrize("interleave", [1, 2])
def test_layers_and_micro_batches_are_not_spelled_out(interleave):
    config, chosen = replace(GPT, layers=96), layout(batch=1200, pp=2, interleave=interleave)
    program = pricer(config).twin(chosen).ranks[0].typical_step.program
    assert len(program) > 1_000_000 > 100 * len(program.stored)


@pytest.mark.parametrize(
    "choices", [{"pp": 4}, {"pp": 2, "interleave": 2}, {"pp": 2, "schedule": "gpipe"}, {}]
)
def test_a_few_micro_batches_show_the_peak_of_all_stages(choices):
    planner, chosen = pricer(GPT), layout(batch=40, **choices)
    peaks = [lifetimes(rank.typical_step.program).peak_bytes("cuda") for rank in planner.twin(chosen).ranks]
    assert planner.memory(chosen)[0] == max(peaks)


def test_model_flops_leave_out_recomputation():
    plain, recomputed = layout(attention="eager"), layout(attention="eager", recompute="full")
    per_token = 6 * (12 * 4 * 512**2 + 2048 * 512) + 12 * 4 * 256 * 512
    assert model_flops(GPT, plain) == model_flops(GPT, recomputed) == per_token * 8 * 256
    assert pricer(GPT).simulate(recomputed).step_us > 1.2 * pricer(GPT).simulate(plain).step_us
